import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import tailfuse

GRAPH = "x = input f32[2, 3]\nw = param f32[4, 3]\ny = linear(x, w)\nz = relu(y)\nreturn z\n"
X = np.arange(6, dtype=np.float32).reshape(2, 3)
W = np.arange(-5, 7, dtype=np.float32).reshape(4, 3)
EXPECTED = np.maximum(X @ W.T, 0)


@pytest.fixture
def load(tmp_path):
    def load(text=GRAPH, encoding="utf-8", **options):
        (tmp_path / "net.tfg").write_bytes(text.encode(encoding))
        return tailfuse.load(tmp_path / "net.tfg", options=options)

    return load


def test_inputs_by_position_or_name(load):
    program = load()
    for result in (program(X, W), program(X, w=W), program(w=W, x=X)):
        np.testing.assert_array_equal(result, EXPECTED, strict=True)


def test_any_strides_and_dlpack_tensors(load):
    program = load()
    frozen = X.copy()
    frozen.flags.writeable = False
    for x in (
        np.asfortranarray(X),
        X[::-1].copy()[::-1],
        frozen,
        torch.tensor(X, requires_grad=True),
    ):
        np.testing.assert_array_equal(program(x, W), EXPECTED)
    np.testing.assert_array_equal(program(np.broadcast_to(X[1], (2, 3)), W), EXPECTED[[1, 1]])


@pytest.mark.parametrize("out", [np.empty((4, 2), np.float32).T, torch.empty(2, 4)])
def test_out_is_written_and_returned(load, out):
    assert load()(X, W, out=out) is out
    np.testing.assert_array_equal(out, EXPECTED)


def test_several_scalar_and_empty_outputs(load):
    program = load("x = input f32[2, 3]\ne = input f32[0]\ns = sum(x)\nt = tanh(e)\nreturn s, t")
    total, empty = program(X, np.empty(0, np.float32))
    assert (total.shape, total, empty.shape) == ((), 15, (0,))


def test_freeze_goes_by_the_identity_of_the_weights(load):
    program = load(freeze=True)
    for scale in range(1, 6):
        np.testing.assert_array_equal(program(X, W * scale), EXPECTED * scale)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_graph_as_windows_saves_it(load, encoding):
    program = load("# größe\r\n" + GRAPH.replace("\n", "\r\n"), encoding)
    np.testing.assert_array_equal(program(X, W), EXPECTED)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p(X), "missing input w: the graph takes x, w"),
        (lambda p: p(X, W, W), "3 inputs were given"),
        (lambda p: p(X, x=X), "input x is given twice"),
        (lambda p: p(X, W, b=W), "input b is unknown"),
        (lambda p: p(W, W), r"input x has shape \[4, 3\] but the graph expects \[2, 3\]"),
        (lambda p: p(X.astype(np.float64), W), "input x has dtype float64"),
        (lambda p: p(X.astype(">f4"), W), "input x has dtype >f4"),
        (lambda p: p(X.tolist(), W), "input x must be a NumPy array or a DLPack tensor, not list"),
        (lambda p: p(torch.ones(2, 3, dtype=torch.bfloat16), W), "input x has dtype bfloat16"),
        (lambda p: p(X, W, out=np.empty((2, 4))), "output z has dtype float64"),
        (lambda p: p(X, W, out=np.broadcast_to(EXPECTED, (2, 4))), "output z is read-only"),
        (lambda p: p(X, W, out=W.reshape(3, 4)[:2]), "output z overlaps input w"),
    ],
)
def test_bad_call(load, call, message):
    with pytest.raises(tailfuse.Error, match=message):
        call(load())


def test_out_of_memory_gives_the_bytes(load):
    program = load("a = input f32[16777216, 1]\nb = input f32[16777216]\nc = add(a, b)\nreturn c")
    one = np.ones(1, np.float32)
    with pytest.raises(MemoryError, match=f"{4 << 48} bytes are needed"):
        program(np.broadcast_to(one, (1 << 24, 1)), np.broadcast_to(one, (1 << 24,)))


def test_forked_child_runs_and_pytorch_is_never_imported(tmp_path):
    (tmp_path / "net.tfg").write_text("x = input f32[512, 512]\ny = mul(x, 2)\nreturn y")
    code = """if True:
        import os, sys, numpy, tailfuse
        program, x = tailfuse.load("net.tfg"), numpy.ones((512, 512), "f")
        program(x)
        if os.fork() == 0:
            os._exit(int(program(x).mean()))
        print(os.waitstatus_to_exitcode(os.wait()[1]), "torch" in sys.modules)"""
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert result.stdout == "2 False\n", result.stderr


def test_pickle_holds_the_graph_and_the_options(load):
    program = load(rewrites={"stream_weights": False}, freeze=True)
    copy = pickle.loads(pickle.dumps(program))
    np.testing.assert_array_equal(copy(X, w=W), EXPECTED)
    assert copy.explain() == program.explain() != load(rewrites={"stream_weights": True}).explain()
