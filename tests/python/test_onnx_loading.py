"""What `load` takes, what it says of a program, and the memory that it needs."""

import io
import os
import pickle
import threading
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import ROOT
from onnx_helpers import assert_near, function, model_from, random

import tailfuse
from tailfuse import Port
from tailfuse.cli import main
from tailfuse.onnx import outline, reading

FLOAT = np.dtype(np.float32)
NET = "(float[n, 300] x) => (float[n, 270] y) { y = MatMul(x, w) }"
W, X = random(300, 270), random(2, 300)
DATA = model_from(NET, w=W).SerializeToString()

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_bytes(kind):
    assert_near(tailfuse.load(kind(DATA))(X), X @ W)


def test_what_bytes_cannot_be():
    onnx.save(model_from(NET, w=W), "net.onnx", save_as_external_data=True, location="w.bin")
    for given, message in [
        (Path("net.onnx").read_bytes(), "tensor w: its data is in the file 'w.bin'.*by its path"),
        (b"net.onnx", "<bytes>: damaged, cut short, or not an ONNX model"),
        (DATA[:-5000], "cut short"),
        (model_from(NET, w=W), "not as ModelProto: pass model.SerializeToString"),
        (None, "a path or as ONNX's bytes, not as NoneType"),
    ]:
        with pytest.raises(tailfuse.Error, match=message):
            tailfuse.load(given)


def test_a_pipe():
    os.mkfifo("net.onnx")
    threading.Thread(target=Path("net.onnx").write_bytes, args=[DATA], daemon=True).start()
    assert_near(tailfuse.load("net.onnx")(X), X @ W)


def test_the_weights_are_private():
    Path("net.onnx").write_bytes(DATA)
    programs = tailfuse.load("net.onnx"), tailfuse.load(data := bytearray(DATA))
    data[:] = bytes(len(data))
    with open("net.onnx", "r+b") as file:
        file.write(data)
    for program in programs:
        assert_near(program(X), X @ W)


def constant(name, tensor):
    return onnx.helper.make_node("Constant", [], [name], value=tensor)


def test_large_tensors_are_read_wherever_they_lie():
    text = """(float[2000] x, bool on) => (float[2000] y) {
        widened = Cast<to = 1>(half)
        brain = Cast<to = 1>(short)
        called = local.f(x)
        chosen = If(on) <
            then_branch = a () => (float[2000] p) { p = Add(x, inner) },
            else_branch = b () => (float[2000] q) { q = Neg(x) }>
        y = Sum(raw, listed, widened, brain, called, chosen, held)
    }""" + function("f (a) => (b) { b = Mul(a, own) }")
    v, make = np.arange(2000, dtype=np.float32) % 128, onnx.numpy_helper.from_array
    model = model_from(
        text.replace("2000", "9000"), raw=(v := np.resize(v, 9000)), half=v.astype("f2")
    )
    model.graph.initializer.append(onnx.helper.make_tensor("listed", 1, [9000], v))
    short = v.astype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
    model.graph.initializer.append(make(short, "short"))
    model.graph.node[3].attribute[0].g.initializer.append(make(v, "inner"))
    model.graph.node.insert(0, constant("held", make(v)))
    model.functions[0].node.insert(0, constant("own", make(v)))
    data, x = model.SerializeToString(), random(9000)
    assert len(outline.read(io.BytesIO(data), len(data))) < 2000
    assert_near(tailfuse.load(data)(x, True), 6 * v + x * v + x)


def test_a_damaged_outline_gives_a_result_or_an_error():
    start, refused = DATA.index(W.tobytes()), 0
    places = [*range(start), *range(start + W.nbytes, len(DATA))]
    for at in places:
        for byte in (DATA[at] ^ 1, 0xFF):
            try:
                tailfuse.load(DATA[:at] + bytes([byte]) + DATA[at + 1 :])(X)
            except tailfuse.Error:
                refused += 1
    assert len(places) < refused < 2 * len(places)


@pytest.mark.parametrize("shape", [(300, 270), (1, 70000), (513, 256), (3, 4)])
def test_weights_are_laid_out_for_the_engine(shape):
    text = "(float[?, ?] x) => (y, z) { y = MatMul(x, w)\n t = Transpose(v)\n z = Add(x, t) }"
    w = random(*shape)
    constants = reading.read_bytes(model_from(text, w=w, v=w).SerializeToString()).body.constants
    assert sorted(constants) == ["t", "w"]
    assert constants["w"].flags.f_contiguous
    assert constants["t"].flags.c_contiguous
    np.testing.assert_array_equal(constants["w"], w)
    np.testing.assert_array_equal(constants["t"], w.T)


