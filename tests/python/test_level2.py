"""All 100 problems at reduced sizes: the built-in graphs, and the PyTorch backend."""

import copy
import json
import math
import re

import level2
import numpy as np
import pytest
import torch
from helpers import assert_close, fused, sampled

import tailfuse
from gpu_tools import emulation
from tailfuse import _core, _graphs
from tailfuse._options import Options
from tailfuse.bench import dense_reference, problems

# The headline five, one with dropout, and every fourth.
SAMPLE = {3, 5, 82, 94, 100, 83, *range(1, 101, 4)}


def resized(graph, shapes):
    """The graph with other shapes for its sources. A mask follows the batch and the result."""
    lines = graph.text().splitlines()
    for node, shape in zip(graph.sources(), shapes, strict=True):
        start = f"{node.name} = "
        lines = [
            line.replace(str(node.shape), str(list(shape)), 1) if line.startswith(start) else line
            for line in lines
        ]
    return _core.Graph.parse("\n".join(lines).encode(), "")


def narrowed(record):
    """With at most 1024 features in a linear layer, which the emulator can afford.

    Norms keep enough values in a batch or a group that no variance is near 0 by chance.
    """
    text = re.sub(r"(?<![.\d])(2048|4096|8192|16384|32768)(?![.\d])", "1024", json.dumps(record))
    record = json.loads(text)
    for op in record["ops"]:
        if op["op"].startswith("group_norm"):
            op["args"][1] = min(op["args"][1], 64)
    for shape in record["small"]["inputs"]:
        shape[0] = 32 if len(shape) == 2 else shape[0]
    return record


def run_like_float64(model, inputs, **options):
    exact = copy.deepcopy(model).double()
    torch.manual_seed(0)
    expected = exact(*(x.double() for x in inputs))
    torch.manual_seed(0)
    assert_close(fused(model, **options)(*inputs), expected)
    assert_close(list(model.buffers()), list(exact.buffers()))
    return expected


@pytest.mark.parametrize("number", range(1, 101))
def test_graph_has_the_published_shapes_and_work(number):
    record, graph = level2.problems()[number], problems.find(str(number))
    published = [x["shape"] for x in record["inputs"] + record["parameters"]]
    assert [x.shape for x in graph.sources()][: len(published)] == published
    assert _graphs.outputs(graph)[0].shape == record["output"]["shape"]
    assert sum(node.flops for node in graph.nodes()) / 1e9 == pytest.approx(
        record["gflop"], abs=0.01
    )


@pytest.mark.parametrize("number", sampled(range(1, 101), keep=SAMPLE))
@pytest.mark.usefixtures("collected")
@torch.no_grad()
def test_problem(number):
    record, graph = level2.problems()[number], problems.find(str(number))
    model, inputs = level2.load(number)
    sources = [*inputs, *(model.get_parameter(each["name"]) for each in record["parameters"])]
    expected = run_like_float64(model, inputs)

    for op in record["ops"]:
        if op["op"].startswith("dropout"):
            torch.manual_seed(0)
            sources.append(torch.dropout(torch.ones(expected.shape), *op["args"][1:]))
    small = resized(graph, [x.shape for x in sources])
    assert_close(torch.from_numpy(tailfuse.Program(small, Options())(*sources)), expected)
    if math.prod(max((node.shape for node in small.nodes()), key=math.prod)) < 1 << 22:
        (dense,) = dense_reference.evaluate(small, [x.numpy() for x in sources])
        np.testing.assert_allclose(dense, expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("number", sampled(range(1, 101), keep={6, 66}, mark=pytest.mark.long))
@pytest.mark.usefixtures("collected")
@pytest.mark.filterwarnings("error:tailfuse.*first-use check")
@torch.no_grad()
def test_problem_on_the_emulated_gpu(number, tmp_path, monkeypatch):
    monkeypatch.setenv("TAILFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(level2.problems(), number, narrowed(level2.problems()[number]))
    with emulation.gpu(), emulation.cpu_tensors_as_cuda():
        run_like_float64(*level2.load(number), precision="fp32")
    assert any(tmp_path.iterdir()), "no kernel was compiled"


@pytest.mark.parametrize("number", [13, 14, 18, 42, 44, 50, 51, 65, 98])
def test_sums_and_pools_fold_into_the_contraction(number):
    text = tailfuse.Program(problems.find(str(number)), Options()).explain()
    assert "moves into the operands" in text
