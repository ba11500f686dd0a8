"""Files that released versions wrote still open, and give what they gave then."""

import pickle

import numpy as np
import pytest
from helpers import ROOT

import tailfuse
from tailfuse.cli import main

FOLDER = ROOT / "tests/released/a88039a"


def assert_gives_the_stored_result(program):
    got, expected = program(np.load(FOLDER / "x.npy")), np.load(FOLDER / "y.npy")
    assert (got.shape, got.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["net.tfg", "net.onnx"])
def test_a_model_loads(name):
    assert_gives_the_stored_result(tailfuse.load(FOLDER / name))


@pytest.mark.parametrize("name", ["graph_program.pickle", "onnx_program.pickle"])
def test_a_pickled_program_loads(name):
    assert_gives_the_stored_result(pickle.loads((FOLDER / name).read_bytes()))


@pytest.mark.parametrize(
    "name", ["net.tfg", "net.onnx", "graph_program.pickle", "onnx_program.pickle"]
)
def test_a_model_in_16_bits_loads(name):
    path = FOLDER.with_name("d21aa4c") / name
    program = tailfuse.load(path) if path.stem == "net" else pickle.loads(path.read_bytes())
    got = program(np.load(path.with_name("x.npy")))
    assert got.dtype.name == "bfloat16"
    np.testing.assert_array_equal(got.astype(np.float64), np.load(path.with_name("y.npy")))


def test_a_record_verifies(capsys):
    assert main(["records", "verify", str(FOLDER / "record.json")]) == 0
    assert "record.json: ok, 2 runs" in capsys.readouterr().out
