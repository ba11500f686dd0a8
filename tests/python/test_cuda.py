"""The CUDA paths of the backend, `load` and the command line, on the emulated GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import assert_like_eager, fused, model_of, network
from onnx_helpers import assert_near, in_onnxruntime, random, save
from torch import nn

import tailfuse
from gpu_tools import emulate, emulation, models
from tailfuse._cuda import CudaArray
from tailfuse._tensors import dtype_named

GRAPH = "x = input f32[3, 16]\nw = param f32[8, 16]\ny = linear(x, w)\nz = relu(y)\nreturn z\n"
PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(3, channels, 3)

    def forward(self, x):
        return torch.tanh(self.conv(x)).amin(1)

def get_inputs():
    return [torch.randn(64, 3, 64, 30)]

def get_init_inputs():
    return [16]
"""


@pytest.fixture(autouse=True)
def emulated_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("TAILFUSE_CACHE_DIR", str(tmp_path / "kernels"))
    with emulation.gpu():
        yield


@pytest.fixture
def as_cuda():
    with emulation.cpu_tensors_as_cuda(), torch.no_grad():
        yield


@pytest.fixture
def set_flags():
    conv, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul

    def assign(convolutions, linear):
        conv.fp32_precision, matmul.fp32_precision = convolutions, linear

    before = conv.fp32_precision, matmul.fp32_precision
    yield assign
    assign(*before)


@pytest.fixture
def program(tmp_path):
    (tmp_path / "net.tfg").write_text(GRAPH)
    return tailfuse.load(tmp_path / "net.tfg")


def operands():
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, np.float32) for shape in ((3, 16), (8, 16))]


def spoil_the_tensor_cores():
    emulation.library().tailfuse_emulator_plant(b"a.moved(a_low), b, adds);", b"a, b, adds);")


def command(*arguments, **variables):
    """Run in a process that has no emulator."""
    environment = {k: v for k, v in os.environ.items() if k not in emulation.environment()}
    return subprocess.run(
        [sys.executable, "-m", "tailfuse", *arguments],
        env=environment | variables,
        capture_output=True,
        text=True,
        check=True,
    ).stdout


class Foreign:
    """A tensor of some other framework: all that it offers is DLPack."""

    def __init__(self, array):
        self._array = CudaArray.from_numpy(array)
        self.streams = []

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, *, stream):
        self.streams.append(stream)
        return self._array.__dlpack__(stream=stream)


def test_load_takes_and_returns_dlpack_tensors(program):
    x, w = operands()
    given = Foreign(x)
    result = program(given, w=Foreign(w))
    assert (result.shape, result.__dlpack_device__(), given.streams) == ((3, 8), (2, 0), [1])
    np.testing.assert_allclose(result.numpy(), np.maximum(x @ w.T, 0), atol=1e-4, rtol=1e-4)
    assert program(Foreign(-x), Foreign(w), out=result) is result
    np.testing.assert_allclose(result.numpy(), np.maximum(-x @ w.T, 0), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "in_text"), [("bfloat16", "bf16"), ("float16", "f16")])
def test_load_takes_and_returns_16_bits(tmp_path, name, in_text):
    (tmp_path / "narrow.tfg").write_text(GRAPH.replace("f32", in_text))
    program, dtype = tailfuse.load(tmp_path / "narrow.tfg"), dtype_named(name)
    x, w = (np.rint(4 * each).astype(dtype) for each in operands())  # Their sums are exact.
    result = program(Foreign(x), Foreign(w))
    assert result.dtype == dtype
    exact = np.maximum(x.astype(np.float32) @ w.astype(np.float32).T, 0)
    assert np.array_equal(result.numpy(), exact.astype(dtype))
    with pytest.raises(tailfuse.Error, match=f"input x has dtype .* but must be {name}"):
        program(Foreign(operands()[0]), Foreign(w))


def test_an_onnx_model_with_a_recurrent_layer_takes_new_shapes(tmp_path):
    text = "(float[steps, n, 4] x) => (float[] y) { y = LSTM<hidden_size=3>(x, w, r) }"
    path = save(tmp_path / "net.onnx", text, w=random(1, 12, 4), r=random(1, 12, 3))
    program = tailfuse.load(path)
    for shape in ((2, 2, 4), (3, 1, 4)):
        x = random(*shape)
        assert_near(program(Foreign(x)).numpy(), in_onnxruntime(path, x))
        assert_near(program(x), in_onnxruntime(path, x))


