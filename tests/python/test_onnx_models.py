"""Loading and calling ONNX models: shapes, weights, files and refusals."""

import contextlib
import os
import pickle
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT
from onnx_helpers import assert_near, model_from, random, save

import tailfuse
from gpu_tools import emulation
from tailfuse import _core
from tailfuse._cuda import CudaArray
from tailfuse.onnx.ops import FOLDS, RULES

NET = """(float[batch, 3, height, width] x) => (float[batch, 5] y) {
    c = Conv<pads=[1, 1, 1, 1]>(x, w)
    n = BatchNormalization<epsilon=0.0>(c, s, s, s, s)
    r = Relu(n)
    p = GlobalAveragePool(r)
    first = Shape<end=1>(p)
    shape = Concat<axis=0>(first, rest)
    f = Reshape(p, shape)
    y = MatMul(f, m)
}"""
WEIGHTS = {"w": random(8, 3, 3, 3), "s": 1 + random(8) ** 2, "m": random(8, 5), "rest": [-1]}
X = random(2, 3, 6, 7)


def expected(x):
    w, s, m = (torch.tensor(WEIGHTS[name]).double() for name in "wsm")
    c, s = F.conv2d(torch.tensor(x).double(), w, padding=1), s[:, None, None]
    return (((c - s) * s.sqrt() + s).relu().mean((2, 3)) @ m).numpy()


@pytest.fixture(autouse=True)
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("net.onnx", NET, **WEIGHTS)


def test_symbolic_dimensions_and_every_way_to_call():
    program = tailfuse.load("net.onnx")
    for x in (X, random(1, 3, 9, 4), np.asfortranarray(X)):
        assert_near(program(x), expected(x))
    assert_near(program(x=torch.tensor(X, requires_grad=True)), expected(X))
    out = np.empty((2, 5), np.float32)
    assert program(X, out=out) is out
    assert_near(out, expected(X))
    assert "[2, 5]" in program.explain()


def test_one_translation_serves_every_batch(onnx_translations):
    program = tailfuse.load("net.onnx")
    for batch in (*range(1, 80), 1):
        x = random(batch, 3, 4, 4)
        assert_near(program(x), expected(x))
    assert len(onnx_translations) == 1


def test_packed_weights_are_shared_between_shapes():
    body = "c = Conv(x, w) y = BatchNormalization(c, s, s, s, s)"
    w, s = random(512, 1024, 1), 1 + random(512) ** 2
    program = tailfuse.load(
        save("wide.onnx", f"(float[n, 1024, 4] x) => (float[] y) {{ {body} }}", w=w, s=s)
    )
    held = [_core.memory_use().in_use]
    for batch in range(1, 50):
        program(np.zeros((batch, 1024, 4), np.float32))
        held.append(_core.memory_use().in_use)
    one = held[1] - held[0]
    assert one >= w.nbytes
    assert held[8] - held[0] <= 2 * one
    assert max(held) - held[0] <= 4 * one


def test_on_a_gpu_the_weights_follow_the_inputs(monkeypatch):
    monkeypatch.setenv("TAILFUSE_CACHE_DIR", os.path.abspath("kernels"))
    with emulation.gpu():
        program = tailfuse.load("net.onnx")
        for x in (X, X[:1], X):
            assert_near(program(CudaArray.from_numpy(x)).numpy(), expected(x))
        assert_near(program(X), expected(X))
        del program


def test_on_a_gpu_tokens_are_data(monkeypatch):
    monkeypatch.setenv("TAILFUSE_CACHE_DIR", os.path.abspath("kernels"))
    text = """(int64[length] ids) => (float[length, 5] y) {
        rows = Gather(m, ids)
        y = Erf(rows)
    }"""
    path, ids = save("tokens.onnx", text, m=WEIGHTS["m"]), np.array([7, 0, -2])
    with emulation.gpu():
        program = tailfuse.load(path)
        assert_near(program(CudaArray.from_numpy(ids)).numpy(), program(ids))
        with pytest.raises(tailfuse.Error, match=r"Gather.*index 8 is out of range"):
            program(CudaArray.from_numpy(ids + 1))
        del program


def test_threads_with_different_shapes():
    program = tailfuse.load("net.onnx")
    inputs = [random(1 + i % 11, 3, 4, 5, seed=i) for i in range(60)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(program, inputs), strict=True):
            assert_near(y, expected(x))


