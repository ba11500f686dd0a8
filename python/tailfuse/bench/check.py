"""Compares a sample of a full-size result with the float64 reference."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailfuse import _core, _graphs
from tailfuse.bench.problems import SEED

TOLERANCE = 1e-4
_MOST_POINTS = 4096
_FEWEST_POINTS = 64
_FLOP_BUDGET = 4e8
_SHARED_STATISTICS = {
    "batch_norm",
    "instance_norm",
    "group_norm",
    "layer_norm",
    "softmax",
    "log_softmax",
}


def sample_positions(graph: _core.Graph) -> list[list[int]]:
    """For each output, row-major positions: every corner, points on each border, and inner ones."""
    generator = np.random.default_rng(SEED)
    nodes = graph.nodes()
    flops = sum(node.flops for node in nodes)
    # After a norm, one element can cost the reference a whole sample or channel: keep to a few.
    few = any(node.op in _SHARED_STATISTICS for node in nodes)
    samples = []
    for node in _graphs.outputs(graph):
        size = math.prod(node.shape)
        count = int(np.clip(_FLOP_BUDGET * size / max(flops, 1), _FEWEST_POINTS, _MOST_POINTS))
        if size <= count:
            samples.append(list(range(size)))
            continue
        corners = np.array(list(itertools.product(*({0, n - 1} for n in node.shape))))
        points = generator.integers(node.shape, size=(count, len(node.shape)))
        if few and len(node.shape) > 2:
            points[:, :2] = points[generator.integers(3, size=count), :2]
        on_border = generator.random(points.shape) < 1 / (len(node.shape) + 1)
        points = np.where(on_border, corners[generator.integers(len(corners), size=count)], points)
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
    graph: _core.Graph, inputs: Sequence[NDArray[np.float32]], positions: Sequence[Sequence[int]]
) -> list[float]:
    return [
        value for i, chosen in enumerate(positions) for value in graph.reference(inputs, i, chosen)
    ]


def error_ratio(got: Sequence[float], expected: Sequence[float]) -> float:
    """The largest error as a share of the tolerance. At most 1 passes."""
    actual, exact = np.array(got, np.float64), np.array(expected, np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        same = (actual == exact.astype(np.float32)) | (np.isnan(actual) & np.isnan(exact))
        ratios = np.abs(actual - exact) / (TOLERANCE + TOLERANCE * np.abs(exact))
    ratios = np.where(np.isfinite(ratios), ratios, np.where(same, 0.0, np.inf))
    return float(ratios.max(initial=0.0))
