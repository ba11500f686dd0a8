"""`--dtype`, and the rule to which `tailfuse bench` holds a result of 16 bits."""

import importlib
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT
from test_bench import bench, candidate, folder, here, statuses  # noqa: F401 - two are fixtures.

import tailfuse
from tailfuse import _core
from tailfuse._graphs import Network
from tailfuse._options import Options
from tailfuse.bench import cases, dense_reference, float_types, problems, references, sizing
from tailfuse.bench.answers import Errors
from tailfuse.bench.float_types import NARROW
from tailfuse.cli import main

pytestmark = pytest.mark.usefixtures("here")
each_type = pytest.mark.parametrize("dtype", NARROW)

MIXED = """tfg 4
x = input bf16[32, 16] ~ normal(0, 2)
ids = input i64[32]
w = param f32[24, 16]
rounded = cast(w, dtype=bf16)
c = linear(x, rounded)
wide = cast(c)
half = full(shape=[24], fill=0.1)
numbers = cast(ids)
moved = add(wide, half)
y = softmax(moved, axes=[1])
return y, c, numbers
"""


def ratios(result):
    return {run["contender"]: run["rms_error_ratio"] for run in result["runs"]}


@each_type
@pytest.mark.parametrize("problem", ["net.tfg", "problem.py"])
def test_each_contender_runs_in_the_type_and_is_recorded(capsys, problem, dtype):
    flags = [problem, "--batch", "64", "--record", "out.json"]
    (plain,) = bench(capsys, *flags)
    flags += ["--dtype", dtype, "--against", "eager,tailfuse-float32"]
    (result,) = bench(capsys, *flags)
    assert set(statuses(result).values()) == {"passed"}
    assert result["dtype"] == dtype
    assert result["workload_digest"] != plain["workload_digest"]
    ours, eager, wide = result["runs"]
    assert ours["remark"] is None
    assert 0.1 < ours["rms_error_ratio"] < 1.01
    assert ours["error"] == pytest.approx(ours["rms_error_ratio"] / 1.25)
    assert eager["rms_error_ratio"] == 1
    assert wide["rms_error_ratio"] < 0.01
    assert ours["speedup"] == pytest.approx(eager["mean_seconds"] / ours["mean_seconds"])
    assert wide["speedup"] == pytest.approx(wide["mean_seconds"] / ours["mean_seconds"])

    assert all(run["resumed"] for run in bench(capsys, *flags)[0]["runs"])
    assert main(["records", "verify", "out.json"]) == 0
    workload = json.loads(Path("out.json").read_text())["workloads"][-1]["spec"]
    assert workload["tensors"]["input_1"]["dtype"] == sizing.type_name(dtype)


@pytest.mark.parametrize("has_torch", [True, False])
def test_a_result_with_more_error_than_eagers_fails(capsys, monkeypatch, has_torch):
    if not has_torch:
        monkeypatch.setattr(references, "find_spec", lambda _: None)
        monkeypatch.delattr(references, "_errors_of_eager")
    lines = {"right.py": "return y", "rough.py": "return y * 1.01", "wide.py": "return y.float()"}
    against = ",".join(candidate(*each) for each in lines.items())
    (result,) = bench(capsys, "net.tfg", "--batch=64", "--dtype=bfloat16", "--against", against)
    assert list(statuses(result).values()) == [
        *("passed", "passed", "incorrect_numerical", "incorrect_dtype")
    ]
    assert "times eager's" in result["runs"][2]["failure"]


def test_the_ratio_is_the_worst_outputs_and_counts_overflows():
    def errors(*outputs):
        found = Errors()
        for i, values in enumerate(outputs):
            found.add(np.array(values), np.zeros(2), i)
        return found

    eager = errors([100, 100], [1, -1], [math.inf, 1])
    assert errors([0, 0], [2, 2], [0, 0]).hold_to(eager) == 2
    assert errors([0, 0], [0, 0], [math.inf, 0.5]).hold_to(eager) == 0.5
    assert errors([0, math.nan], [0, 0], [0, 0]).hold_to(eager) == math.inf
    assert errors([0, 1e-9]).hold_to(errors([0, 0])) == math.inf


