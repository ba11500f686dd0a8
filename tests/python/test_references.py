"""The two float64 references and PyTorch agree on seeded random graphs."""

import contextlib
import math
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest

from tailfuse import _core, _graphs
from tailfuse.bench import check, dense_reference, problems, torch_model

GRAPHS = int(os.environ.get("TAILFUSE_GRAPHS", 1200))
POINTWISE = _core.ops(pointwise=True)
ARITHMETIC = "add sub mul minimum maximum"  # PyTorch's take a tensor as the second operand.
COMPARISONS = "equal not_equal less less_equal greater greater_equal"
NUMBERS = [3, 2, 1, 0.5, 0.3, 0.25, 0.1, -0.5, -2]


def add_random_op(graph, x, draw):
    shape = graph.shape(x)
    rank, spatial = len(shape), draw.randint(1, 3)

    def numbers(low, high, count=None):
        return [draw.randint(low, high) for _ in range(spatial if count is None else count)]

    def param(*extents):
        return graph.param(f"p{len(graph.nodes())}", extents)

    def node(op, *operands, **named):
        attributes = _core.Attributes()
        for name, value in named.items():
            setattr(attributes, name, value)
        return graph.apply(draw.choice(op.split()), operands, attributes)

    def apply(op, *others, **named):
        return node(op, x, *others, **named)

    def ids(*extents):
        drawn = graph.input(f"i{len(graph.nodes())}", extents, draw.choice(["int64", "int32"]))
        return node("minimum", drawn, graph.constant(min(shape) - 1))

    def mask():
        return node(COMPARISONS, x, param(*shape[-1:]))

    def on_integers():
        dtype = draw.choice(["int64", "int32", "uint8"])
        whole = node("cast", node("mul", apply("tanh"), graph.constant(9.5)), dtype="int64")
        whole, other = node("cast", whole, dtype=dtype), graph.constant(draw.choice([2, 3]))
        whole = draw.choice(
            [
                lambda: node("shift_left shift_right pow floor_divide trunc_divide", whole, other),
                lambda: node("bitwise_and bitwise_or bitwise_xor remainder fmod", whole, other),
                lambda: node("bitwise_not neg abs sign relu", whole),
                lambda: node(ARITHMETIC, whole, node("flip", whole, axes=axes)),
                lambda: node("cumsum cumprod sum prod max", whole, axes=axes[:1]),
                lambda: node("bitwise_and bitwise_or bitwise_xor", mask(), mask()),
            ]
        )()
        return node("cast", whole, dtype="float32")

    def attention():
        heads = [*shape[:-3], *(draw.choice([1, n]) for n in shape[-3:-2])]
        hidden = [[param(4)], [node("less", param(*shape[-2:-1], 4), graph.constant(0.1))], []]
        named = {"causal": True, "diagonal": numbers(-1, 1, 1)} if draw.random() < 0.5 else {}
        operands = param(*heads, 4, shape[-1]), param(*heads, 4, 3), *draw.choice(hidden)
        return apply("attention", *operands, scale=draw.choice([[], [0.7]]), **named)

    def resized(op, count):
        corners = draw.random() < 0.3
        scale = draw.choice([[], [draw.choice([0.7, 1.6, 2])] * count]) * (not corners)
        sizes = [int(n * k) for n, k in zip(shape[-count:], scale, strict=False)]
        return apply(op, shape=sizes or numbers(1, 8, count), align_corners=corners, scale=scale)

    axes = sorted(draw.sample(range(rank), draw.randint(1, rank)))
    groups = draw.choice([g for g in (1, 2, 3) if shape[1 % rank] % g == 0])
    kind = draw.randrange(39)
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
    op = draw.choice(list(POINTWISE))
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
        lambda: apply("reshape", shape=draw.sample(shape, rank)),
        lambda: apply("broadcast", shape=[3 if n == 1 else n for n in shape]),
        lambda: apply(ARITHMETIC, param(*(draw.choice([1, n]) for n in shape))),
        lambda: apply(op, *map(graph.constant, draw.choices(NUMBERS, k=POINTWISE[op] - 1))),
        lambda: node("where", mask(), x, draw.choice([graph.constant(0.5), param(*shape[-1:])])),
        on_integers,
        on_integers,
        lambda: node("cast", apply("argmax argmin", axes=axes[:1], keepdim=True), dtype="float32"),
        lambda: apply("cumsum cumprod prod", axes=axes[:1]),
        lambda: apply("flip", axes=axes),
        lambda: apply("roll", axes=axes, shift=numbers(-7, 7, len(axes))),
        lambda: apply("triu tril", diagonal=numbers(-2, 2, 1)),
        lambda: apply("index_select", ids(3), axes=axes[:1]),
        lambda: apply("gather", ids(*kept), axes=axes[:1]),
        lambda: apply("index", ids(3, 1), node("neg", ids(2)), axes=[0]),
        lambda: node("embedding", apply("reshape", shape=[shape[0], -1]), ids(2, 3)),
        lambda: apply("index_put", param(), ids(3), axes=axes[:1], accumulate=draw.random() < 0.5),
        lambda: apply("add", node("full", shape=shape[1:], fill=0.5)),
        lambda: apply(
            "add", node("cast", node("arange", shape=shape[-1:], start=[3], stride=[-2]))
        ),
        lambda: apply("matmul", param(*shape[draw.randrange(rank) : -2], shape[-1], 3)),
        attention,
        lambda: resized("upsample_linear", spatial),
        lambda: resized("upsample_cubic", 2),
    ]
    return choices[kind]()