def test_initialisers_listed_as_inputs_are_not_passed():
    text = NET.replace("(float[batch", "(float[8, 3, 3, 3] w, int64[1] rest, float[batch", 1)
    assert_near(tailfuse.load(save("listed.onnx", text, **WEIGHTS))(X), expected(X))


def test_weights_given_as_inputs_may_change_in_place():
    text = NET.replace("] x)", "] x, float[8, 3, 3, 3] w, float[8] s)", 1)
    program = tailfuse.load(save("open.onnx", text, m=WEIGHTS["m"], rest=[-1]))
    w, s = random(8, 3, 3, 3, seed=1), np.ones(8, np.float32)
    program(X, w, s)
    w[...], s[...] = WEIGHTS["w"], WEIGHTS["s"]
    assert_near(program(X, w, s=s), expected(X))


def test_settings_are_part_of_the_plan():
    text = "(int64[n] shape, float[] x) => (float[] y) { y = Reshape(x, shape) }"
    program = tailfuse.load(save("shaped.onnx", text))
    for shape in ([6, -1], np.int32([-1, 6]), torch.tensor([7, 6, 6])):
        assert_near(program(shape, X), X.reshape(tuple(shape)))
    with pytest.raises(tailfuse.Error, match="input shape has dtype float64 but must be int64"):
        program([6.0, -1.0], X)
    narrow = tailfuse.load(save("narrow.onnx", text.replace("int64", "int32")))
    with pytest.raises(tailfuse.Error, match="holds 4294967295, which does not fit int32"):
        narrow([(1 << 32) - 1], X)
    with pytest.raises(tailfuse.Error, match="may hold 64 values, not 65"):
        program([1] * 65, X)
    with pytest.raises(tailfuse.Error, match=r"node y \(Reshape\): .* does not fit \[5, -1\]"):
        program([5, -1], X)


def test_a_branch_on_a_shape():
    text = """(float[n, m] x) => (float[] y) {
        rows = Shape<end=1>(x)
        single = Equal(rows, one)
        y = If<then_branch = a () => (float[] s) { s = Squeeze(x) },
               else_branch = b () => (float[] r) { r = Relu(x) }>(single)
    }"""
    program = tailfuse.load(save("if.onnx", text, one=[1]))
    assert_near(program(random(1, 4)), random(1, 4)[0])
    assert_near(program(random(3, 4)), np.maximum(random(3, 4), 0))


