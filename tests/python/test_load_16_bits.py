"""bfloat16 and float16 through `load`, stored weights and the command line."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from onnx_helpers import NARROW, assert_within_ulps, every_value, near_ties, random, same_bits

import tailfuse
from tailfuse import _core, _stored
from tailfuse._graphs import Network
from tailfuse.cli import main

FLOAT16, BFLOAT16 = NARROW
SHORT = {FLOAT16: "f16", BFLOAT16: "bf16"}
NET = "x = input {0}[5, 40]\nw = param {0}[24, 40]\ny = linear(x, w)\nz = tanh(y)\nreturn z\n"
STORED = 'weights "w.safetensors"\n' + NET.replace("40]\ny", "40] @ {1}\ny")

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture(params=NARROW, ids=str)
def dtype(request):
    return request.param


def load(text, dtype, *more, **options):
    Path("net.tfg").write_text(text.format(SHORT[dtype], *more))
    return tailfuse.load("net.tfg", options=options)


def operands(dtype):
    return random(5, 40).astype(dtype), (random(24, 40) / 8).astype(dtype)


def check(z, x, w):
    assert z.dtype == x.dtype
    assert_within_ulps(z, np.tanh(x.astype(np.float64) @ w.astype(np.float64).T), 0.5)


def in_torch(array):
    return torch.from_numpy(array.view(np.int16)).view(getattr(torch, array.dtype.name))


class OnlyDlpack:
    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack__(self, **options):
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()


def test_every_value_is_widened_exactly(dtype):
    x = every_value(dtype)
    y = load("x = input {0}[65536]\ny = cast(x, dtype=f32)\nreturn y", dtype)(x)
    assert same_bits(y, x.astype(np.float32))


def test_floats_round_to_nearest_even(dtype):
    x = near_ties(dtype)
    y = load("x = input f32[{1}]\ny = cast(x, dtype={0})\nreturn y", dtype, x.size)(x)
    with np.errstate(over="ignore"):
        assert same_bits(y, x.astype(dtype))


def test_any_strides_and_frameworks(dtype):
    program, (x, w) = load(NET, dtype), operands(dtype)
    assert [port.dtype for port in (*program.inputs, *program.outputs)] == [dtype] * 3
    frozen = np.frombuffer(x.tobytes(), dtype).reshape(x.shape)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), dtype, offset=1).reshape(x.shape)
    tensors = [in_torch(x).requires_grad_(), in_torch(-x)._neg_view(), in_torch(x.T.copy()).T]
    for given in (x, x[::-1].copy()[::-1], frozen, unaligned, *tensors, OnlyDlpack(in_torch(x))):
        check(program(given, in_torch(w)), x, w)


def test_out_is_written_in_place(dtype):
    program, (x, w) = load(NET, dtype), operands(dtype)
    for wrapped in (np.asarray, in_torch, lambda z: OnlyDlpack(in_torch(z))):
        z = np.zeros((24, 5), dtype).T
        assert program(x, w, out=(out := wrapped(z))) is out
        check(z, x, w)


def test_scalars_and_empty_tensors(dtype):
    program = load("x = input {0}[]\ne = input {0}[0]\ny = neg(x)\nf = neg(e)\nreturn y, f", dtype)
    for x in (dtype.type(3), in_torch(np.array(3, dtype))):
        y, f = program(x, in_torch(np.empty(0, dtype)))
        assert (y.dtype, y.shape, float(y), f.dtype, f.shape) == (dtype, (), -3, dtype, (0,))


@pytest.mark.parametrize("wrapped", [np.asarray, in_torch])
def test_freeze_sees_new_weights(dtype, wrapped):
    program, (x, w) = load(NET, dtype, freeze=True), operands(dtype)
    held = wrapped(w)
    for _ in range(2):
        check(program(x, held), x, w)
        held *= -1


def test_the_wrong_type_names_the_tensor(dtype):
    program, (x, w), (other,) = load(NET, dtype), operands(dtype), set(NARROW) - {dtype}
    for wrong in (x.view(other), in_torch(x.view(other)), x.view(np.uint16), random(5, 40)):
        name = str(wrong.dtype).removeprefix("torch.")
        with pytest.raises(tailfuse.Error, match=f"input x has dtype {name} but must be {dtype}"):
            program(wrong, w)
    with pytest.raises(tailfuse.Error, match=f"output z has dtype {other} but must be {dtype}"):
        program(x, w, out=np.empty((5, 24), other))
    with pytest.raises(tailfuse.Error, match="output z is read-only"):
        program(x, w, out=np.broadcast_to(dtype.type(0), (5, 24)))
    with pytest.raises(tailfuse.Error, match=r"input x .*float8_e5m2"):
        program(torch.zeros(5, 40).to(torch.float8_e5m2), w)


def test_stored_weights_by_name_and_by_offset(dtype):
    x, w = operands(dtype)
    safetensors.numpy.save_file({"a": random(9), "w": w}, "w.safetensors")
    program = load(STORED, dtype, 0)
    for each in (program, pickle.loads(pickle.dumps(program))):
        check(each(x), x, w)
    assert "linear" in str(program.profile(x))
    Path("w.bin").write_bytes(b"\0" * 6 + w.tobytes())
    check(load(STORED.replace(".safetensors", ".bin"), dtype, 6)(x), x, w)
    safetensors.numpy.save_file({"w": w.astype(np.float32)}, "w.safetensors")
    expected = f"w has type F32, but the graph expects {SHORT[dtype].upper()}"
    with pytest.raises(tailfuse.Error, match=expected):
        load(STORED, dtype, 0)


def test_a_saved_graph_of_all_types_notices_renamed_weights():
    """It knows its own offsets only if it orders the types as the library does."""
    graph, weights = _core.Graph(), {}
    for i, dtype in enumerate([bool, np.uint8, *NARROW, np.int32, np.float32, np.int64]):
        weights[f"w{i}"] = array = np.arange(8).astype(dtype)
        graph.output(graph.param(f"w{i}", [8], array.dtype.name))
    _stored.save(Network(graph, weights), Path("net.tfg"))
    assert all(map(same_bits, tailfuse.load("net.tfg")(), weights.values()))
    file = Path("net.safetensors")
    file.write_bytes(file.read_bytes().replace(b'"w3"', b'"v3"'))
    with pytest.raises(tailfuse.Error, match="has no tensor named w3"):
        tailfuse.load("net.tfg")


def test_run_reads_and_writes_files(dtype, capsys):
    x, w = operands(dtype)
    load(NET, dtype)
    safetensors.numpy.save_file({"w": w}, "w.safetensors")
    for given in (x, x.astype(">f8")):  # The second run replaces the first one's file.
        np.save("x.npy", given)
        assert main(["run", "net.tfg", "x.npy", "w.safetensors", "-o", "z.safetensors"]) == 0
        check(safetensors.numpy.load_file("z.safetensors")["z"], x, w)
        assert f"z: {SHORT[dtype]}[5, 24]" in capsys.readouterr().out
    status = main(["run", "net.tfg", "x.npy", "w.safetensors", "-o", "z.npy"])
    if dtype == FLOAT16:
        check(np.load("z.npy"), x, w)
    else:
        assert (status, Path("z.npy").exists()) == (1, False)
        assert "output z is bfloat16, which needs a .safetensors" in capsys.readouterr().err
    np.save("x.npy", np.full((5, 40), np.finfo(np.float32).max))
    assert main(["run", "net.tfg", "x.npy", "w.safetensors"]) == 1
    assert f"x.npy: holds numbers too large for {dtype}" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["explain", "profile"])
def test_commands_that_draw_their_inputs(dtype, command, capsys):
    load(NET, dtype)
    assert main([command, "net.tfg"]) == 0
    assert "linear" in capsys.readouterr().out


def test_ml_dtypes_is_imported_only_for_bfloat16(python):
    safetensors.numpy.save_file({"x": np.ones(2, BFLOAT16)}, "x.safetensors")
    code = """
        import sys
        from tailfuse.cli import main
        text = "x = input f16[2]\\ny = neg(x)\\nreturn y"
        print(load(text)(np.ones(2, np.float16)), "ml_dtypes" in sys.modules)
        main(["run", "net.tfg", "x.safetensors"])
    """
    assert python(code).splitlines() == ["[-1. -1.] False", "y: f16[2] =", "[-1. -1.]"]
