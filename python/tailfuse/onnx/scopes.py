"""A GraphProto as a `Body`, with its functions inlined and a name of its own for every value.

onnx's inliner would drop the defaults of attributes, and refuse a function of another opset.
"""

import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx

from tailfuse._core import Error
from tailfuse.onnx import tensors
from tailfuse.onnx.model import Body, Node
from tailfuse.onnx.ops import FOLDS, RULES

OWN_DOMAINS = ("", "ai.onnx")
_MOST_NODES = 1_000_000
_MOST_NESTED = 100
# Whatever these are, a rule's result is the same.
_IDLE_ATTRIBUTES = (
    "broadcast",
    "consumed_inputs",
    "is_test",
    "momentum",
    "output_sequence",
    "seed",
    "stash_type",
    "storage_order",
)

_Arguments = Mapping[str, tuple[onnx.AttributeProto, "_Scope"]]  # A graph reads its own scope.


def own_opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int | None:
    opset = max((each.version for each in imports if each.domain in OWN_DOMAINS), default=None)
    if opset is not None and opset > (newest := onnx.defs.onnx_opset_version()):
        raise Error(f"it has opset {opset}, but onnx knows {newest}: pip install --upgrade onnx")
    return opset


@dataclass(frozen=True)
class _Scope:
    opset: int
    names: ChainMap[str, str] = field(default_factory=ChainMap)  # From the file's to the body's.
    arguments: _Arguments = field(default_factory=dict)  # The attributes of the enclosing function.
    prefix: str = ""  # The functions that enclose it, for messages.
    depth: int = 0

    def inner(self, **changes: Any) -> "_Scope":
        if self.depth == _MOST_NESTED:
            raise Error(f"functions call themselves, or they and branches nest {self.depth} deep")
        return replace(self, depth=self.depth + 1, **changes)

    def inputs(self, node: onnx.NodeProto) -> list[str]:
        if missing := [name for name in node.input if name and name not in self.names]:
            fault = f"reads {missing[0]}, which nothing before it defines"
            raise Error(f"node {self.label(node)} {fault}")
        found = [self.names[name] if name else "" for name in node.input]
        while found and not found[-1]:
            found.pop()
        return found

    def output(self, name: str) -> str:
        if not self.names.get(name):
            raise Error(f"nothing defines output {self.prefix}{name}")
        return self.names[name]

    def attributes(self, node: onnx.NodeProto) -> _Arguments:
        """One that refers to an attribute that the function was not given is left out."""
        return {
            each.name: self.arguments[each.ref_attr_name] if each.ref_attr_name else (each, self)
            for each in node.attribute
            if not each.ref_attr_name or each.ref_attr_name in self.arguments
        }

    def label(self, node: onnx.NodeProto) -> str:
        return f"{self.prefix}{node.name or next(iter(node.output), '')}"


class _Reader:
    def __init__(
        self, graph: onnx.GraphProto, functions: Iterable[onnx.FunctionProto], folder: Path
    ) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in functions}
        self._folder = folder
        self._count = itertools.count()
        self._taken = {each.name for each in (*graph.input, *graph.initializer)}
        self._taken.update(name for node in graph.node for name in node.output)

    def body(self, graph: onnx.GraphProto, scope: _Scope) -> Body:
        if graph.sparse_initializer:
            raise Error("sparse initialisers are not supported")
        sources = dict.fromkeys(each.name for each in (*graph.input, *graph.initializer))
        names = {name: self._define(name, scope) for name in sources}
        constants = {names[x.name]: tensors.read(x, self._folder) for x in graph.initializer}
        nodes = list(self._nodes(graph.node, scope))
        return Body(nodes, constants, [scope.output(each.name) for each in graph.output])

    def _define(self, name: str, scope: _Scope) -> str:
        """The main graph's values keep their names."""
        if not name:
            return ""
        if name in scope.names.maps[0]:
            raise Error(f"{scope.prefix}{name} is defined twice")
        own = str(name)
        while scope.depth and own in self._taken:
            own = f"{name}_{len(self._taken)}" if own == name else f"{own}_"
        self._taken.add(own)
        scope.names[name] = own
        return own

    def _nodes(self, nodes: Iterable[onnx.NodeProto], scope: _Scope) -> Iterator[Node]:
        for node in nodes:
            if next(self._count) == _MOST_NODES:
                raise Error(f"with its functions inlined, it has more than {_MOST_NODES:,} nodes")
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                yield from self._inlined(function, node, scope)
            else:
                yield self._node(node, scope)

    def _inlined(
        self, function: onnx.FunctionProto, call: onnx.NodeProto, scope: _Scope
    ) -> Iterator[Node]:
        given, label = scope.inputs(call), scope.label(call)
        if len(given) > len(function.input) or len(call.output) > len(function.output):
            raise Error(f"node {label} has more inputs or outputs than function {function.name}")
        arguments = dict(scope.attributes(call))
        inner = scope.inner(
            opset=own_opset(function.opset_import) or scope.opset,
            names=ChainMap(dict(itertools.zip_longest(function.input, given, fillvalue=""))),
            arguments=arguments,
            prefix=f"{scope.prefix}{function.name}/",
        )
        for default in function.attribute_proto:
            arguments.setdefault(default.name, (default, inner))
        yield from self._nodes(function.node, inner)
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual:
                ends = [inner.output(formal)], [self._define(actual, scope)]
                yield Node("Identity", label, *ends, {}, scope.opset)

    def _node(self, node: onnx.NodeProto, scope: _Scope) -> Node:
        op = str(node.op_type) if node.domain in OWN_DOMAINS else f"{node.domain}.{node.op_type}"
        inputs, label = scope.inputs(node), scope.label(node)
        attributes = {}
        for name, (attribute, origin) in scope.attributes(node).items():
            if not attribute.type:
                raise Error(f"attribute {name} of node {label} has no type")
            if (op, name) == ("Cast", "to"):
                attributes[name] = tensors.dtype(attribute.i)
            elif name not in _IDLE_ATTRIBUTES or not (op in RULES or op in FOLDS):
                attributes[str(name)] = self._value(attribute, origin)
        outputs = [self._define(name, scope) for name in node.output]
        return Node(op, label, inputs, outputs, attributes, scope.opset)

    def _value(self, attribute: onnx.AttributeProto, scope: _Scope) -> Any:
        match attribute.type:
            case attribute.TENSOR:
                return tensors.read(attribute.t, self._folder)
            case attribute.GRAPH:
                return self.body(attribute.g, scope.inner(names=scope.names.new_child()))
            case attribute.STRING:
                return attribute.s.decode(errors="replace")
            case attribute.STRINGS:
                return [each.decode(errors="replace") for each in attribute.strings]
            case attribute.INT | attribute.FLOAT:
                return attribute.i if attribute.type == attribute.INT else attribute.f
            case attribute.INTS | attribute.FLOATS:
                return list(
                    attribute.ints if attribute.type == attribute.INTS else attribute.floats
                )
        return None  # No supported op takes the other kinds.


def read(
    graph: onnx.GraphProto, functions: Iterable[onnx.FunctionProto], opset: int, folder: Path
) -> Body:
    return _Reader(graph, functions, folder).body(graph, _Scope(opset))