def test_any_names_and_outputs_that_are_sources_or_repeat():
    model = model_from("(float[3] x) => (float[] y, float[] x, float[] y, float[] k) {y = Neg(x)}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(random(2), "k"))
    name = "0/größe::return"
    model.graph.input[0].name = model.graph.output[1].name = model.graph.node[0].input[0] = name
    onnx.save(model, "names.onnx")
    results = tailfuse.load("names.onnx")(**{name: random(3)})
    for got, wanted in zip(results, [-random(3), random(3), -random(3), random(2)], strict=True):
        assert_near(got, wanted)


def test_opset_6_broadcasts_by_axis():
    body = "a = Add<broadcast=1, axis=1>(x, c) d = Dropout<is_test=1>(a) y = PRelu(d, c)"
    text = f"(float[n, 3, 3] x, float[3] c) => (float[] y) {{ {body} }}"
    x, c = random(2, 3, 3), random(3)
    a = x + c[:, None]
    assert_near(tailfuse.load(save("old.onnx", text, 6))(x, c), np.where(a > 0, a, a * c[:, None]))


@pytest.mark.parametrize("opset", [1, 3])
def test_older_opsets_go_through_the_converter(opset):
    text = (
        "(float[2, 3] x) => (float[2, 6] y) { r = Relu<consumed_inputs=[0]>(x) y = Concat(r, x) }"
    )
    x = random(2, 3)
    assert_near(tailfuse.load(save("old.onnx", text, opset))(x), np.hstack([np.maximum(x, 0), x]))


def test_refusal_lists_everything_that_is_unsupported():
    text = """(float[n, 1, 4] x, int16[4] h, int64[n, m] ids)
        => (float[] y, int64[] i, double[] wide, int64[] k) {
        a = Det(x)
        b = Det(a)
        c = Floor(b)
        wide = Cast<to=11>(x)
        k = MatMul(ids, ids)
        d, i = MaxPool<kernel_shape=[1]>(c)
        e = com.microsoft.FastGelu(d)
        f = Cast<to=7>(e)
        g = Reshape(x, f)
        j = Relu<novel=1>(g)
        unused = NonZero(x)
        y = If<then_branch = p () => (float[] s) { s = Bernoulli(j) },
               else_branch = q () => (float[] r) { r = Relu(j) }>(yes)
    }"""
    with pytest.raises(tailfuse.Error) as raised:
        tailfuse.load(save("odd.onnx", text, yes=True))
    assert str(raised.value) == (
        "odd.onnx: unsupported ops: Bernoulli, Cast to float64, Det (2 nodes), MatMul on int64, "
        "MaxPool with more than 1 output, Relu with attribute novel, "
        "Reshape with its shape computed from a tensor, com.microsoft.FastGelu; "
        "input h is int16, which the engine lacks; "
        "output wide is float64, which the engine lacks; "
        'ONNX Runtime can run what the engine lacks, with the option fallback="onnxruntime", '
        "or with --fallback onnxruntime for run, explain and profile"
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Conv(x, w)", r"node y \(Conv\): conv: .* has 4 channels but .* expects 3"),
        ("y = Conv<strides=[0, 1]>(x, w)", "strides and dilations must be positive"),
        ('y = Conv<auto_pad="SAME">(x, w)', "auto_pad is 'SAME', which is none of"),
        ("y = Conv(x)", r"Conv with 1 inputs \(missing a required argument: 'w'\)"),
        ("y = Relu(nothing)", "node y reads nothing, which nothing before it defines"),
        ("z = Relu(x)", "nothing defines output y"),
        ("y = Softmax<axis=4>(x)", "axis 4 is out of range"),
        ("y = Add(x, huge)", r"node y \(Add\): .*int64.*float32"),
        ("c = ConstantOfShape(huge) y = Add(x, c)", r"would pass the limit of 2\^29 elements"),
        ("y = DepthToSpace<blocksize=0>(x)", r"node y \(DepthToSpace\) is malformed"),
    ],
)
def test_bad_model_is_refused_at_load(body, message):
    text = f"(float[1, 4, 5, 5] x) => (float[] y) {{ {body} }}"
    with pytest.raises(tailfuse.Error, match=f"^bad.onnx: .*{message}"):
        tailfuse.load(save("bad.onnx", text, w=WEIGHTS["w"], huge=[1 << 20, 1 << 20]))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X[0], r"has shape \[3, 6, 7\] but the model expects \[batch, 3, height, width\]"),
        (X[:, :2], r"has shape \[2, 2, 6, 7\] but the model expects"),
        (X.astype(np.float64), "has dtype float64"),
        (X.tolist(), "must be a NumPy array or a DLPack tensor"),
    ],
)
def test_bad_call(x, message):
    with pytest.raises(tailfuse.Error, match=f"input x {message}"):
        tailfuse.load("net.onnx")(x)


def with_external_weights(**entries):
    """In `my models/`, with a copy of the data outside that folder."""
    Path("my models/data").mkdir(parents=True)
    for path in ("my models/data/w.bin", "outside.bin"):
        Path(path).write_bytes(b"\0" * 6 + WEIGHTS["w"].tobytes())
    model = model_from(NET, **WEIGHTS)
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in ({"location": "data/w.bin", "offset": "6"} | entries).items():
        tensor.external_data.add(key=key, value=value)
    Path("my models/net.onnx").write_bytes(model.SerializeToString())
    return "my models/net.onnx"


