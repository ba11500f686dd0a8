"""The built-in graphs: the reference against PyTorch, and the engine against both."""

import re

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_close, fused, sampled

import tailfuse
from tailfuse import _core
from tailfuse._options import Options
from tailfuse.bench import check, problems
from tailfuse.bench.torch_model import to_module

LOOKALIKES = sorted(map(str, (ROOT / "bench" / "lookalikes").glob("*.tfg")))


def signed_inputs(graph):
    """Signed inputs, and noise on the parameters that start as constants."""
    generator = np.random.default_rng(0)
    arrays = problems.draw_inputs(graph)
    for node, array in zip(graph.sources(), arrays, strict=True):
        if node.op == "input" or (node.distribution == "normal" and node.b == 0):
            array[...] = generator.normal(0, 2, array.shape)
    return arrays


@pytest.mark.parametrize(
    "problem",
    sampled([*problems.HEADLINE, "17", "64", "73", *LOOKALIKES], keep=problems.HEADLINE),
    ids=lambda p: p[-20:],
)
def test_at_full_width_with_signed_inputs(problem):
    graph = problems.find(problem, batch=1)
    if sum(node.flops for node in graph.nodes()) < 5e9:
        graph = graph.with_batch(2)
    arrays = signed_inputs(graph)
    exact_model, exact_inputs = to_module(graph, [array.astype(np.float64) for array in arrays])
    (expected,) = exact_model(*exact_inputs)

    positions = [check.sample_positions(graph)[0][::20]]
    reference = check.expected_values(graph, arrays, positions)
    np.testing.assert_allclose(reference, check.pick(expected, positions), rtol=1e-9, atol=1e-9)

    assert_close(torch.from_numpy(tailfuse.Program(graph, Options())(*arrays)), expected)
    model, inputs = to_module(graph, arrays)
    assert_close(fused(model)(*inputs)[0], expected)


@pytest.mark.parametrize("problem", problems.HEADLINE)
def test_headline_problem_has_no_large_intermediate(problem):
    text = tailfuse.Program(problems.find(problem), Options()).explain()
    last_stage = text.rpartition("stage ")[2]
    assert re.search("# (direct|winograd|strassen|streamed|paired)", last_stage)
    assert "stored to output 0" in last_stage
    # At most a folded bias, and in problem 100 the 64 x 128 x 27 weights with the scale in them.
    assert text.split("intermediates ")[1].startswith("0.89" if problem == "100" else "0.0")


def test_tensors_past_2_to_the_31_elements():
    if problems.available_bytes() < 12 << 30:
        pytest.skip("needs 12 GiB of free memory")
    text = b"""x = input f32[33, 1, 1024, 1024]
        w = param f32[1, 16, 2, 2]
        y = conv_transpose(x, w, stride=2)
        return y"""
    graph = _core.Graph.parse(text, "")
    x, w = problems.draw_inputs(graph)
    y = tailfuse.Program(graph, Options())(x, w)
    assert y.size > 1 << 31
    np.testing.assert_array_equal(y[-1, :, 1::2, ::2], x[-1] * w[0, :, 1, 0, None, None])

    back = _core.Graph.parse(
        f"y = input f32{list(y.shape)}\nm = max(y, axes=[1, 2, 3])\nreturn m".encode(), ""
    )
    np.testing.assert_array_equal(tailfuse.Program(back, Options())(y)[-2:], y[-2:].max((1, 2, 3)))
