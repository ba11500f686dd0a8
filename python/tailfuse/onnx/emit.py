"""The graph of the tensors that a model's outputs need."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tailfuse._graphs import Network
from tailfuse.onnx.builder import Builder, Tensor, Value
from tailfuse.onnx.model import Array

_RESERVED = ("false", "inf", "nan", "return", "tfg", "true", "weights", "__metadata__")


class Names:
    """ONNX allows any name. This gives each a distinct one that a graph allows."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._uses = dict.fromkeys((*_RESERVED, *taken), 1)

    def add(self, wanted: str) -> str:
        name = stem = re.sub(r"^(?![A-Za-z_])", "_", re.sub(r"[^A-Za-z0-9_.]", "_", wanted[-200:]))
        while name in self._uses:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] = 1
        return name


def _needed(outputs: Sequence[Tensor]) -> list[Tensor]:
    found, pending = set(outputs), list(outputs)
    while pending:
        fresh = {x for x in pending.pop().operands if isinstance(x, Tensor)} - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda tensor: tensor.id)


def _owner(array: Array) -> int:
    """The same for all views of one array, so that transposed weights keep their name."""
    return id(array.base if isinstance(array.base, np.ndarray) else array)


def network(builder: Builder, values: Mapping[str, Value], outputs: Sequence[str]) -> Network:
    """Every input comes first, needed or not."""
    graph, names, weights = builder.dimensions.trace.draft(), Names(), {}
    ids = {x: graph.input(names.add(x.name), x.shape) for x in builder.inputs}
    arrays = [(name, x) for name, x in values.items() if isinstance(x, np.ndarray)]
    known_as = {_owner(array): name for name, array in reversed(arrays)}
    results = [builder.tensor(values[name]) for name in outputs]
    returned_as = dict(zip(results, outputs, strict=True))
    for tensor in _needed(results):
        if tensor.array is not None:
            name = names.add(
                returned_as.get(tensor) or known_as.get(_owner(tensor.array), "constant")
            )
            weights[name] = np.require(tensor.array, requirements="A")
            ids[tensor] = graph.param(name, tensor.shape)
        elif tensor.op != "input":
            operands = [ids[x] if isinstance(x, Tensor) else x for x in tensor.operands]
            ids[tensor] = graph.apply(tensor.op, operands, tensor.attributes)
    for result in results:
        graph.output(ids[result])
    return Network(graph.graph(), weights, {i: x.origin for x, i in ids.items() if x.origin})


def with_output_names(network: Network, wanted: Sequence[str]) -> Network:
    """A result that is also a source keeps that name."""
    graph = network.graph.copy()
    nodes = graph.nodes()
    names = Names(node.name for node in nodes)
    for i, name in zip(graph.output_ids(), wanted, strict=True):
        if nodes[i].operands:
            graph.name_result(i, names.add(name))
    return replace(network, graph=graph)
