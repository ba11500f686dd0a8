"""`run`, `explain`, `bench` and `convert` on ONNX models, and graphs with stored weights."""

import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from onnx_helpers import assert_near, random, save

import tailfuse
from tailfuse.bench import cases, sizing
from tailfuse.cli import main

NET = """(float[batch, rows, 40] x) => (float[batch, rows, 30] scores) {
    p = MatMul(x, w)
    s = Add(p, b)
    scores = Relu(s)
}"""
X, W, B = random(2, 3, 40), random(40, 30), random(30)
EXPECTED = np.maximum(X.astype(np.float64) @ W + B, 0)
CONVERT = ["convert", "net.onnx", "my net.tfg", "--batch", "2", "--dim", "rows=3"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("net.onnx", NET, w=W, b=B)
    save("shaped.onnx", "(float[] x, int64[2] shape) => (float[] y) { y = Reshape(x, shape) }")
    np.save("x.npy", np.asfortranarray(X).astype(">f8"))


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_run():
    assert main(["run", "net.onnx", "x.npy", "-o", "y.safetensors"]) == 0
    assert_near(safetensors.numpy.load_file("y.safetensors")["scores"], EXPECTED)
    np.save("shape.npy", np.array([-1, 8], ">i4"))
    assert main(["run", "shaped.onnx", "shape=shape.npy", "x.npy", "-o", "y.npy"]) == 0
    assert_near(np.load("y.npy"), X.reshape(-1, 8))


def test_explain(capsys):
    assert main(["explain", "net.onnx", "--dim", "rows=7"]) == 0
    shown = capsys.readouterr().out
    for fact in ("x = input f32[1, 7, 40]", "scores = relu(", "stage 1"):
        assert fact in shown


def test_convert_writes_a_graph_that_needs_no_model():
    assert main(CONVERT) == 0
    os.remove("net.onnx")
    stored = safetensors.numpy.load_file("my net.safetensors")
    assert sorted(stored) == ["b", "w"]
    np.testing.assert_array_equal(stored["w"], W.T)
    assert Path("my net.safetensors").stat().st_mode == Path("my net.tfg").stat().st_mode
    assert main(["run", "my net.tfg", "x=x.npy", "-o", "y.safetensors"]) == 0
    assert_near(safetensors.numpy.load_file("y.safetensors")["scores"], EXPECTED)
    program = tailfuse.load("my net.tfg")
    os.remove("my net.safetensors")
    assert_near(program(X), EXPECTED)
    assert_near(pickle.loads(pickle.dumps(program))(x=X), EXPECTED)


def test_stored_and_passed_params_mix():
    Path("w.bin").write_bytes(b"head" + W.T.tobytes())
    lines = "x = input f32[2, 3, 40]", "w = param f32[30, 40] @ 4", "v = param f32[30, 40]"
    body = "p = linear(x, w)", "q = linear(x, v)", "y = sub(p, q)", "return y"
    Path("mixed.tfg").write_text("\n".join(['weights "w.bin"', *lines, *body]))
    program, v = tailfuse.load("mixed.tfg"), np.zeros((30, 40), np.float32)
    assert_near(program(X, v), X @ W)
    v[...] = W.T
    assert_near(program(X, v), 0 * X @ W)


@pytest.mark.parametrize("name", ["net.onnx", "my net.tfg"])
def test_bench_uses_the_real_weights(name, capsys):
    assert main(CONVERT) == 0
    dims = {"rows": 3} if name.endswith("onnx") else {}
    case = cases.open_case(sizing.describe_graph(name, 4, dims), "cpu")
    assert [x.shape for x in case.passed()] == [(4, 3, 40)]
    np.testing.assert_array_equal(case.network().weights["w"], W.T)
    capsys.readouterr()
    # ONNX Runtime reads the file itself, so it passes only if the reference had the same weights.
    more = ["--dim", "rows=3", "--against", "onnxruntime"] if dims else []
    assert main(["bench", name, "--batch", "4", "--trials", "2", "--json", *more]) == 0
    (problem,) = json.loads(capsys.readouterr().out)["problems"]
    assert problem["batch"] == 4
    assert [run["status"] for run in problem["runs"]] == ["passed"] * (2 if dims else 1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("explain net.onnx", "net.onnx: its symbolic dimensions need sizes: add --dim rows=N"),
        ("bench net.onnx --dim row=3", "no symbolic dimension is named row; it has batch, rows"),
        ("explain 82 --dim rows=3", "no symbolic dimension is named rows; it has none"),
        ("explain shaped.onnx", "only a call can give the rank of input x"),
        ("run net.onnx w.npy", "has shape [40, 30] but the graph expects [batch, rows, 40]"),
        ("run shaped.onnx x.npy real.npy", "input shape has dtype float64 but must be int64"),
        ("convert none.onnx net.tfg", "none.onnx: No such file or directory"),
        ("convert net.tfg net.onnx", "a model's name must end in .onnx"),
        ("convert net.onnx net.safetensors", "a graph's name must end in .tfg"),
        ("convert net.onnx none/net.tfg", "none/net.tfg: cannot be written"),
        ("run lost.tfg", "lost.tfg: its weights file lost.bin is missing"),
        ("run short.tfg", "short.bin: is too short: it has 8 bytes, but w of shape [1000000000"),
    ],
)
def test_error_names_the_cause(command, message, capsys):
    np.save("w.npy", W)
    np.save("real.npy", [-1.0, 8.0])
    Path("short.bin").write_bytes(bytes(8))
    for name in ("lost", "short"):
        text = f'weights "{name}.bin"\nw = param f32[1000000000000] @ 0\ny = sum(w)\nreturn y'
        Path(f"{name}.tfg").write_text(text)
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        CONVERT,
        *(["run", "net.onnx", "x.npy", "-o", f"y.{kind}"] for kind in ("npy", "safetensors")),
    ],
)
def test_a_full_disk_leaves_the_old_files(command, capsys):
    assert main(command) == 0
    save("net.onnx", NET, w=-W, b=B)
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        status = main(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, contents()) == (1, before)
    assert "cannot be written" in capsys.readouterr().err


