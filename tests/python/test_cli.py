import math
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tailfuse import _core
from tailfuse.bench import check
from tailfuse.cli import main

X = np.arange(-12, 12, dtype=np.float32).reshape(4, 6)
W = np.arange(12, dtype=np.float32).reshape(2, 6)
EXPECTED = np.maximum(X @ W.T, 0)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    head = "x = input f32[4, 6]\nw = param f32[2, 6]\nc = linear(x, w)\ny = relu(c)\n"
    Path("net.tfg").write_text(head + "return y\n")
    Path("two.tfg").write_text(head + "return y, c\n")
    Path("bad.tfg").write_text(head + "z = linear(y, w)\nreturn z\n")
    np.save("x.npy", X)
    np.save("w.npy", W)
    safetensors.numpy.save_file({"w": W, "step": np.array([3])}, "w.safetensors")


@pytest.mark.parametrize(
    "inputs", ["x.npy w.npy", "w=w.npy x=x.npy", "w.safetensors x.npy", "x.npy w=w.safetensors"]
)
def test_run(inputs):
    assert main(["run", "net.tfg", "-o", "y.npy", *inputs.split()]) == 0
    np.testing.assert_array_equal(np.load("y.npy"), EXPECTED, strict=True)


def test_run_writes_several_outputs_by_name():
    assert main(["run", "two.tfg", "x.npy", "w.npy", "-o", "out.safetensors"]) == 0
    saved = safetensors.numpy.load_file("out.safetensors")
    np.testing.assert_array_equal(saved["y"], EXPECTED)
    np.testing.assert_array_equal(saved["c"], X @ W.T)


@pytest.mark.parametrize(
    "x", [np.asfortranarray(X), X.astype(">f4"), X.astype("f8"), X.astype("f2")]
)
def test_run_reads_any_floating_point_array(x, capsys):
    np.save("my x.npy", x)
    assert main(["run", "net.tfg", "my x.npy", "w.npy"]) == 0
    assert capsys.readouterr().out == f"y: f32[4, 2] =\n{EXPECTED}\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("explain bad.tfg", "bad.tfg:5: linear: y has 2 features but w expects 6"),
        ("explain none.tfg", "none.tfg: No such file or directory"),
        ("explain .", ".: Is a directory"),
        ("explain x.npy", "x.npy:1: a graph must be UTF-8 text"),
        ("explain cut.tfg", "cut.tfg: byte 16: not UTF-8 or UTF-16 text, or cut short"),
        ("explain 101", "problem 101 is not built in"),
        ("bench net.tfg --against tensorrt", "unknown peer 'tensorrt'"),
        ("bench net.tfg --against openvino --device cuda", "openvino is timed on a CPU only"),
        ("bench net.tfg --against none.py", "none.py: No such file or directory"),
        ("bench net.tfg none.py", "none.py: No such file or directory"),
        ("bench net.tfg --record none/out.json", "none/out.json: cannot be written"),
        ("bench net.tfg --record out.yaml", "its name must end in .json"),
        ("bench net.tfg --report out.pdf", "a report's name must end in .html"),
        ("run net.tfg x.npy", "missing input w"),
        ("run net.tfg w.npy x.npy", "w.npy: input x has shape [2, 6] but the graph expects [4, 6]"),
        ("run net.tfg x.npy w.npy w.safetensors", "w.npy: no input is left for it"),
        ("run net.tfg q=x.npy", "input q is unknown"),
        ("run net.tfg x.npy w=w.npy w.safetensors", "input w is given twice"),
        ("run net.tfg cut.npy w.npy", "cut.npy: damaged, cut short"),
        ("run net.tfg pickled.npy w.npy", "pickled.npy: damaged, cut short, or not a .npy file"),
        ("run net.tfg whole.npy w.npy", "whole.npy: holds int64"),
        ("run net.tfg huge.npy w.npy", "huge.npy: holds numbers too large for float32"),
        ("run net.tfg x.npy cut.safetensors", "cut.safetensors: damaged, cut short"),
        ("run net.tfg x.npy w.npy -o y.txt", "y.txt: a tensor file must end in"),
        ("run net.tfg x.npy w.npy -o none/y.npy", "none/y.npy: cannot be written"),
        ("run two.tfg x.npy w.npy -o y.npy", "2 outputs, which need a .safetensors file"),
    ],
)
def test_error_names_the_place_and_the_cause(command, message, capsys):
    Path("cut.tfg").write_bytes("return x".encode("utf-16")[:-1])
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-4])
    Path("cut.safetensors").write_bytes(Path("w.safetensors").read_bytes()[:-4])
    np.save("pickled.npy", X.astype(object))
    np.save("whole.npy", X.astype(np.int64))
    np.save("huge.npy", X.astype(np.float64) * 1e300)
    assert main(command.split()) == 1
    error = capsys.readouterr().err
    assert error.startswith("tailfuse: error: ")
    assert message in error


def test_info_and_the_isa_cap(capsys, monkeypatch):
    monkeypatch.setenv("TAILFUSE_ISA", "baseline")
    assert main(["info"]) == 0
    assert "kernels    baseline" in capsys.readouterr().out
    monkeypatch.setenv("TAILFUSE_ISA", "avx3")
    assert main(["info"]) == 1
    assert "TAILFUSE_ISA is 'avx3'" in capsys.readouterr().err


def test_explain(capsys):
    assert main(["explain", "82", "--batch", "64"]) == 0
    shown = capsys.readouterr().out
    for fact in ("f32[64, 8, 256, 256]", "rewrite hoist_max_pool", "stage 1", "38.05 GFLOP"):
        assert fact in shown


def test_sample_holds_every_corner_and_inner_points():
    graph = _core.Graph.parse(b"x = input f32[9, 40, 50, 60]\nreturn x", "")
    (positions,) = check.sample_positions(graph)
    points = np.stack(np.unravel_index(positions, (9, 40, 50, 60)), 1)
    borders = ((points == 0) | (points == [8, 39, 49, 59])).sum(1)
    assert (borders == 4).sum() == 16
    assert min((borders == 0).sum(), (borders == 1).sum()) > 500


@pytest.mark.parametrize(
    ("got", "expected", "ratio"),
    [
        (1.0002, 1, 1),
        (math.nan, 1, math.inf),
        (1, math.nan, math.inf),
        (1, math.inf, math.inf),
        (math.nan, math.nan, 0),
        (math.inf, 1e300, 0),
    ],
)
def test_error_ratio(got, expected, ratio):
    assert check.error_ratio([got], [expected]) == pytest.approx(ratio)
