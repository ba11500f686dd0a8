"""Whole steps of training: what is saved, what is freed, and what is refused."""

import copy

import level2
import pytest
import torch
import torch.nn.functional as F
from eager_twin import saved_sizes
from gradient_rule import gradients, reported, worst
from helpers import assert_close, fused, model_of, network, sampled
from judge import judge
from test_level2 import SAMPLE, narrowed
from torch import nn
from torch.utils.checkpoint import checkpoint

import tailfuse
from gpu_tools import emulation
from tailfuse import _core


@pytest.mark.parametrize("number", sampled(range(1, 101), keep=SAMPLE))
@pytest.mark.usefixtures("collected")
def test_level2(number, monkeypatch):
    """In about one draw of a hundred, a value lies so near a gate's edge that float32 cannot tell
    its side. That is as likely in eager, and a wrong gradient would be wrong in all three draws."""
    monkeypatch.setitem(level2.problems(), number, narrowed(level2.problems()[number]))
    model, inputs = level2.load(number)
    fast = fused(model)
    torch.manual_seed(0)
    draws = [inputs, *([torch.rand_like(x) * 2 - 1 for x in inputs] for _ in range(2))]
    assert any(worst(model, each, fast) <= 1 for each in draws)


def test_a_little_of_every_block():
    left = [
        f"aten.{op}.default"
        for op in (
            "reflection_pad2d_backward",
            "_weight_norm_interface",
            "_weight_norm_interface_backward",
        )
    ]
    torch.manual_seed(0)
    assert worst(network().train(), [torch.randn(3, 3, 12, 10)], left_to_pytorch=left) <= 1


class Block(nn.Module):
    def __init__(self, width, gate):
        super().__init__()
        layers = (
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width))
            for _ in range(2)
        )
        self.first, self.second = layers
        self.gate = gate

    def forward(self, x):
        return self.gate(x + self.second(self.gate(self.first(x))))


def resnet(blocks, gate=F.silu, width=32):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1), *(Block(width, gate) for _ in range(blocks))
    )


def test_a_deep_network_takes_winograd_in_all_three_products():
    model, x = resnet(5), torch.randn(4, 3, 32, 32)
    fast = fused(model)
    assert worst(model, [x], fast) <= 0.1
    with reported() as report:
        gradients(model, fast, [x])
    lines = "\n".join(report._regions).splitlines()
    for op in "conv(", "conv_transpose(", "weight_gradient(":
        assert sum(f"= {op}" in line and "winograd" in line for line in lines) >= 10, op


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x,
        lambda x: x * 50 + 100,
        lambda x: x * (x.abs() > 2.5),
        lambda x: x[..., :1, :1] + 1e-3 * x,
    ],
    ids=["plain", "large", "sparse", "flat"],
)
def test_the_results_of_a_deep_step_keep_their_tolerance(spoil):
    model, x = resnet(5, F.relu), spoil(torch.randn(4, 3, 32, 32))
    got = fused(copy.deepcopy(model))(x)
    assert got.requires_grad
    assert judge(got.detach(), model, [x]) <= 1


@pytest.mark.parametrize(("batch", "is_fast"), [(4, False), (80, True)])
def test_few_values_before_a_gate_are_computed_directly(batch, is_fast):
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2))
    with reported() as report:
        fused(model)(torch.randn(batch, 64, 32, 32))
    assert ("winograd" in report._regions[0]) == is_fast


def test_running_statistics_move_once():
    model, x = resnet(1), torch.randn(4, 3, 8, 8)
    twin = copy.deepcopy(model)
    for call in fused(model), twin:
        loss = call(x).square().mean()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_close(list(model.buffers()), list(twin.buffers()))
    assert model[1].first[1].num_batches_tracked == 1


def test_gradients_do_not_depend_on_the_thread_count():
    model, x = resnet(2, F.relu), torch.randn(4, 3, 32, 32)
    fast, usual = fused(model), torch.get_num_threads()
    try:
        found = [torch.set_num_threads(n) or gradients(model, fast, [x]) for n in (1, 3)]
    finally:
        torch.set_num_threads(usual)
    assert all(map(torch.equal, *found))


def test_a_gradient_that_is_not_finite_stays_with_its_sample():
    model, x = resnet(1).eval(), torch.randn(4, 3, 32, 32, requires_grad=True)
    y = fused(model)(x)
    given = torch.randn_like(y)
    given[2, 3, 4, 5] = torch.inf
    y.backward(given)
    assert x.grad.isfinite().flatten(1).all(1).tolist() == [True, True, False, True]
    assert not model[1].second[0].weight.grad.isfinite().all()


