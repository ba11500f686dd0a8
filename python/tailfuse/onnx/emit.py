"""The graph of the tensors that a model's outputs need, in pieces if it has loops."""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tailfuse._graphs import Network
from tailfuse.onnx import kinds
from tailfuse.onnx.builder import Builder, Loop, Tensor, Value
from tailfuse.onnx.model import Array

_FORBIDDEN = re.compile(r"[^A-Za-z0-9_.]")
# These can fail on their operands' values, and the error then starts with the result's name.
_INDEXING = ("gather", "index", "index_put")
_DIVIDING = ("floor_divide", "fmod", "pow", "remainder", "trunc_divide")
_RESERVED = ("false", "inf", "nan", "return", "tfg", "true", "weights", "__metadata__")


class Names:
    """ONNX allows any name. This gives each a distinct one that a graph allows."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._uses = dict.fromkeys((*_RESERVED, *taken), 1)

    def add(self, wanted: str) -> str:
        name = stem = _FORBIDDEN.sub("_", wanted[-200:])
        if not stem or stem[0] in "0123456789.":
            name = stem = f"_{stem}"
        while name in self._uses:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] = 1
        return name


def needed(outputs: Sequence[Tensor], given: Container[int] = ()) -> list[Tensor]:
    """It stops at the ids that are given."""
    found, pending = {}, list(outputs)
    while pending:
        if (tensor := pending.pop()).id not in found and tensor.id not in given:
            found[tensor.id] = tensor
            for x in tensor.operands:
                if isinstance(x, Tensor):
                    pending.append(x)
    return [found[i] for i in sorted(found)]


def _owner(array: Array) -> int:
    """The same for all views of one array, so that transposed weights keep their name."""
    return id(array.base if isinstance(array.base, np.ndarray) else array)


def _network(
    builder: Builder,
    sources: Sequence[Tensor],
    results: Sequence[Tensor],
    name_of: Callable[[Tensor, Array], str],
) -> Network:
    """Every source comes first, needed or not."""
    graph, names, weights = builder.dimensions.trace.draft(), Names(), {}
    ids: dict[int, int] = {}  # From the builder's draft to this graph.
    for x in sources:
        index = graph.input(names.add(x.name or x.op), x.shape, kinds.name_of(x.dtype))
        ids.setdefault(x.id, index)
    origins = {}
    for tensor in needed(results, ids):
        if (array := tensor.array) is not None:
            name = names.add(name_of(tensor, array))
            weights[name] = array if array.flags.aligned else array.copy("A")
            ids[tensor.id] = graph.param(name, tensor.shape, kinds.name_of(tensor.dtype))
        else:
            ids[tensor.id] = index = graph.copy(builder.draft, tensor.id, ids)
            if node := tensor.origin:
                origins[index] = node.name
                divides = tensor.op in _DIVIDING and tensor.dtype not in kinds.FLOATS
                if divides or tensor.op in _INDEXING:
                    graph.name(index, names.add(f"{node.op}.{node.name[-150:].strip('/')}"))
    for result in results:
        graph.output(ids[result.id])
    return Network(graph.graph(), weights, origins)


class Piece(NamedTuple):
    """It takes the model's inputs, and then the results of all earlier pieces and loops."""

    network: Network
    # They follow it, with operands at these positions.
    loops: Sequence[tuple[Loop, list[int]]] = ()


def pieces(builder: Builder, values: Mapping[str, Value], outputs: Sequence[str]) -> list[Piece]:
    arrays = [(name, x) for name, x in values.items() if isinstance(x, np.ndarray)]
    known_as = {_owner(array): name for name, array in reversed(arrays)}
    results = [builder.tensor(values[name]) for name in outputs]
    returned_as = dict(zip(results, outputs, strict=True))

    def name_of(tensor: Tensor, array: Array) -> str:
        return returned_as.get(tensor) or known_as.get(_owner(array), "constant")

    levels: dict[Tensor, int] = {}  # How many loops, one after the other, each has to wait for.
    for tensor in needed(results) if builder.loops else ():
        before = (levels[x] for x in tensor.operands if isinstance(x, Tensor))
        levels[tensor] = max(before, default=0) + (tensor.op == "loop")
    sources, made = list(builder.inputs), []
    for level in range(1, max(levels.values(), default=0) + 1):
        loops = [x for x in builder.loops if level in map(levels.get, x.results)]
        later = [x for tensor in levels if levels[tensor] >= level for x in tensor.operands]
        wanted = [x for loop in loops for x in loop.operands]
        wanted += (
            x
            for x in (*later, *results)
            if isinstance(x, Tensor) and levels[x] < level and x.operands and x not in sources
        )
        wanted = list(dict.fromkeys(wanted))
        network = _network(builder, sources, wanted, name_of)
        places = [[len(sources) + wanted.index(x) for x in loop.operands] for loop in loops]
        made.append(Piece(network, list(zip(loops, places, strict=True))))
        sources += [*wanted, *(x for loop in loops for x in loop.results)]
    return [*made, Piece(_network(builder, sources, results, name_of))]


def with_output_names(network: Network, wanted: Sequence[str]) -> Network:
    """A result that is also a source keeps that name."""
    graph = network.graph.copy()
    nodes = graph.nodes()
    names = Names(node.name for node in nodes)
    for i, name in zip(graph.output_ids(), wanted, strict=True):
        if nodes[i].operands:
            graph.name_result(i, names.add(name))
    return replace(network, graph=graph)
