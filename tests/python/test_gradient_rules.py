"""Each op's gradient runs in the engine, and is right."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from gradient_rule import gradients, worst
from helpers import assert_close, fused, layouts, model_of, sampled
from narrow import MODES
from torch import nn

from tailfuse.torch import region
from tailfuse.torch.builder import Unsupported
from tailfuse.torch.rules import attention_gradient

ACTIVATIONS = [
    *(F.relu, F.relu6, F.hardsigmoid, F.hardswish, F.hardshrink, F.softshrink, F.leaky_relu),
    *(torch.sigmoid, torch.tanh, F.elu, F.selu, F.gelu, F.silu, F.mish),
    partial(F.gelu, approximate="tanh"),
    partial(F.softplus, beta=3, threshold=4),
    partial(F.celu, alpha=0.7),
    lambda x: F.elu_(x * 1, 0.6),
    lambda x: F.leaky_relu_(x * 1, 0.3),
    lambda x: F.threshold(x, 0.4, 2),
    lambda x: F.prelu(x, x[0, :, 0]),
    lambda x: F.dropout(x, 0.3).tanh(),
    lambda x: F.glu(x, 1),
    lambda x: x.softmax(1),
    lambda x: x.log_softmax(-1),
    lambda x: x[1, 2:, 1::3].sin(),
]


@pytest.mark.parametrize("dynamic", [False, True])
def test_activations(dynamic):
    inputs = [3 * torch.randn(3, 6, 19) for _ in ACTIVATIONS]

    def each(*inputs):
        return [f(x) for f, x in zip(ACTIVATIONS, inputs, strict=True)]

    assert worst(each, inputs, fused(each, dynamic=dynamic)) <= 1


def test_gates_decide_their_edges_as_eager_does():
    gates = F.relu, F.relu6, F.hardsigmoid, F.hardswish, F.hardshrink, F.leaky_relu, F.elu
    inputs = [torch.tensor([-3, -0.5, -0.0, 0, 0.5, 3, 6]) for _ in gates]
    assert worst(lambda *x: [f(y) for f, y in zip(gates, x, strict=True)], inputs) <= 1


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses(reduction):
    def losses(scores, maps, labels, x, y, z, w, target):
        weight, named = torch.arange(1, 6, dtype=x.dtype) / 2, {"reduction": reduction}
        return [
            F.cross_entropy(scores, labels[:, 0], weight, ignore_index=2, **named),
            F.cross_entropy(maps, labels, ignore_index=1, **named),
            F.nll_loss(scores[0], labels[0, 0], **named),
            F.mse_loss(x, target, **named),
            F.huber_loss(y, target, delta=0.7, **named),
            F.smooth_l1_loss(z, target, beta=0.4, **named),
            F.binary_cross_entropy(w.sigmoid(), target.detach().sigmoid(), weight, **named),
            F.binary_cross_entropy_with_logits(w, target.detach().sigmoid(), **named),
        ]

    inputs = [torch.randn(9, 5), torch.randn(9, 5, 4), torch.arange(36).view(9, 4) % 5]
    assert worst(losses, [*inputs, *torch.randn(5, 9, 5).clone()]) <= 1


def test_embedding_with_repeats_and_padding():
    model = nn.Sequential(nn.Embedding(7, 20, padding_idx=3), nn.Tanh())
    assert worst(model, [torch.arange(40).view(5, 8) % 7]) <= 1


@pytest.mark.parametrize("strict", [False, True])
def test_an_embedding_that_is_tied_to_the_last_layer(strict):
    """Unless the engine must run it, PyTorch adds the few rows in place."""
    model = model_of(lambda m, x: m.table(x).tanh() @ m.table.weight.T, table=nn.Embedding(900, 64))
    fast = fused(model, strict=strict, dynamic=True)
    left = [] if strict else ["aten.index_add.default"]
    for rows in 5, 6:
        assert worst(model, [torch.arange(8 * rows).view(8, rows).T % 7], fast, left) <= 1


NORMS = {
    "batch": lambda: nn.BatchNorm2d(24),
    "batch, plain": lambda: nn.BatchNorm2d(24, affine=False, track_running_stats=False),
    "batch, eval": lambda: nn.BatchNorm2d(24).eval(),
    "group": lambda: nn.GroupNorm(4, 24),
    "one group": lambda: nn.GroupNorm(1, 24, affine=False),
    "instance": lambda: nn.InstanceNorm2d(24, affine=True),
    "instance, tracked": lambda: nn.InstanceNorm2d(24, track_running_stats=True),
    "layer": lambda: nn.LayerNorm([6, 7]),
    "layer, plain": lambda: nn.LayerNorm(7, elementwise_affine=False),
    "rms": lambda: nn.RMSNorm(7),
}


def normed(name):
    parts = {"first": nn.Conv2d(3, 24, 3), "norm": NORMS[name](), "last": nn.Conv2d(24, 9, 3)}
    return model_of(lambda m, x: m.last(F.silu(m.norm(m.first(x)))), **parts)


@pytest.mark.parametrize("name", NORMS)
def test_norms_between_layers_at_changing_sizes(name):
    model = normed(name)
    fast = fused(model, dynamic=True)
    for batch in 4, 5:
        assert worst(model, [torch.randn(batch, 3, 8, 9) + 2], fast) <= 1


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("name", sampled(["batch", "group", "layer"], keep={"batch"}))
def test_sixteen_bits(name, mode):
    model, inputs = mode.convert((normed(name), [torch.randn(4, 3, 8, 9)]))
    assert worst(model, inputs, scale=1, context=mode.context) <= 1


RESAMPLINGS = {
    "max pools": [
        *(partial(F.max_pool2d, kernel_size=k, stride=s) for k, s in ((2, 2), (2, 3), (3, 1))),
        lambda x: F.max_pool2d(x.relu(), 3, 2, 1, ceil_mode=True),
        lambda x: F.max_pool2d(x[0], (2, 3), dilation=2),
        lambda x: F.max_pool1d(x.flatten(2), 4),
        lambda x: F.max_pool3d(x, 2),
        lambda x: F.adaptive_max_pool2d(x, 1),
    ],
    "average pools": [
        lambda x: F.avg_pool2d(x, 2),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        lambda x: F.avg_pool1d(x.flatten(2), 5, 2, 2),
        lambda x: F.avg_pool3d(x, (3, 2, 2), 1),
        lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
        lambda x: F.adaptive_avg_pool3d(x[None], 2),
    ],
    "interpolation": [
        *(
            partial(F.interpolate, scale_factor=2, mode=m)
            for m in ("nearest", "bilinear", "bicubic")
        ),
        partial(F.interpolate, size=(5, 14), mode="bilinear", align_corners=True),
        partial(F.interpolate, scale_factor=(1.3, 0.7), mode="bilinear"),
        partial(F.interpolate, size=(14, 6)),
        lambda x: F.interpolate(x.flatten(2), size=50, mode="linear"),
        lambda x: F.interpolate(x[None], scale_factor=2, mode="trilinear"),
    ],
}


@pytest.mark.parametrize("channels", [3, 18])
@pytest.mark.parametrize("kind", RESAMPLINGS)
def test_resampling(kind, channels):
    inputs = [
        random.Random(i).choice(layouts(torch.randn(2, channels, 7, 12)))
        for i in range(len(RESAMPLINGS[kind]))
    ]
    assert worst(lambda *x: [f(y) for f, y in zip(RESAMPLINGS[kind], x, strict=True)], inputs) <= 1


def test_a_long_axis_is_left_to_pytorch():
    stretch = partial(F.interpolate, scale_factor=2, mode="linear")
    left = ["aten.upsample_linear1d_backward.default"]
    assert worst(lambda x: stretch(x.sin()), [torch.randn(1, 2, 2000)], left_to_pytorch=left) <= 1


def random_convolution(rng):
    rank, groups = rng.randint(1, 3), rng.choice([1, 1, 2, 6])
    is_plain, is_transposed = rng.random() < 0.4, rng.random() < 0.35
    kernel, stride, dilation = (
        [plain if is_plain else rng.randint(1, most) for _ in range(rank)]
        for plain, most in ((3, 4), (1, 3), (1, 2))
    )
    named = {"dilation": dilation, "groups": groups, "bias": rng.random() < 0.5}
    if is_transposed:
        named["output_padding"] = [
            rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)
        ]
    given, made = (groups * rng.choice([1, 1, 3] if groups > 2 else [1, 9, 20]) for _ in "io")
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    layer = kind(given, made, kernel, stride, [rng.randint(0, 2) for _ in kernel], **named)
    return layer, rng.choice(layouts(torch.randn(2, given, *(rng.randint(7, 10) for _ in kernel))))


@pytest.mark.parametrize("seed", sampled(range(30), keep=range(3)))
def test_random_convolutions(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    layers, inputs = zip(*(random_convolution(rng) for _ in range(12)), strict=True)
    model = model_of(
        lambda m, *x: [f(y) for f, y in zip(m.layers, x, strict=True)], layers=nn.ModuleList(layers)
    )
    assert worst(model, inputs) <= 1


@pytest.mark.parametrize("in_blocks", [False, True])
def test_attention(in_blocks, monkeypatch):
    if in_blocks:
        monkeypatch.setattr(attention_gradient, "_SCORES_AT_ONCE", 1)
        monkeypatch.setattr(attention_gradient, "_LEAST_QUERIES", 7)
    attend = F.scaled_dot_product_attention

    def forms(q, k, v, mask):
        return [
            attend(q, k, v),
            attend(q, k, v, is_causal=True, scale=0.2),
            attend(q, k[:, :, :9], v[:, :, :9], is_causal=True),
            attend(q, k, v, mask),
            attend(q, k[:, :2], v[:, :2], mask[:1], enable_gqa=True),
        ]

    mask = torch.rand(23, 31) < 0.7
    mask[5] = False
    inputs = [torch.randn(2, 4, n, 16) for n in (23, 31, 31)]
    assert worst(forms, [*inputs, mask]) <= 1


@pytest.mark.parametrize("name", ["batch", "group", "layer"])
def test_a_region_that_steps_aside_gives_the_same(name, monkeypatch):
    """PyTorch then runs the stand-ins, on values that were saved in the engine's layout."""

    def forward(m, x):
        h = F.max_pool2d(m.inner(x), 2)
        return F.scaled_dot_product_attention(h, h, h, is_causal=True)

    model, inputs = model_of(forward, inner=normed(name)), [torch.randn(4, 3, 8, 9)]
    expected = gradients(model, model, inputs, 1)
    fast = fused(model)

    def call(x):
        y = fast(x)
        monkeypatch.setattr(region.Region, "_plan_for", lambda *_: Unsupported("of a test"))
        return y

    assert_close(gradients(model, call, inputs, 1), expected)
