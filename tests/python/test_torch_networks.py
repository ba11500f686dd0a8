"""The ops that move values, and small whole networks, against eager."""

import copy

import judge
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_close,
    assert_like_eager,
    fused,
    layouts,
    model_of,
    network,
    significant_strides,
)
from torch import nn

import tailfuse

ANY_RANK = [
    lambda x: torch.cat([x, x.tanh(), x[:, 1:3]], 1),
    lambda x: torch.cat([x.exp(), x.contiguous(), torch.empty(0)], -1),
    lambda x: torch.cat([x.exp(), x.contiguous()], 0),
    lambda x: torch.stack([x, x.tanh()], 1),
    lambda x: torch.stack([x, x.tanh()], -1),
    lambda x: x.tanh()[:, 1::2, -3:].exp(),
    lambda x: x[1, ..., -1] + x.unbind(0)[0][..., 0],
    lambda x: x.chunk(3, 1)[1] * x.tanh().split([4, 2, 2], 1)[0][:, 1:],
    lambda x: F.pad(x, (1, -2, 0, 3), value=-torch.inf),
    lambda x: F.pad(x, (-1, 0)),
    lambda x: F.pad(x, (1, 0) * x.dim()),
    lambda x: F.pad(x, (2, 1) * (x.dim() - 2), "reflect"),
    lambda x: F.pad(x, (0, 7) * (x.dim() - 2), "replicate"),
    lambda x: F.pad(x, (1, 2) * min(x.dim() - 1, 3), "reflect"),
    lambda x: F.pad(x, (1, 2) * min(x.dim() - 1, 3), "replicate"),
    lambda x: F.interpolate(x, scale_factor=2),
    lambda x: F.interpolate(x, size=9),
    lambda x: F.interpolate(x, scale_factor=3, mode="nearest-exact"),
    lambda x: F.pixel_shuffle(shuffleable(x)[..., :4, :, :], 2) if x.dim() > 3 else x * 2,
    lambda x: F.pixel_unshuffle(shuffleable(x)[..., :4, :4], 2),
]


def shuffleable(x):
    """Eager refuses to shuffle a channels-last tensor of rank 5."""
    return x.contiguous() if x.dim() == 5 else x


@pytest.mark.parametrize("shape", [(2, 8, 5), (2, 8, 5, 6), (2, 8, 4, 5, 6)])
def test_movement(shape):
    def forward(x):
        return [function(x) for function in ANY_RANK]

    for x in layouts(torch.randn(shape)):
        pairs = zip(fused(forward, dynamic=False)(x), forward(x), strict=True)
        for i, (got, expected) in enumerate(pairs):
            assert_close(got, expected)
            assert significant_strides(got) == significant_strides(expected), (i, x.stride())


def test_an_upsampling_that_picks_other_pixels_is_left_to_pytorch():
    def forward(x):
        return F.interpolate(x, scale_factor=1.7) + F.interpolate(x, size=8, mode="nearest-exact")

    x = torch.randn(1, 2, 5)
    assert_close(fused(forward, strict=False)(x), forward(x))
    assert len(tailfuse.explain(forward, x).fallback_ops) == 2


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_network_is_one_region_at_any_size(freeze, dynamic):
    model = network()
    compiled = fused(model, dynamic=dynamic, freeze=freeze)
    exact = copy.deepcopy(model).double()
    with torch.no_grad():
        for shape in [(2, 3, 12, 16), (3, 3, 20, 10)][: 1 + dynamic]:
            x = torch.randn(shape)
            assert_close(compiled(x), exact(x.double()))
    if not dynamic:
        assert str(tailfuse.explain(model, x, options={"freeze": freeze})).count("kernels:") == 1


def test_a_split_batch_keeps_instance_norms_apart():
    model = nn.Sequential(nn.Conv3d(2, 5, 3), nn.InstanceNorm3d(5), nn.PReLU(), nn.Conv3d(5, 3, 1))
    x = torch.randn(3, 2, 5, 6, 7) * torch.tensor([1, 10, 0.1]).view(3, 1, 1, 1, 1)
    options = {"freeze": True, "rewrites": {"split_batch": True}}
    assert "3 parts" in str(tailfuse.explain(model, x, options=options))
    assert_like_eager(model, x, **options)


def test_gradients_pass_through_a_network():
    model, x = network(), torch.randn(2, 3, 8, 8)
    twin = copy.deepcopy(model)
    fused(model, strict=False)(x).square().mean().backward()
    twin(x).square().mean().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_weight_norm(dim):
    layer = nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(5, 6, 4, 2), dim=dim)
    layer.parametrizations.weight.original0.data.normal_()
    for freeze in (False, True):
        assert_like_eager(layer, torch.randn(2, 5, 9), freeze=freeze)


def test_frozen_batch_norm_follows_its_running_statistics():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    compiled, x = fused(model, freeze=True), torch.randn(4, 3, 8, 8)
    with torch.no_grad():
        for step in (model, compiled, model):
            model.train()
            step(3 * x + 1)
            model.eval()
            assert_close(compiled(x), model(x))
    assert "rsqrt" not in str(tailfuse.explain(model, x, options={"freeze": True}))


def test_a_negative_scale_before_a_pool_does_not_make_a_network_run_twice():
    convs = [nn.Conv2d(32, 32, 1) for _ in range(2)]
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.MaxPool2d(2), *convs).eval()
    assert "log(" not in str(tailfuse.explain(model, torch.randn(2, 3, 130, 130)))


@pytest.mark.parametrize("last", [1, 3])
def test_hidden_winograd_layers_of_any_scale_stay_as_good_as_eager(last):
    """Their guard lets larger values pass than an output's does."""
    model = model_of(
        lambda m, x: m.b(m.a(x).relu()), a=nn.Conv2d(48, 48, 3), b=nn.Conv2d(48, 16, last)
    )
    compiled = fused(model, rewrites={"winograd": True})
    for scale in (1, 10, 30, 100, 300, 1000):
        x = scale * torch.randn(1, 48, 24, 24) * torch.rand(24, 24) ** 0.5
        with torch.no_grad():
            assert judge.judge(compiled(x), model, (x,)) <= 1, scale