def large(call, x):
    """How many maps of the network's full size a call saves."""
    return saved_sizes(call, x).count(x.numel() // 3 * 32)


def test_contractions_are_saved_and_their_tails_are_not():
    model, x = resnet(4), torch.randn(2, 3, 16, 16)
    assert 9 <= large(fused(model), x) <= 11  # Nine layers, and some sums with a residual.
    assert large(model, x) > 20


def test_a_cheap_layer_whose_tail_shrinks_it_is_not_saved():
    model = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.Tanh(), nn.MaxPool2d(4))
    assert large(fused(model), torch.randn(2, 3, 16, 16)) == 0


def test_a_memory_budget_is_a_share_of_what_would_be_saved():
    model, x = resnet(4), torch.randn(2, 3, 16, 16)
    counts = []
    for budget in 1, 0.5, 0:
        torch.compiler.reset()
        with torch._functorch.config.patch(activation_memory_budget=budget):
            fast = fused(model)
            assert worst(model, [x], fast) <= 1
            counts.append(large(fast, x.requires_grad_()))
    assert 0 == counts[2] < counts[1] <= counts[0] / 2


def test_checkpoints_save_only_what_they_start_from():
    def forward(m, x):
        for block in m.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    model, x = model_of(forward, blocks=resnet(3).eval()), torch.randn(2, 3, 16, 16)
    assert worst(model, [x]) <= 1
    assert large(fused(model), x) == 3


def test_the_backward_pass_frees_saved_values_as_it_goes():
    model, x = resnet(4), torch.randn(8, 3, 64, 64)
    fast = fused(model)
    in_use = []
    real = tailfuse.torch.cpu_region.CpuRegion.__call__
    y = fast(x).sum()
    before = _core.memory_use().in_use
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            tailfuse.torch.cpu_region.CpuRegion,
            "__call__",
            lambda *args: in_use.append(_core.memory_use().in_use) or real(*args),
        )
        y.backward()
    each = 8 * 32 * 64 * 64 * 4
    assert in_use[-1] <= before - 6 * each


@pytest.mark.parametrize("wanted", ["weight", "bias", "upstream"])
def test_a_second_derivative_raises_whatever_it_is_taken_for(wanted):
    layer, scale = nn.Linear(300, 8), torch.tensor(2.0, requires_grad=True)
    x = torch.randn(4, 300) * scale
    y = fused(lambda x: layer(x * 2).sin()[1:])(x).sum()
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    assert_close(slope, torch.autograd.grad(layer(x * 2).sin()[1:].sum(), x)[0])
    with pytest.raises(tailfuse.Error, match="cannot be differentiated"):
        torch.autograd.grad(y + slope.square().sum(), getattr(layer, wanted, scale))


def flattening():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Tanh(), nn.Flatten(), nn.Linear(256, 3)]
    return nn.Sequential(*layers), torch.randn(4, 3, 6, 6, requires_grad=True)


def test_gradients_that_vmap_has_batched():
    (model, x), given = flattening(), torch.randn(5, 4, 3)
    got, expected = (
        torch.autograd.grad(call(x), x, given, is_grads_batched=True)
        for call in (fused(model), model)
    )
    assert_close(got, expected)


def test_compiled_autograd_reads_what_was_saved():
    model, x = flattening()
    expected = torch.autograd.grad(model(x).sin().sum(), x)
    loss = fused(model)(x).sin().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_close((x.grad,), expected)


def test_the_profile_of_a_step_has_both_passes():
    def step(model, x):
        with torch.enable_grad():
            model(x).sum().backward()

    model, x = flattening()
    assert "weight_gradient" in str(tailfuse.profile(step, model, x.detach()))
    assert "weight_gradient" in str(tailfuse.explain(step, model, x.detach()))
    assert model[0].weight.grad is None


@pytest.mark.filterwarnings("error:tailfuse")
def test_on_a_gpu_pytorch_has_the_contractions_and_repeats_none(tmp_path, monkeypatch):
    monkeypatch.setenv("TAILFUSE_CACHE_DIR", str(tmp_path))
    layers = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    model, x = (
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 8), nn.Tanh()),
        torch.randn(4, 3, 8, 8),
    )
    expected = gradients(model, model, [x], 1)
    with emulation.gpu(), emulation.cpu_tensors_as_cuda("none"), reported() as report:
        assert_close(gradients(model, fused(model, precision="fp32"), [x], 1), expected)
    left = [op.split(".")[1] for op, _ in report._fallbacks]
    assert [op for op in left if "pool" not in op] == ["mm", "mm", "convolution_backward"]