def test_a_graph_of_mixed_types_runs_as_it_is_or_in_one_type(capsys):
    Path("mixed.tfg").write_text(MIXED)
    for dtype in (None, *float_types.FLOATS):
        flags = ["--dtype", dtype] if dtype else []
        (result,) = bench(capsys, "mixed.tfg", "--against", "eager", *flags)
        assert statuses(result) == {"tailfuse": "passed", "eager": "passed"}
        assert (ratios(result)["eager"] is None) == (dtype == "float32")
        graph = problems.network("mixed.tfg", dtype=dtype).graph
        floats = {node.dtype for node in graph.nodes()} - {"int64"}
        assert floats == ({dtype} if dtype else {"float32", "bfloat16"})


def test_both_references_round_at_casts_and_the_stand_in_after_each_op():
    graph = _core.Graph.parse(MIXED.encode(), "")
    arrays = problems.draw_inputs(graph)
    products = []
    for each in (graph, float_types.rounding_each_op(graph)):
        dense = dense_reference.evaluate(each, arrays)
        for i, y in enumerate(dense):
            np.testing.assert_allclose(each.reference(arrays, i, range(y.size)), y.ravel(), 1e-12)
        products.append(torch.from_numpy(dense[1]))
    assert not torch.equal(*products)
    assert torch.equal(products[0].bfloat16().double(), products[1])


@each_type
def test_every_type_draws_the_same_values_and_rounds_them(dtype):
    plain, narrow = (sizing.describe_graph("net.tfg", 5000, dtype=x) for x in (None, dtype))
    opened = [cases.open_case(x, "cpu") for x in (plain, narrow)]
    opened.append(cases.open_case(narrow, "cpu", widened=True))
    for case in opened:
        case.draw(7)
    for exact, rounded, widened in zip(*(case.arrays for case in opened), strict=True):
        assert (rounded.dtype.name, widened.dtype.name) == (dtype, "float32")
        assert np.array_equal(exact.astype(rounded.dtype), rounded)
        assert np.array_equal(rounded.astype(np.float32), widened)


def test_stored_weights_are_converted():
    text = (
        'weights "w.bin"\nx = input f32[2, 3]\nw = param f32[4, 3] @ 4\ny = linear(x, w)\nreturn y'
    )
    weights = np.random.default_rng(0).random((4, 3), np.float32)
    network = Network(_core.Graph.parse(text.encode(), ""), {"w": weights})
    program = tailfuse.Program(float_types.retyped(network, "float16"), Options())
    assert np.array_equal(program(np.eye(2, 3, dtype=np.float16)), weights.T[:2].astype(np.float16))


def test_explain_and_profile_take_the_type(capsys):
    assert main(["explain", "82", "--dtype", "bfloat16"]) == 0
    assert "input bf16[128, 8, 256, 256]" in capsys.readouterr().out
    assert main(["explain", "problem.py", "--batch", "4", "--dtype", "float16"]) == 0
    assert "inputs: fp16[4, 16]" in capsys.readouterr().out
    assert main(["profile", "net.tfg", "--dtype", "bfloat16"]) == 0
    assert "linear" in capsys.readouterr().out


def test_the_page_has_both_speed_ups_and_leaves_out_a_problem_without_peers(monkeypatch):
    def result(name, over_peers, over_float32):
        timed = {"failure": None, "mean_seconds": 0.002}
        peer = timed if over_peers else {"failure": "no such op", "status": "runtime_error"}
        runs = [
            {"contender": "tailfuse", "speedup": over_peers, "rms_error_ratio": 0.5, **timed},
            *({"contender": each, **peer} for each in ("eager", "inductor")),
            {"contender": "tailfuse-float32", "speedup": over_float32, **timed},
        ]
        return {"problem": name, "batch": 2, "dtype": "bfloat16", "runs": runs}

    monkeypatch.syspath_prepend(ROOT / "bench")
    page = importlib.import_module("types_page").page(
        {
            "machine": {"processor": "any", "kernels": "avx2", "threads": 2},
            "versions": {"torch": "2"},
            "problems": [result("1", 8, 0.5), result("3", None, 1), result("9", 2, 2)],
        }
    )
    assert "| the faster peer | all | 2 | **4.00x** | 2.00x | none |" in page
    assert "| float32 | all | 3 | **1.00x** | 0.50x | 1 |" in page
    assert "| float32 | linear layers | 1 | **2.00x** |" in page
    assert "| 2.0 | runtime_error | runtime_error | 2.0 | - | 1.00x | 0.50 |" in page