def random_graph(draw):
    graph = _core.Graph()
    x = graph.input("x", [draw.randint(2, 6) for _ in range(draw.randint(2, 5))])
    for _ in range(draw.randint(1, 6)):
        with contextlib.suppress(_core.Error):  # Shape inference refuses what does not fit.
            if graph.shape(x) and math.prod(graph.shape(x)) < 5000:
                x = add_random_op(graph, x, draw)
    graph.output(x)
    return graph


def test_references_agree_with_each_other_and_with_pytorch():
    refused, compared = 0, set()
    for seed in range(GRAPHS):
        graph = random_graph(random.Random(seed))
        inputs = problems.draw_inputs(graph)
        size = math.prod(_graphs.outputs(graph)[0].shape)
        positions = range(0, size, size // 50 + 1)
        expected = graph.reference(inputs, 0, positions)
        results = dense_reference.evaluate(graph, inputs)
        try:
            wide = [x.astype(np.float64) if x.dtype == np.float32 else x for x in inputs]
            model, arguments = torch_model.to_module(graph, wide)
            results += model(*arguments)
            compared |= {node.op for node in graph.nodes()}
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
    assert not set(_core.ops(pointwise=False)) - compared


def pointwise_graph(op, shape, further):
    """The op on an input. A further operand is a number, or the shape of another input."""
    graph = _core.Graph()
    operands = [
        graph.input(f"x{i}", each) if isinstance(each, list) else graph.constant(each)
        for i, each in enumerate([shape, *further][: POINTWISE[op]])
    ]
    graph.output(graph.apply(op, operands, _core.Attributes()))
    return graph


@pytest.mark.parametrize("op", POINTWISE)
@pytest.mark.parametrize("further", [(3, 20), (0.3, -2), (-0.5, 0.25), (2, 1)])
def test_pointwise_op_is_what_pytorch_computes(op, further):
    x = np.linspace(-6, 6, 193, dtype=np.float32)
    graph = pointwise_graph(op, list(x.shape), further)
    expected = graph.reference([x], 0, range(x.size))
    model, arguments = torch_model.to_module(graph, [x.astype(np.float64)])
    for result in (*dense_reference.evaluate(graph, [x]), *model(*arguments)):
        np.testing.assert_allclose(result, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("op", POINTWISE)
@pytest.mark.parametrize(
    "shapes", [([], [], []), ([0, 3], [3], [1]), ([3, 1, 101], [67, 1], [101]), ([7], [2, 7], [])]
)
def test_dense_pointwise_op_broadcasts_operands_of_any_layout(op, shapes):
    graph = pointwise_graph(op, shapes[0], shapes[1:])
    inputs = [x.T.copy().T for x in problems.draw_inputs(graph)]
    (result,) = dense_reference.evaluate(graph, inputs)
    assert list(result.shape) == _graphs.outputs(graph)[0].shape
    np.testing.assert_array_equal(result.ravel(), graph.reference(inputs, 0, range(result.size)))


def test_an_unknown_op_is_refused_by_name():
    node = SimpleNamespace(op="frobnicate", attributes=_core.Attributes(), shape=[2, 2])
    x = np.ones((2, 2))
    for apply in (dense_reference._apply, torch_model._call):
        with pytest.raises(_core.Error, match="frobnicate"):
            apply(node, x)


@pytest.mark.parametrize(
    ("op", "sizes", "message"),
    [
        ("frobnicate", [2], "unknown op 'frobnicate'"),
        ("softmax", [2], "softmax is not pointwise"),
        ("add", [2], "add takes 2 operands of 2 elements"),
        ("add", [2, 1], "add takes 2 operands of 2 elements"),
    ],
)
def test_reference_map_refuses_what_does_not_fit(op, sizes, message):
    with pytest.raises(_core.Error, match=message):
        _core.reference_map(op, [np.ones(size) for size in sizes], np.empty(2))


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