def test_external_data():
    program = tailfuse.load(with_external_weights())
    os.remove("my models/data/w.bin")
    assert_near(program(X), expected(X))
    options = {"save_as_external_data": True, "size_threshold": 0, "location": "all.data"}
    onnx.save(model_from(NET, **WEIGHTS), "my models/all.onnx", **options)
    os.symlink("my models", "linked")
    assert_near(tailfuse.load("linked/all.onnx")(X), expected(X))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../outside.bin"}, "within the model's folder"),
        ({"location": "data/../../outside.bin"}, "within the model's folder"),
        ({"location": "{here}/outside.bin"}, "within the model's folder"),
        ({"location": "link.bin"}, "within the model's folder"),
        ({"location": "up/outside.bin"}, "within the model's folder"),
        ({"location": "none.bin"}, "cannot be read: No such file"),
        ({"location": "pipe"}, "is not a regular file"),
        ({"offset": "7"}, "bytes 7 to 871 of 'data/w.bin', which has 870"),
        ({"offset": "-1"}, "bytes -1 to"),
        ({"offset": "six"}, "is damaged"),
        ({"length": str(1 << 60)}, "but its shape takes 864"),
    ],
)
def test_bad_external_data(entries, message, tmp_path):
    path = with_external_weights(**{k: v.format(here=tmp_path) for k, v in entries.items()})
    os.symlink("../outside.bin", "my models/link.bin")
    os.symlink("..", "my models/up")
    os.mkfifo("my models/pipe")
    with pytest.raises(tailfuse.Error, match=f"tensor w.*{message}"):
        tailfuse.load(path)


def test_files_that_are_no_model():
    huge = model_from(NET, **WEIGHTS)
    huge.graph.initializer[0].dims[0] = 1 << 40
    for data, message in [
        (b"", "not an ONNX model"),
        (b"<!DOCTYPE html>", "not an ONNX model"),
        (Path("net.onnx").read_bytes()[:500], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (huge.SerializeToString(), "tensor w is damaged"),
        (model_from(NET, 999, **WEIGHTS).SerializeToString(), "it has opset 999"),
    ]:
        Path("bad.onnx").write_bytes(data)
        with pytest.raises(tailfuse.Error, match=f"^bad.onnx: .*{message}"):
            tailfuse.load("bad.onnx")
    os.truncate("bad.onnx", 1 << 33)
    with pytest.raises(tailfuse.Error, match="less than 2 GiB"):
        tailfuse.load("bad.onnx")


@pytest.mark.long
def test_any_damaged_byte_gives_a_result_or_an_error():
    small = WEIGHTS | {"w": random(2, 3, 1, 1), "s": np.ones(2, np.float32), "m": random(2, 1)}
    good, refused = model_from(NET, **small).SerializeToString(), 0
    for at in range(len(good)):
        for byte in (good[at] ^ 1, good[at] ^ 8, 0xFF):
            Path("bad.onnx").write_bytes(good[:at] + bytes([byte]) + good[at + 1 :])
            try:
                tailfuse.load("bad.onnx")(X)
            except tailfuse.Error:
                refused += 1
    assert len(good) < refused < 3 * len(good)


def test_pickle_holds_the_weights_and_the_options():
    program = tailfuse.load("net.onnx", options={"rewrites": {"winograd": True}})
    plain = tailfuse.load("net.onnx")
    os.remove("net.onnx")
    copy = pickle.loads(pickle.dumps(program))
    for each in (program, copy, plain):
        assert_near(each(X), expected(X))
    assert copy.explain() == program.explain() != plain.explain()


def test_neither_pytorch_nor_for_a_pickle_onnx_is_needed():
    Path("net.pickle").write_bytes(pickle.dumps(tailfuse.load("net.onnx")))
    code = """if True:
        import pickle, sys, numpy, tailfuse
        x = numpy.ones((4, 3, 2, 2), "f")
        sys.modules["onnx"] = sys.modules["torch"] = None
        print(pickle.load(open("net.pickle", "rb"))(x).shape)
        try:
            tailfuse.load("net.onnx")
        except tailfuse.Error as error:
            print(error)
        del sys.modules["onnx"]
        print(tailfuse.load("net.onnx")(x).shape)"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    advice = "an ONNX model needs onnx: pip install 'tailfuse[onnx]'"
    assert result.stdout == f"(4, 5)\n{advice}\n(4, 5)\n", result.stderr


def test_two_processes_match_one():
    x = random(5, 3, 6, 7)
    np.save("x.npy", x)
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as free:
        port = free.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    files = [ROOT / "examples/sharded.py", "net.onnx", "x.npy", "y.npy"]
    subprocess.run([sys.executable, *launch.split(), *files], check=True, timeout=300)
    assert_near(np.load("y.npy"), tailfuse.load("net.onnx")(x))


def test_docs_list_exactly_the_supported_ops():
    section = (ROOT / "docs/onnx.md").read_text().split("\n## Ops\n")[1].split("\n## ")[0]
    cells = [line.split("|")[2] for line in section.splitlines() if line.startswith("| ")]
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == {*RULES, *FOLDS, "If"}
