"""A GPU region's first use, beside eager. The GPU is emulated, and so are cuDNN and the clock."""

import copy

import pytest
import torch
from helpers import assert_close, fused, model_of
from torch import nn

import tailfuse
from gpu_tools import emulation, models
from tailfuse.torch import gpu, race

CONVOLUTION = "tailfuse_convolution"


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(autouse=True)
def emulated_gpu(kernels, monkeypatch, request):
    """The tests share their kernels, but not their verdicts."""
    monkeypatch.setenv("TAILFUSE_CACHE_DIR", str(kernels))
    real = gpu.environment
    monkeypatch.setattr(gpu, "environment", lambda device: (*real(device), request.node.name))
    rule = getattr(request, "param", "even")
    with emulation.gpu(), emulation.cpu_tensors_as_cuda(rule), torch.no_grad():
        yield rule


@pytest.fixture
def clock(emulated_gpu):
    """Eager takes a second, and the engine's tiles take `clock.ours`."""

    class Clock:
        ours = (0.5,)
        readings = 0

        def __call__(self, call, repeats, device):
            call()
            self.readings += 1
            return (1.0, *self.ours)[(self.readings - 1) % (1 + len(self.ours))]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "seconds", clock := Clock())
        yield clock


def layer():
    return nn.Sequential(nn.Conv1d(16, 8, 1), nn.Tanh()), 4 * torch.randn(2, 16, 24)


def launches_of(call):
    before = emulation.launches(CONVOLUTION)
    call()
    return emulation.launches(CONVOLUTION) - before


@pytest.mark.parametrize("emulated_gpu", ["none", "even", "away", "truncate"], indirect=True)
def test_the_engine_rounds_as_eager_is_seen_to(emulated_gpu, clock):
    model, x = layer()
    x = (x.view(torch.int32) & ~0x1FFF | 0x1000).view(torch.float32)  # Every value is a tie.
    fast = fused(model, strict=False)
    assert models.error_ratio(fast(x), model(x)) <= 1
    assert launches_of(lambda: fast(x)) == 1
    text = str(tailfuse.explain(model, x))
    assert "take 500 ms against its 1e+03 ms" in text
    assert (f"by the rule {emulated_gpu}" in text) == (emulated_gpu != "none")


def test_the_slower_side_steps_aside_and_the_verdict_outlives_the_compilation(clock):
    clock.ours = (2.0,)
    model, x = layer()
    fast = fused(model, strict=False)
    assert torch.equal(fast(x), model(x))
    readings = clock.readings
    torch.compiler.reset()
    assert launches_of(lambda: fused(model, strict=False)(x)) == 0
    report = tailfuse.explain(model, x)
    assert report.fallback_ops == ["aten.convolution.default", "aten.tanh.default"]
    assert "take 2e+03 ms against its" in str(report)
    assert clock.readings == readings
    fast(x[:1])
    assert clock.readings > readings


def test_a_verdict_on_inputs_of_nan_is_not_kept(clock):
    clock.ours = (2.0,)
    model, x = layer()
    assert tailfuse.explain(model, x * torch.nan).fallback_ops
    clock.ours = (0.5,)
    assert not tailfuse.explain(model, x).fallback_ops


def test_a_warm_call_notices_other_sizes_and_other_flags():
    model, x = layer()
    fast = fused(model, dynamic=True)
    for given in (x, x, torch.cat([x, x]), x):
        assert models.error_ratio(fast(given), model(given)) <= 1
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    try:
        assert models.error_ratio(fast(x), model(x)) <= 1
    finally:
        torch.backends.cudnn.conv.fp32_precision = "tf32"


def test_each_layer_has_a_verdict_of_its_own(clock):
    model = nn.Sequential(nn.Conv1d(16, 8, 1), nn.Tanh(), nn.Linear(24, 8))
    assert str(tailfuse.explain(model, layer()[1])).count("verdict: tailfuse runs") == 2


def test_max_autotune_takes_the_fastest_tile(clock):
    clock.ours = (3.0, 2.0, 0.5, 4.0)
    model, x = layer()
    fast = torch.compile(model, backend="tailfuse", mode="max-autotune")
    assert_close(fast(x), model(x))
    report = tailfuse.Report()
    token = tailfuse.torch.recording.current_report.set(report)
    fast(x)
    tailfuse.torch.recording.current_report.reset(token)
    assert "tile number 3" in str(report)


def test_strict_and_deterministic_runs_read_no_clock(clock):
    clock.ours = (2.0,)
    model, x = layer()
    assert launches_of(lambda: fused(model)(x)) > 0
    assert not tailfuse.explain(model, x, options={"strict": True}).fallback_ops
    torch.use_deterministic_algorithms(True)
    try:
        assert not tailfuse.explain(model, x).fallback_ops
    finally:
        torch.use_deterministic_algorithms(False)
    assert clock.readings == 0


@pytest.mark.parametrize("emulated_gpu", ["truncate"], indirect=True)
def test_a_region_that_disagrees_steps_aside_or_warns_if_strict(clock):
    model, x = layer()
    assert torch.equal(fused(model, strict=False, rounding="away")(x), model(x))
    with pytest.warns(RuntimeWarning, match="differ from eager's by"):
        assert not torch.equal(fused(model, rounding="away")(x), model(x))
    # It was the values that disagreed, so the verdict was not kept.
    assert not tailfuse.explain(model, 0 * x, options={"rounding": "away"}).fallback_ops