def test_load_takes_any_type_and_reports_a_bad_index(tmp_path):
    text = """(int32[n] ids, bool[n] keep) => (int64[n] y, bool[n] late) {
        rows = Gather(table, ids)
        y = Where(keep, rows, none)
        late = Greater(y, none)
    }"""
    table = np.array([2**53 + 1, -(2**63), 7])
    program = tailfuse.load(save(tmp_path / "net.onnx", text, table=table, none=np.array([5])))
    ids, keep = np.array([0, -2, 2, 0], np.int32), np.array([True, True, True, False])
    y, late = program(Foreign(ids), Foreign(keep))
    assert (y.dtype, y.numpy().tolist()) == (np.int64, [2**53 + 1, -(2**63), 7, 5])
    assert (late.dtype, late.numpy().tolist()) == (bool, [True, False, True, False])
    assert program(Foreign(ids), Foreign(~keep), out=(y, late))[0].numpy()[0] == 5
    with pytest.raises(tailfuse.Error, match="index 3 is out of range for axis 0"):
        program(Foreign(ids + 1), Foreign(keep))
    with pytest.raises(tailfuse.Error, match=r"input keep has dtype .* but must be bool"):
        program(Foreign(ids), Foreign(keep.view(np.uint8)))


def test_an_onnx_model_multiplies_computed_tensors_and_resizes(tmp_path):
    text = """(float[1, 2, 3, 4] a, float[1, 2, 4, 3] b) => (float[] y) {
        p = MatMul(a, b)
        y = Resize<mode="linear">(p, , scales)
    }"""
    path = save(tmp_path / "net.onnx", text, scales=np.array([1, 1, 1, 2], np.float32))
    a, b = random(1, 2, 3, 4), random(1, 2, 4, 3)
    assert_near(tailfuse.load(path)(Foreign(a), Foreign(b)).numpy(), in_onnxruntime(path, a, b))


def test_load_names_what_is_wrong(program):
    x, w = operands()
    for arguments, named, message in [
        ((Foreign(x), w), {}, "input w is not a CUDA tensor, but the first input is"),
        ((x, Foreign(w)), {}, "input w cannot be read as a tensor of float32 on the CPU"),
        ((Foreign(w), Foreign(w)), {}, r"input x has shape \[8, 16\]"),
        ((x, w), {"stream": 0}, "a stream was given, but input x is not a CUDA tensor"),
        ((Foreign(x), Foreign(w)), {"stream": "0"}, "stream must be a CUDA stream's handle"),
    ]:
        with pytest.raises(tailfuse.Error, match=message):
            program(*arguments, **named)


