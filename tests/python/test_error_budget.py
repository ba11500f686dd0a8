"""Fast algorithms and folds stay within the tolerance, whatever magnifies their errors."""

import pytest
import torch
import torch.nn.functional as F
import unkind
from helpers import fused, model_of
from torch import nn
from unkind import in_float64, kaiming, of, share_of_tolerance, zero_mean

import tailfuse


@pytest.fixture(autouse=True)
def _no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def flat_through(norm, rank=2, extent=64):
    """Winograd rounds equal windows differently, and each norm magnifies that by 1 / sqrt(eps)."""
    layers = []
    for _ in range(3):
        conv = getattr(nn, f"Conv{rank}d")(32, 32, 3, padding=1, padding_mode="reflect")
        layers += [conv, norm(), nn.ReLU()]
        layers[-2].bias.normal_(0, 0.5)
    return nn.Sequential(*layers), torch.ones(1, 32, *[extent] * rank)


def small_variance(layer, x, channels=slice(None)):
    norm = getattr(nn, f"BatchNorm{max(x.dim() - 2, 1)}d")(layer.bias.numel())
    norm.running_var[channels] = 5e-4
    return nn.Sequential(kaiming(layer), norm, nn.ReLU()), x


def volume():
    return nn.Conv3d(32, 32, 3, padding=1), torch.randn(1, 32, 20, 20, 20)


def faint_beside_fainter():
    x = 1e-12 * torch.randn(2, 64, 56, 56)
    x[:, :, 21:] *= 1e-5
    conv = nn.Conv2d(64, 64, 3, padding=1, bias=False)
    return nn.Sequential(conv, of(lambda y: F.normalize(y, eps=1e-30))), x


def gated():
    conv, x = volume()
    return model_of(lambda m, x: m.conv(x) * (15 * x), conv=kaiming(conv)), x


def alike_channels():
    """Their sum is a filter 256 times as large, and its terms cancel."""
    conv = zero_mean(nn.Conv2d(16, 256, 3, bias=False))
    conv.weight[1:] = conv.weight[0] + 0.01 * conv.weight[1:]
    return nn.Sequential(conv, of(lambda y: y.sum(1))), 1 + 1e-3 * torch.randn(2, 16, 64, 64)


CASES = {
    "flat through instance norms": lambda: flat_through(lambda: nn.InstanceNorm2d(32, affine=True)),
    "flat through group norms": lambda: flat_through(lambda: nn.GroupNorm(32, 32)),
    "a flat volume": lambda: flat_through(lambda: nn.InstanceNorm3d(32, affine=True), 3, 16),
    "a sum of taps that cancel": lambda: (
        nn.Sequential(zero_mean(nn.Conv2d(16, 64, 3, bias=False)), of(lambda y: y.sum((2, 3)))),
        torch.rand(4, 16, 128, 128),
    ),
    "a sum of alike channels": alike_channels,
    "a pool of edges with a large mean": lambda: (
        nn.Sequential(zero_mean(nn.Conv2d(16, 64, 3)), nn.AvgPool2d(8)),
        1000 + 20 * torch.randn(4, 16, 66, 66),
    ),
    "a small variance": lambda: small_variance(*volume()),
    "a small variance in one channel": lambda: small_variance(*volume(), 5),
    "a small variance after a transposed convolution": lambda: small_variance(
        nn.ConvTranspose2d(64, 64, 4, 2, 1), torch.randn(2, 64, 32, 32)
    ),
    "a small variance after a linear layer": lambda: small_variance(
        nn.Linear(2048, 2048), 0.5 * torch.randn(1024, 2048)
    ),
    "a scale to pixels": lambda: (
        nn.Sequential(nn.Conv2d(64, 64, 3), nn.Tanh(), of(lambda y: 255 * y)),
        0.5 * torch.randn(2, 64, 48, 48),
    ),
    "a large gate": gated,
    "a hidden layer with large values": lambda: (
        nn.Sequential(kaiming(volume()[0]), kaiming(nn.Conv3d(32, 32, 1))),
        22 * torch.randn(1, 32, 24, 24, 24),
    ),
    "flat through edge detectors": lambda: (
        nn.Sequential(*(zero_mean(nn.Conv2d(48, 48, 3, bias=False)) for _ in range(2))),
        torch.full((2, 48, 40, 40), 1e5),
    ),
    "faint values beside fainter ones": faint_beside_fainter,
}


def assert_accurate(model, x, run):
    exact = in_float64(model, x)
    eager = share_of_tolerance(model(x), exact)
    share = share_of_tolerance(torch.as_tensor(run(x)), exact)
    assert share <= max(1, 4 * eager), f"{share:.2f} times the tolerance; eager has {eager:.2f}"


def assert_as_good_as_eager(model, x, run):
    """Among a few large outputs, eager may be lucky at the one that is near zero."""
    exact = in_float64(model, x)
    eager = model(x)
    tolerance = (1e-4 + 1e-4 * exact.abs()) * max(1, 5 * share_of_tolerance(eager, exact))
    allowed = tolerance.clamp(min=4 * (eager - exact).square().mean().sqrt())
    assert ((run(x) - exact).abs() / allowed).max() <= 1


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_case(name, freeze):
    model, x = CASES[name]()
    assert_accurate(model.eval(), x, fused(model, freeze=freeze))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["flat through instance norms", "a small variance"])
def test_case_through_onnx(name, tmp_path):
    model, x = CASES[name]()
    torch.onnx.export(model.eval(), (x,), tmp_path / "net.onnx", dynamo=False)
    program = tailfuse.load(tmp_path / "net.onnx")
    assert_accurate(model, x, lambda x: program(x.numpy()))


def test_a_call_does_not_depend_on_the_one_before():
    model, flat = CASES["flat through instance norms"]()
    fast, lively = fused(model.eval(), freeze=True), torch.randn_like(flat)
    first = fast(lively)
    assert_accurate(model, flat, fast)
    assert torch.equal(fast(lively), first)


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean])
def test_a_folded_sum_reads_the_weights_in_one_stage(reduce):
    model = nn.Sequential(nn.Linear(1024, 1000), of(lambda y: reduce(y, 1)))
    plan = str(tailfuse.explain(model, torch.rand(256, 1024)))
    assert "fold_sum" in plan
    assert plan.count("over [1000, 1024]") == 1


@pytest.mark.parametrize("layers", [1, 3])
def test_a_sum_over_rows_adds_up_no_error_that_they_share(layers):
    torch.manual_seed(0)
    hidden = [part for _ in range(layers) for part in (nn.Linear(512, 512), nn.Tanh())]
    model, x = nn.Sequential(*hidden, of(lambda y: y.sum(0))), 0.6 * torch.randn(2048, 512).sign()
    exact = in_float64(model, x)
    assert (fused(model, freeze=True)(x) - exact).norm() < 3 * (model(x) - exact).norm()


def check_draws(seeds):
    fast_plans = 0
    for seed in seeds:
        model, x, data = unkind.draw(seed)
        print(f"seed {seed}: {data}", model)
        torch.compiler.reset()
        options = {"freeze": seed % 2 == 1}
        assert_as_good_as_eager(model, x, fused(model, **options))
        plan = str(tailfuse.explain(model, x, options=options))
        fast_plans += any(word in plan for word in ("# winograd", "# strassen", "fold_"))
    assert fast_plans > len(seeds) / 2


@pytest.mark.parametrize("count", [20, pytest.param(40, marks=pytest.mark.slow)])
def test_random_layers_on_unkind_data(count):
    check_draws(range(count))


@pytest.mark.long
def test_many_random_layers_on_unkind_data():
    check_draws(range(40, 1500))