def test_loading_holds_the_weights_once(python):
    weights = {f"w{i}": np.ones((1024, 1024), np.float32) for i in range(16)}
    layers = "\n".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(16))
    onnx.save(model_from(f"(float[n, 1024] x0) => (x16) {{ {layers} }}", **weights), "net.onnx")
    code = """
        import tailfuse.onnx.reading
        before = status("VmRSS")
        program = tailfuse.load("net.onnx")
        print((status("VmHWM") - before) / os.path.getsize("net.onnx"))
    """
    assert 0.9 < float(python(code)) < 1.4


def test_the_ports_of_a_model():
    text = """(float[n, ?, 3] x, float[3] w, int64[1] axes, float[] any)
        => (float[n, m, ?] y, float[] inferred, float[] open) {
        y = Add(x, w)
        inferred = Relu(y)
        open = ReduceSum(any, axes)
    }"""
    program = tailfuse.load(model_from(text, w=random(3)).SerializeToString())
    for each in (program, pickle.loads(pickle.dumps(program))):
        assert each.inputs == [
            Port("x", FLOAT, ("n", "x_1", 3)),
            Port("axes", np.dtype(np.int64), (1,)),
            Port("any", FLOAT, None),
        ]
        assert each.outputs == [
            Port("y", FLOAT, ("n", "m", "y_2")),
            Port("inferred", FLOAT, ("n", "inferred_1", 3)),
            Port("open", FLOAT, None),
        ]


def test_the_ports_of_a_graph():
    Path("net.tfg").write_text(
        "x = input f32[2, 3]\nw = param f32[4, 3]\ny = linear(x, w)\nreturn y"
    )
    program = tailfuse.load("net.tfg")
    assert program.inputs == [Port("x", FLOAT, (2, 3)), Port("w", FLOAT, (4, 3))]
    assert program.outputs == [Port("y", FLOAT, (2, 4))]


def test_the_ports_of_a_released_pickle():
    folder = ROOT / "tests/released/a88039a"
    old = pickle.loads((folder / "onnx_program.pickle").read_bytes())
    new = tailfuse.load(folder / "net.onnx")
    assert old.inputs == new.inputs
    assert old.outputs == [Port(port.name, FLOAT, None) for port in new.outputs]


@pytest.mark.parametrize("threads", [1, 3, np.int64(2)])
def test_threads(threads):
    program = tailfuse.load(DATA, options={"threads": threads})
    for each in (program, pickle.loads(pickle.dumps(program))):
        assert f"{threads} thread" in str(each.profile(X))
        np.testing.assert_array_equal(each(X), tailfuse.load(DATA)(X))


@pytest.mark.parametrize("threads", [0, -1, 1025, 2.0, True, "2"])
def test_a_bad_thread_count(threads):
    with pytest.raises(tailfuse.Error, match="option threads must be a whole number from 1 to"):
        tailfuse.load(DATA, options={"threads": threads})


def test_under_pytorch_the_thread_count_is_not_an_option():
    x, options = torch.ones(2), {"threads": 2}
    with pytest.raises(Exception, match=r"torch\.set_num_threads"):
        torch.compile(lambda x: x + 1, backend="tailfuse", options=options)(x)
    with pytest.raises(tailfuse.Error, match=r"torch\.set_num_threads"):
        tailfuse.explain(torch.tanh, x, options=options)


def export(model, path):
    torch.export.save(torch.export.export(model, (torch.ones(1, 2),)), path)


def save_as_script(model, path):
    """The newest PyTorch no longer writes these."""
    torch.save(model.state_dict(), path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("net/constants.pkl", pickle.dumps(()))


def save_as_of_old(model, path):
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("net.pt2", export, "an archive of torch.export.*torch.compile"),
        ("net.pt", lambda x, path: torch.save(x.state_dict(), path), "a PyTorch checkpoint"),
        ("net.onnx", lambda x, path: torch.save(x.state_dict(), path), "a PyTorch checkpoint"),
        ("net.pth", save_as_of_old, "a PyTorch checkpoint.*torch.onnx.export"),
        ("net.pt", save_as_script, "a TorchScript archive"),
    ],
)
def test_a_file_of_pytorch_is_named_as_such(name, save, message, capsys):
    save(torch.nn.Linear(2, 2), name)
    for given in (name, Path(name).read_bytes()):
        with pytest.raises(tailfuse.Error, match=f"^({name}|<bytes>): it is {message}"):
            tailfuse.load(given)
    for command, *more in (["explain"], ["run"], ["profile"], ["bench"], ["convert", "net.tfg"]):
        assert main([command, name, *more]) == 1
        assert f"{name}: it is {message.partition('.*')[0]}" in " ".join(
            capsys.readouterr().err.split()
        )