def test_load_warns_of_a_wrong_kernel_and_still_gets_it_right(program):
    spoil_the_tensor_cores()
    x, w = operands()
    with pytest.warns(RuntimeWarning, match="first-use check.*generic kernels"):
        result = program(Foreign(x), Foreign(w))
    np.testing.assert_allclose(result.numpy(), np.maximum(x @ w.T, 0), atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("as_cuda")
def test_a_network_with_joins_pads_and_shuffles():
    assert_like_eager(network(), torch.randn(1, 3, 4, 8), precision="fp32", freeze=True)


def test_a_bad_rounding_rule_is_refused():
    with pytest.raises(tailfuse.Error, match="rounding must be 'even', 'away' or 'truncate'"):
        tailfuse.explain(nn.ReLU(), torch.ones(1), options={"rounding": "up"})


@pytest.mark.usefixtures("as_cuda")
class TestBackend:
    def test_a_staged_tail_moves_running_statistics_once(self):
        model = model_of(
            lambda m, x: torch.relu(m.norm(m.conv(x))),
            conv=nn.Conv2d(4, 12, 3),
            norm=nn.BatchNorm2d(12),
        )
        x = torch.randn(2, 4, 7, 9).contiguous(memory_format=torch.channels_last)
        assert_like_eager(model, x, precision="fp32")
        assert emulation.launches("tailfuse_convolution") == 1

    def test_precision_follows_each_flag_from_call_to_call(self, set_flags):
        model = model_of(
            lambda m, x, y: (m.conv(x), m.linear(y)),
            conv=nn.Conv1d(32, 8, 1),
            linear=nn.Linear(32, 8),
        )
        inputs = 4 * torch.randn(1, 32, 24), 4 * torch.randn(24, 32)
        fast = fused(model)
        for flags in ((True, False), (False, True)):
            set_flags(*("tf32" if on else "ieee" for on in flags))
            got = fast(*inputs)
            assert models.error_ratio(got, models.exact(model, inputs, flags)) <= 1
            for ours, theirs in zip(got, models.exact(model, inputs, flags[::-1]), strict=True):
                assert models.error_ratio(ours, theirs) > 1

    def test_load_takes_pytorchs_tensors_as_they_are(self, program, monkeypatch):
        monkeypatch.setattr(torch.Tensor, "__dlpack_device__", lambda _: (2, 0))
        x, w = map(torch.from_numpy, operands())
        with emulation.adopted([x, w, out := torch.empty(3, 8)]):
            assert program(x, w, out=out) is out
        torch.testing.assert_close(out, torch.relu(x @ w.T), atol=1e-4, rtol=1e-4)
        with pytest.raises(tailfuse.Error, match=r"input w has dtype torch\.float64"):
            program(x, w.double())

    def test_integers_masks_and_lookups_run_in_the_engine(self):
        def forward(m, ids, keep):
            places = torch.arange(ids.shape[1]) * 0.5
            x = torch.sin(m.table(ids) + places[:, None]).masked_fill(~keep[..., None], 0)
            return x.tril(), ids // 3 + 2**40, x.gather(2, ids[..., None] % 4)

        model = model_of(forward, table=nn.Embedding(9, 4))
        ids, keep = torch.randint(9, (2, 5)), torch.rand(2, 5) < 0.7
        fast = fused(model)
        for _ in range(2):
            torch.testing.assert_close(fast(ids, keep), model(ids, keep))
        assert emulation.launches("tailfuse_generic_embedding") > 1
        with pytest.raises(IndexError, match=r"embedding.* in table: index 9 is out of range"):
            fast(ids.fill_(9), keep)

    def test_attention_and_scans_are_left_to_pytorch(self):
        x = torch.randn(2, 3, 4)
        text = str(tailfuse.explain(lambda x: (x @ x.mT).cumsum(1), x))
        assert "on a GPU, matmul is left to PyTorch" in text
        assert "on a GPU, cumsum is left to PyTorch" in text

    def test_frozen_weights_are_packed_once(self):
        model, x = nn.Linear(16, 8), torch.randn(3, 16)
        fast = fused(model, freeze=True)
        fast(x)
        before = emulation.launches("tailfuse_pack_weights")
        for scale in (1, 2):
            torch.testing.assert_close(fast(scale * x), model(scale * x), atol=1e-4, rtol=1e-4)
        assert emulation.launches("tailfuse_pack_weights") == before > 0

    def test_a_wrong_kernel_hands_over_to_pytorch_or_raises_if_strict(self):
        spoil_the_tensor_cores()
        model, x = nn.Linear(16, 8), torch.randn(3, 16)
        fast = fused(model, strict=False)
        with pytest.warns(RuntimeWarning, match="first-use check.*PyTorch runs in its place"):
            assert torch.equal(fast(x), model(x))
        assert torch.equal(fast(x), model(x))
        assert emulation.launches("tailfuse_linear") == 1
        with pytest.warns(RuntimeWarning), pytest.raises(tailfuse.Error, match="first-use check"):
            fused(model)(x)


def test_explain_needs_no_gpu_and_uses_the_real_compiler():
    text = command("explain", "5", "--device", "cuda", "--precision", "tf32")
    for part in ("tiles of 64 channels", "168 registers", "KiB shared", "0.898 ms", "fp16"):
        assert part in text


def test_missing_libraries_are_named():
    assert "NVRTC cannot be loaded" in command(
        "explain", "5", "--device", "cuda", TAILFUSE_NVRTC="absent.so"
    )
    assert "driver cannot be loaded (absent.so" in command("info", TAILFUSE_CUDA_DRIVER="absent.so")


@pytest.mark.filterwarnings("ignore")
def test_emulate_exits_with_0_only_on_a_match(tmp_path, monkeypatch, capsys):
    (tmp_path / "problem.py").write_text(PROBLEM)
    assert emulate.main([str(tmp_path / "problem.py"), "--gflop", "0.001"]) == 0
    assert "tf32 (ties to even)" in capsys.readouterr().out
    assert emulate.main(["82", "--gpu", "sm_80", "--gflop", "0.002"]) == 0
    assert emulate.main([str(tmp_path / "absent.py")]) == 1

    configure = emulation.library().tailfuse_emulator_configure
    spoilt = lambda *given: (configure(*given), spoil_the_tensor_cores())  # noqa: E731
    monkeypatch.setattr(emulation.library(), "tailfuse_emulator_configure", spoilt)
    assert emulate.main(["82", "--gflop", "0.002"]) == 1
    assert "failed its first-use check" in capsys.readouterr().err
