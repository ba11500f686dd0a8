"""Runs a graph on whichever driver is loaded, without PyTorch, and holds it to the reference."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailfuse import Error, _core
from tailfuse._cuda import CudaArray
from tailfuse._options import Options
from tailfuse._program import Program
from tailfuse.bench import check, float_types, problems

CONTRACTIONS = ("conv", "conv_transpose", "linear")
_FEW_FEATURES = 256
_REFERENCE_FLOPS = 3e8  # Some seconds of it.


def flops(graph: _core.Graph) -> float:
    return sum(node.flops for node in graph.nodes())


def shrink(graph: _core.Graph, most_flops: float) -> _core.Graph:
    """Halve the batch, then the planes and rows. Channels and the row width stay as they are."""
    while flops(graph) > most_flops and (batch := problems.batch_of(graph) or 1) > 1:
        graph = graph.with_batch(batch // 2)
    while flops(graph) > most_flops:
        first = next(node for node in graph.sources() if node.op == "input")
        for axis in sorted(range(2, len(first.shape) - 1), key=lambda i: -first.shape[i]):
            if first.shape[axis] < 2:
                continue
            shape = [n // 2 if i == axis else n for i, n in enumerate(first.shape)]
            text = re.sub(r"(input \w+)\[.*?\]", rf"\g<1>{shape}", graph.text(), count=1)
            try:
                graph = _core.Graph.parse(text.encode(), "smaller")
                break
            except Error:
                continue
        else:
            break
    return graph


def small(number: str, most_flops: float) -> _core.Graph:
    """A built-in problem with few rows, and if it is a linear layer, with few features."""
    graph = problems.find(number)
    if linear := next((node for node in graph.nodes() if node.op == "linear"), None):
        groups = max(node.attributes.groups for node in graph.nodes())
        features = linear.shape[-1]
        text = graph.text().replace(f"param f32[{features}", f"param f32[{_FEW_FEATURES}")
        text = text.replace(f"groups={groups}", f"groups={groups * _FEW_FEATURES // features}")
        graph = _core.Graph.parse(text.encode(), number)
    return shrink(graph, most_flops)


def rounded(array: NDArray[np.float32]) -> NDArray[np.float32]:
    """To 11 significant bits, ties to even."""
    fraction, exponent = np.frexp(array)
    return np.asarray(np.ldexp(np.rint(fraction * 2048) / 2048, exponent), np.float32)


def rounded_sources(graph: _core.Graph) -> tuple[set[int], set[int]]:
    """The sources that contractions round, and those of them that another op reads too."""
    nodes = graph.nodes()
    sources = [i for i, node in enumerate(nodes) if node.op in ("input", "param")]

    def rounds(node: _core.Node) -> bool:
        if node.op == "conv" and node.attributes.groups == nodes[node.operands[0]].shape[1] > 1:
            return False
        return node.op in CONTRACTIONS

    operands = {i for node in nodes if rounds(node) for i in node.operands[:2]}
    others = {i for node in nodes for i in node.operands[2 if rounds(node) else 0 :]}
    if not operands <= set(sources):
        raise Error("the reference rounds only a graph's own inputs; check this one in fp32")
    return {sources.index(i) for i in operands}, {sources.index(i) for i in operands & others}


def _halfway(array: NDArray[Any], side: int) -> NDArray[Any]:
    """As far to that side as values go that round to these, if they have 16 bits."""
    if array.dtype.name not in float_types.NARROW:
        return array
    beyond = np.nextafter(array, np.array(side * np.inf, array.dtype))
    return np.asarray((array.astype(np.float64) + beyond.astype(np.float64)) / 2)


def error_ratio(graph: _core.Graph, precision: str, *, sample: bool = False) -> tuple[float, int]:
    """The largest error as a share of the tolerance, and the number of elements compared."""
    inputs = problems.draw_inputs(graph)
    is_narrow = float_types.has_narrow(graph)
    operands, shared = (
        rounded_sources(graph) if precision == "tf32" or is_narrow else (set(), set())
    )
    if is_narrow:  # They have no more bits than they may keep.
        operands = shared = set()
    inputs = [rounded(x) if i in shared else x for i, x in enumerate(inputs)]
    results = Program(graph, Options(precision=precision))(*map(CudaArray.from_numpy, inputs))
    got = [y.numpy() for y in (results if isinstance(results, tuple) else (results,))]

    positions = check.sample_positions(graph)
    if not sample and flops(graph) <= _REFERENCE_FLOPS:
        positions = [list(range(math.prod(y.shape))) for y in got]
    exact = [rounded(x) if i in operands else x for i, x in enumerate(inputs)]
    expected = check.expected_values(graph, exact, positions)
    low, high = (check.pick([_halfway(y, side) for y in got], positions) for side in (-1, 1))
    nearest = np.clip(expected, low, high) if is_narrow else check.pick(got, positions)
    return check.error_ratio(list(nearest), expected), len(expected)
