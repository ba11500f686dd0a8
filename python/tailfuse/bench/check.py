"""Compares a sample of a full-size result with the float64 reference."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailfuse import _core, _graphs
from tailfuse.bench import dense_reference
from tailfuse.bench.problems import SEED

TOLERANCE = 1e-4
MOST_RMS_RATIO = 1.25  # With 16 bits: of a result's error against float64, to eager's.
_MOST_POINTS = 4096
_FEWEST_POINTS = 256
_STEP_BUDGET = 2e8  # Operands that the C++ reference may read, at about 10 ns each.
_NORMS = ("batch_norm", "instance_norm", "group_norm", "layer_norm")
_PICKS = ("permute", "flip", "roll", "embedding", "index_select", "gather", "index")
# Their other operands, or their positions, do not line up with the batch as a map's do.
_MAY_MIX = ("matmul", "attention", "triu", "tril", "index_put", *_PICKS[3:])


def _fan_in(node: _core.Node, nodes: Sequence[_core.Node]) -> float:
    """How many elements of its first operand one element of the node depends on."""
    at, x = node.attributes, nodes[node.operands[0]].shape
    if node.flops:
        return node.flops / 2 / math.prod(node.shape)
    if node.op in ("batch_norm", "instance_norm", "group_norm"):
        sharing = {"batch_norm": x[0], "group_norm": x[1] // at.groups}.get(node.op, 1)
        return sharing * math.prod(x[2:])
    if at.window or node.op.startswith("adaptive"):
        return math.prod(at.window) if at.window else math.prod(x) / math.prod(node.shape)
    if node.op in ("upsample_linear", "upsample_cubic"):
        return math.pow(2 if node.op == "upsample_linear" else 4, len(at.shape))
    return 1 if node.op in _PICKS else math.prod(x[axis] for axis in at.axes)


def _steps_for_one_element(graph: _core.Graph) -> float:
    nodes = graph.nodes()
    steps: list[float] = []
    for node in nodes:
        each = max((steps[x] for x in node.operands), default=0)
        steps.append(
            max(each, 1) * _fan_in(node, nodes) if node.operands and all(node.shape) else 0
        )
    return max(steps)


def _is_dense(graph: _core.Graph) -> bool:
    """Whether whole tensors must be computed, because single elements would take too long."""
    return _steps_for_one_element(graph) * _FEWEST_POINTS > _STEP_BUDGET


def _batched_sources(graph: _core.Graph) -> list[bool] | None:
    """Which sources have the batch as axis 0, if every output keeps its samples apart there."""
    nodes = graph.nodes()
    batch = next((x.shape[0] for x in nodes if x.op == "input" and x.shape), 1)
    batched: list[bool] = []
    for node in nodes:
        flags = [batched[x] for x in node.operands]
        batched.append(any(flags) or (node.op == "input" and node.shape[:1] == [batch]))
        if not any(flags):
            continue
        axes = node.attributes.axes
        mixes = node.op == "batch_norm" or (axes[0] != 0 if node.op == "permute" else 0 in axes)
        if node.flops or node.op in _NORMS:
            mixes = mixes or any(flags[1:]) or len(node.shape) == 1
        elif len(flags) > 1:  # Pointwise: the batch must line up, and meet nothing of its own size.
            shapes = [nodes[x].shape for x in node.operands]
            spans = [len(shape) == len(node.shape) and shape[0] != 1 for shape in shapes]
            mixes = spans != flags
        if mixes or node.op in _MAY_MIX or node.shape[:1] != [batch]:
            return None
    if batch <= 2 or not all(batched[i] for i in graph.output_ids()):
        return None
    try:
        graph.with_batch(2)
    except _core.Error:  # A reshape spells out the batch.
        return None
    return [
        flag for flag, node in zip(batched, nodes, strict=True) if node.op in ("input", "param")
    ]


def bytes_needed(graph: _core.Graph) -> int:
    """What the reference takes beyond the inputs: three float64 tensors, if it is dense."""
    if not _is_dense(graph):
        return 0
    nodes = (graph.with_batch(2) if _batched_sources(graph) else graph).nodes()
    return 24 * max(math.prod(node.shape) for node in nodes if node.operands)


def sample_positions(graph: _core.Graph) -> list[list[int]]:
    """For each output, row-major positions: every corner, points on each border, and inner ones.

    Where the reference has to compute whole samples, they lie in the first and the last.
    """
    generator = np.random.default_rng(SEED)
    dense = _is_dense(graph)
    affordable = _STEP_BUDGET / max(_steps_for_one_element(graph), 1)
    count = _MOST_POINTS if dense else int(min(affordable, _MOST_POINTS))
    samples = []
    for node in _graphs.outputs(graph):
        if (size := math.prod(node.shape)) <= 1:
            samples.append(list(range(size)))
            continue
        corners = np.array(list(itertools.product(*({0, n - 1} for n in node.shape))))
        points = generator.integers(node.shape, size=(count, len(node.shape)))
        on_border = generator.random(points.shape) < 1 / (len(node.shape) + 1)
        points = np.where(on_border, corners[generator.integers(len(corners), size=count)], points)
        if size <= count:
            points = np.array(list(np.ndindex(*node.shape)))
        if dense and _batched_sources(graph):
            points[:, 0] = points[:, 0] % 2 * (node.shape[0] - 1)
        indices = tuple(np.concatenate([corners, points]).T)
        samples.append(np.unique(np.ravel_multi_index(indices, node.shape)).tolist())
    return samples


def pick(results: Any, positions: Sequence[Sequence[int]]) -> list[float]:
    """The sampled values of one output, or of a tuple of them, as one list."""
    arrays = results if isinstance(results, tuple | list) else [results]
    return [
        value
        for array, chosen in zip(arrays, positions, strict=True)
        for value in np.asarray(array).flat[list(chosen)].tolist()
    ]


def expected_values(
    graph: _core.Graph, inputs: Sequence[NDArray[Any]], positions: Sequence[Sequence[int]]
) -> list[float]:
    if not _is_dense(graph):
        return [x for i, chosen in enumerate(positions) for x in graph.reference(inputs, i, chosen)]
    if batched := _batched_sources(graph):
        sizes = [math.prod(node.shape[1:]) for node in _graphs.outputs(graph)]
        pairs = list(zip(positions, sizes, strict=True))
        samples = sorted({at // size for chosen, size in pairs for at in chosen})
        positions = [
            [samples.index(at // size) * size + at % size for at in chosen]
            for chosen, size in pairs
        ]
        inputs = [x[samples] if flag else x for x, flag in zip(inputs, batched, strict=True)]
        graph = graph.with_batch(len(samples))
    return pick(dense_reference.evaluate(graph, inputs), positions)


def error_ratio(got: Sequence[float], expected: Sequence[float]) -> float:
    """The largest error as a share of the tolerance. At most 1 passes."""
    actual, exact = np.array(got, np.float64), np.array(expected, np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        same = (actual == exact.astype(np.float32)) | (np.isnan(actual) & np.isnan(exact))
        ratios = np.abs(actual - exact) / (TOLERANCE + TOLERANCE * np.abs(exact))
    ratios = np.where(np.isfinite(ratios), ratios, np.where(same, 0.0, np.inf))
    return float(ratios.max(initial=0.0))
