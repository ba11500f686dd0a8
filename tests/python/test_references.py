"""The two float64 references and PyTorch agree on seeded random graphs."""

import contextlib
import math
import os
import random

import numpy as np
import pytest

from tailfuse import _core, _graphs
from tailfuse.bench import check, dense_reference, problems
from tailfuse.bench.torch_model import to_module

GRAPHS = int(os.environ.get("TAILFUSE_GRAPHS", 400))
UNARY = "copy neg abs exp relu sigmoid tanh silu mish gelu gelu_tanh hardsigmoid hardswish"
BINARY = "add sub mul minimum maximum"
WITH_NUMBERS = {
    "div": [3],
    "leaky_relu": [0.1],
    "elu": [0.5],
    "hardshrink": [0.3],
    "threshold": [0.1, -2],
    "clamp": [-0.5, 0.25],
    "softplus": [2, 1],
}


def add_random_op(graph, x, draw):
    shape = graph.shape(x)
    rank, spatial = len(shape), draw.randint(1, 3)

    def numbers(low, high, count=None):
        return [draw.randint(low, high) for _ in range(spatial if count is None else count)]

    def param(*extents):
        return graph.param(f"p{len(graph.nodes())}", extents)

    def apply(op, *others, **named):
        attributes = _core.Attributes()
        for name, value in named.items():
            setattr(attributes, name, value)
        return graph.apply(draw.choice(op.split()), [x, *others], attributes)

    axes = sorted(draw.sample(range(rank), draw.randint(1, rank)))
    groups = draw.choice([g for g in (1, 2, 3) if shape[1 % rank] % g == 0])
    kind = draw.randrange(13)
    if kind < 2 and rank > 2:
        spatial, outs = rank - 2, draw.randint(1, 3)
        named = {
            "stride": numbers(1, 3),
            "padding": numbers(0, 2),
            "dilation": numbers(1, 2),
            "groups": groups,
        }
        if kind == 0:
            w = param(outs * groups, shape[1] // groups, *numbers(1, 3))
            return apply("conv", w, param(outs * groups), **named)
        extra = [draw.randrange(stride) for stride in named["stride"]]
        return apply(
            "conv_transpose", param(shape[1], outs, *numbers(1, 3)), output_padding=extra, **named
        )
    window = {
        "window": numbers(1, 3),
        "stride": numbers(1, 3),
        "padding": numbers(0, 1),
        "ceil_mode": draw.random() < 0.5,
    }
    op = draw.choice(list(WITH_NUMBERS))
    kept = [draw.randint(1, n) for n in shape]
    choices = [
        lambda: apply("slice", start=[n - 1 for n in shape], shape=kept, stride=[-1] * rank),
        lambda: apply("slice", shape=[(n + 1) // 2 for n in kept], stride=[2] * rank),
        lambda: apply("concat", apply("tanh"), axes=axes[:1]),
        lambda: apply("pad", before=numbers(0, 2), after=numbers(0, 2), fill=0.5),
        lambda: apply(
            "reflect_pad replicate_pad circular_pad", before=numbers(0, 2), after=numbers(0, 2)
        ),
        lambda: apply("upsample", shape=numbers(1, 8)),
        lambda: apply("linear", param(5, shape[-1]), param(5)),
        lambda: apply("max_pool", dilation=numbers(1, 2), **window),
        lambda: apply("avg_pool", count_include_pad=draw.random() < 0.5, **window),
        lambda: apply("adaptive_avg_pool adaptive_max_pool", shape=numbers(1, 5)),
        lambda: apply(
            "sum mean max min variance logsumexp",
            axes=axes,
            keepdim=len(axes) == rank or draw.random() < 0.5,
        ),
        lambda: apply("softmax log_softmax", axes=axes),
        lambda: apply("layer_norm", param(*(shape[a] for a in axes)), axes=axes, eps=0.1),
        lambda: apply(
            "group_norm", param(shape[1 % rank]), param(shape[1 % rank]), groups=groups, eps=0.1
        ),
        lambda: apply("instance_norm batch_norm", eps=0.1),
        lambda: apply("permute", axes=draw.sample(range(rank), rank)),
        lambda: apply(UNARY),
        lambda: apply(BINARY, param(*(draw.choice([1, n]) for n in shape))),
        lambda: apply(op, *map(graph.constant, WITH_NUMBERS[op])),
    ]
    return choices[kind]()


def random_graph(draw):
    graph = _core.Graph()
    x = graph.input("x", [draw.randint(2, 6) for _ in range(draw.randint(2, 5))])
    for _ in range(draw.randint(1, 6)):
        with contextlib.suppress(_core.Error):  # Shape inference refuses what does not fit.
            if math.prod(graph.shape(x)) < 5000:
                x = add_random_op(graph, x, draw)
    graph.output(x)
    return graph


def test_references_agree_with_each_other_and_with_pytorch():
    refused = 0
    for seed in range(GRAPHS):
        graph = random_graph(random.Random(seed))
        inputs = problems.draw_inputs(graph)
        size = math.prod(_graphs.outputs(graph)[0].shape)
        positions = range(0, size, size // 50 + 1)
        expected = graph.reference(inputs, 0, positions)
        results = dense_reference.evaluate(graph, inputs)
        try:
            model, arguments = to_module(graph, [x.astype(np.float64) for x in inputs])
            results += model(*arguments)
        except (
            RuntimeError,
            ValueError,
        ):  # Such as a norm of one value, or a window past the input.
            refused += 1
        for result in results:
            np.testing.assert_allclose(
                check.pick(result, [positions]),
                expected,
                rtol=1e-8,
                atol=1e-10,
                err_msg=graph.text(),
            )
    assert refused < GRAPHS / 8


@pytest.mark.parametrize(
    ("tail", "apart"),
    [
        ("out = softmax(y)", True),
        ("out = add(y, x)", True),
        ("out = batch_norm(y)", False),
        ("out = softmax(y, axes=[0])", False),
        ("out = permute(y, axes=[1, 0])", False),
        ("out = add(y, w)", False),
        ("out = linear(y, x)", False),
        ("m = max(y, axes=[1])\nout = add(y, m)", False),
    ],
)
def test_samples_are_checked_alone_only_where_they_are_independent(tail, apart, monkeypatch):
    monkeypatch.setattr(check, "_STEP_BUDGET", 1)
    text = f"x = input f32[6, 6]\nw = param f32[6, 6]\ny = linear(x, w)\n{tail}\nreturn out"
    graph = _core.Graph.parse(text.encode(), "")
    inputs, positions = problems.draw_inputs(graph), check.sample_positions(graph)
    assert len(positions[0]) == (12 if apart else 36)
    np.testing.assert_allclose(
        check.expected_values(graph, inputs, positions), graph.reference(inputs, 0, positions[0])
    )