def test_a_race_moves_no_generator_and_no_running_statistic(clock):
    model = model_of(
        lambda m, x: m.drop(m.norm(m.conv(x))),
        conv=nn.Conv1d(16, 8, 1),
        norm=nn.BatchNorm1d(8),
        drop=nn.Dropout(0.5),
    )
    twin, x = copy.deepcopy(model), layer()[1]
    torch.manual_seed(1)
    expected = twin(x), torch.rand(1)
    torch.manual_seed(1)
    assert_close((fused(model, strict=False)(x), torch.rand(1)), expected)
    assert_close(list(model.buffers()), list(twin.buffers()))
    assert clock.readings > 0


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [("is_capturing", True, "being captured"), ("free_bytes", 1000, "too much memory")],
)
def test_no_race_is_run_in_a_capture_or_without_room(clock, name, value, reason):
    model, x = layer()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, name, lambda *_: value)
        assert reason in str(tailfuse.explain(model, x))
    assert clock.readings == 0
    assert "against its" in str(tailfuse.explain(model, x))


def test_a_depthwise_convolution_matches_exact_float32_under_the_tf32_flag():
    model, x = nn.Conv2d(6, 6, 3, groups=6), 4 * torch.randn(2, 6, 9, 11)
    exact = copy.deepcopy(model).double()(x.double())
    for options in ({}, {"precision": "tf32"}):
        assert models.error_ratio(fused(model, **options)(x), exact) <= 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_region_of_16_bits_may_be_nearer_to_the_truth_than_eager(clock, dtype):
    """The norm magnifies what eager loses as it rounds the sums beside their bias."""
    model = nn.Sequential(nn.Conv1d(16, 8, 1), nn.GroupNorm(8, 8)).to(dtype)
    model[0].bias.fill_(30)
    x = layer()[1].to(dtype)
    fast = fused(model, strict=False)
    assert models.error_ratio(fast(x), models.exact(model, [x], (False, False))) <= 1
    assert race.difference([fast(x).float()], [model(x).float()]) > 10
    assert launches_of(lambda: fast(x)) == 1


def test_under_autocast_a_layer_casts_its_own_operands(clock):
    model = nn.Sequential(nn.Conv1d(16, 8, 1), nn.Tanh(), nn.Linear(24, 8))
    x = layer()[1]
    with torch.autocast("cpu", torch.bfloat16):
        text, ours, eager = str(tailfuse.explain(model, x)), fused(model)(x), model(x)
    assert text.count("verdict: tailfuse runs;") == text.count("bf16 in one product") == 2
    assert text.count("stage 1") == 2
    assert "stage 2" not in text
    assert ours.dtype == torch.bfloat16
    assert race.excess([ours], [eager], [models.exact(model, [x], (False, False))]) <= 1


def test_the_precision_bf16_is_not_raced(clock):
    model, x = layer()
    text = str(tailfuse.explain(model, x, options={"precision": "bf16"}))
    assert "bf16 in one product" in text
    assert "rounding to bfloat16; not raced" in text


def test_a_result_of_16_bits_may_not_be_much_worse_than_eagers():
    exact = torch.linspace(1, 2, 1000)
    eager = (exact + 0.01).bfloat16()

    def excess(ours, eager=eager):
        return race.excess([ours.to(eager.dtype)], [eager], [exact])

    assert excess(exact) < excess(exact - 0.01) < 1 < excess(exact + 0.015)
    assert excess(exact.index_fill(0, torch.tensor(5), 1.1)) > 1
    assert excess(exact.index_fill(0, torch.tensor(5), torch.nan)) == torch.inf
    cast = exact.bfloat16()  # The last bit of a float32 may decide which way a value goes.
    flipped = cast.index_fill(0, torch.tensor(0), 1 + 2**-7)
    assert race.excess([flipped], [cast], [cast.float()]) <= 1
    overflowed = (exact * torch.inf).half()
    assert excess(exact, overflowed) < 1 < excess(exact + 0.01, overflowed)


def test_large_results_are_compared_in_slices(monkeypatch):
    monkeypatch.setattr(race, "_COMPARED_AT_ONCE", 5)
    x = torch.zeros(3, 7, 4)
    x[0, 0, :2] = torch.tensor([torch.nan, torch.inf])
    y = x.transpose(0, 2).contiguous().transpose(0, 2)
    assert race.difference([x], [y]) == 0
    x[2, 6, 3] = 3e-4
    assert race.difference([x], [y]) == pytest.approx(3)
    x[1, 1, 1] = torch.nan
    assert race.difference([x], [y]) == torch.inf


def test_integers_must_be_equal():
    x = torch.tensor([2**40, 3])
    assert race.difference([x, x > 3], [x.clone(), x > 3]) == 0
    assert race.difference([x], [x + torch.tensor([1, 0])]) == torch.inf
    assert race.difference([x > 3], [x > 2]) == torch.inf