def test_convert_never_pairs_a_graph_with_other_weights(monkeypatch):
    """The folder is looked at wherever a killed process could have left it."""
    assert main(CONVERT) == 0
    pairs = []

    def look():
        pairs.append((contents().get("my net.tfg"), contents()["my net.safetensors"]))

    def replace(*paths, real=os.replace):
        look()
        real(*paths)
        look()

    look()
    save("net.onnx", NET, w=-W, b=B[:1])
    monkeypatch.setattr(os, "replace", replace)
    assert main(CONVERT) == 0
    assert len({graph for graph, _ in pairs if graph}) == 2
    assert {pair for pair in pairs if pair[0]} == {pairs[0], pairs[-1]}


def test_ctrl_c_ends_a_run_inside_the_engine():
    axes = (
        "a = input f32[20000, 1, 1]\nb = permute(a, axes=[1, 0, 2])\nc = permute(a, axes=[1, 2, 0])"
    )
    Path("long.tfg").write_text(
        f"{axes}\nd = add(a, b)\ne = add(d, c)\nf = tanh(e)\ng = max(f)\nreturn g"
    )
    np.save("a.npy", random(20000, 1, 1))
    code = """if True:
        import signal, sys, tailfuse.cli
        signal.signal(signal.SIGINT, signal.default_int_handler)
        real = tailfuse.Program.__call__
        tailfuse.Program.__call__ = lambda *given: print(flush=True) or real(*given)
        sys.exit(tailfuse.cli.main(["run", "long.tfg", "a.npy", "-o", "y.npy"]))"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert process.wait(10) == -signal.SIGINT
        finally:
            process.kill()
    assert not Path("y.npy").exists()
