"""A GraphProto as a `Body`, with its functions inlined and a name of its own for every value.

onnx's inliner would drop the defaults of attributes, and refuse a function of another opset.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tailfuse._core import Error
from tailfuse.onnx import messages, tensors
from tailfuse.onnx.messages import pb
from tailfuse.onnx.model import Body, Node
from tailfuse.onnx.ops import FOLDS, RULES

OWN_DOMAINS = ("", "ai.onnx")
_KNOWN_TO_ANY_ONNX = 21  # The newest opset of onnx 1.16, before which functions had no overloads.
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
_KINDS = {number: name for name, number in pb.AttributeProto.AttributeType.items()}

_Arguments = Mapping[str, tuple[pb.AttributeProto, "_Scope"]]  # A graph reads its own scope.


def own_opset(imports: Iterable[pb.OperatorSetIdProto]) -> int | None:
    opset = max((each.version for each in imports if each.domain in OWN_DOMAINS), default=None)
    if opset is None or opset <= _KNOWN_TO_ANY_ONNX:
        return opset
    if opset > (newest := messages.package().defs.onnx_opset_version()):
        raise Error(f"it has opset {opset}, but onnx knows {newest}: pip install --upgrade onnx")
    return opset


@dataclass(frozen=True)
class _Scope:
    opset: int
    names: dict[str, str] = field(default_factory=dict)  # From the file's to the body's.
    outer: "_Scope | None" = None  # A branch sees the names of the scope that it stands in.
    arguments: _Arguments = field(default_factory=dict)  # The attributes of the enclosing function.
    prefix: str = ""  # The functions that enclose it, for messages.
    depth: int = 0

    def inner(self, **changes: Any) -> "_Scope":
        if self.depth == _MOST_NESTED:
            raise Error(f"functions call themselves, or they and branches nest {self.depth} deep")
        return replace(self, depth=self.depth + 1, **changes)

    def find(self, name: str) -> str:
        if name in self.names or self.outer is None:
            return self.names[name] if name else ""
        return self.outer.find(name)

    def inputs(self, node: pb.NodeProto) -> list[str]:
        try:
            found = list(map(self.find, node.input[:]))  # A slice is much faster to walk.
        except KeyError as missing:
            fault = f"reads {missing.args[0]}, which nothing before it defines"
            raise Error(f"node {self.label(node)} {fault}") from None
        while found and not found[-1]:
            found.pop()
        return found

    def output(self, name: str) -> str:
        with contextlib.suppress(KeyError):
            if found := self.find(name):
                return found
        raise Error(f"nothing defines output {self.prefix}{name}")

    def attributes(self, node: pb.NodeProto) -> _Arguments:
        """One that refers to an attribute that the function was not given is left out."""
        return {
            each.name: self.arguments[each.ref_attr_name] if each.ref_attr_name else (each, self)
            for each in node.attribute[:]
            if not each.ref_attr_name or each.ref_attr_name in self.arguments
        }

    def label(self, node: pb.NodeProto) -> str:
        return f"{self.prefix}{node.name or next(iter(node.output), '')}"


def _holds_a_tensor(node: Node) -> bool:
    if node.op != "Constant" or node.inputs or (len(node.outputs), len(node.attributes)) != (1, 1):
        return False
    return bool(node.outputs[0]) and isinstance(node.attributes.get("value"), np.ndarray)


class _Reader:
    def __init__(
        self, graph: pb.GraphProto, functions: Iterable[pb.FunctionProto], store: tensors.Store
    ) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in functions}
        self._store = store
        self._count = itertools.count()
        self._main = graph
        self._taken: set[str] = set()  # Filled once a function or a branch defines a name.

    def body(self, graph: pb.GraphProto, scope: _Scope) -> Body:
        if graph.sparse_initializer:
            raise Error("sparse initialisers are not supported")
        sources = dict.fromkeys(each.name for each in (*graph.input, *graph.initializer))
        names = {name: self._define(name, scope) for name in sources}
        constants = {names[x.name]: tensors.read(x, self._store) for x in graph.initializer}
        nodes = []
        for node in self._nodes(graph.node, scope):
            if _holds_a_tensor(node):  # Some exporters write each weight so.
                constants[node.outputs[0]] = node.attributes["value"]
            else:
                nodes.append(node)
        return Body(nodes, constants, [scope.output(each.name) for each in graph.output])

    def _define(self, name: str, scope: _Scope) -> str:
        """The main graph's values keep their names."""
        if not name:
            return ""
        if name in scope.names:
            raise Error(f"{scope.prefix}{name} is defined twice")
        own = str(name)
        if scope.depth:
            if not self._taken:
                self._taken = {each.name for each in (*self._main.input, *self._main.initializer)}
                self._taken.update(name for node in self._main.node for name in node.output)
            while own in self._taken:
                own = f"{name}_{len(self._taken)}" if own == name else f"{own}_"
            self._taken.add(own)
        scope.names[name] = own
        return own

    def _nodes(self, nodes: Iterable[pb.NodeProto], scope: _Scope) -> Iterator[Node]:
        for node in nodes:
            if next(self._count) == _MOST_NODES:
                raise Error(f"with its functions inlined, it has more than {_MOST_NODES:,} nodes")
            key = (node.domain, node.op_type, node.overload) if self._functions else None
            if key and (function := self._functions.get(key)):
                yield from self._inlined(function, node, scope)
            else:
                yield self._node(node, scope)

    def _inlined(
        self, function: pb.FunctionProto, call: pb.NodeProto, scope: _Scope
    ) -> Iterator[Node]:
        given, label = scope.inputs(call), scope.label(call)
        if len(given) > len(function.input) or len(call.output) > len(function.output):
            raise Error(f"node {label} has more inputs or outputs than function {function.name}")
        arguments = dict(scope.attributes(call))
        inner = scope.inner(
            opset=own_opset(function.opset_import) or scope.opset,
            names=dict(itertools.zip_longest(function.input, given, fillvalue="")),
            outer=None,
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

    def _node(self, node: pb.NodeProto, scope: _Scope) -> Node:
        op = str(node.op_type) if node.domain in OWN_DOMAINS else f"{node.domain}.{node.op_type}"
        inputs, label = scope.inputs(node), scope.label(node)
        attributes = {}
        for name, (attribute, origin) in scope.attributes(node).items() if node.attribute else ():
            if not attribute.type:
                raise Error(f"attribute {name} of node {label} has no type")
            if op == "Cast" and name == "to":
                attributes[name] = tensors.dtype(attribute.i)
            elif name not in _IDLE_ATTRIBUTES or not (op in RULES or op in FOLDS):
                attributes[str(name)] = self._value(attribute, origin)
        outputs = [self._define(name, scope) for name in node.output[:]]
        return Node(op, label, inputs, outputs, attributes, scope.opset)

    def _value(self, attribute: pb.AttributeProto, scope: _Scope) -> Any:
        match _KINDS.get(attribute.type):
            case "INTS":
                return attribute.ints[:]
            case "INT":
                return attribute.i
            case "FLOAT":
                return attribute.f
            case "FLOATS":
                return attribute.floats[:]
            case "TENSOR":
                return tensors.read(attribute.t, self._store)
            case "GRAPH":
                return self.body(attribute.g, scope.inner(names={}, outer=scope))
            case "STRING":
                return attribute.s.decode(errors="replace")
            case "STRINGS":
                return [each.decode(errors="replace") for each in attribute.strings]
        return None  # No supported op takes the other kinds.


def read(
    graph: pb.GraphProto, functions: Iterable[pb.FunctionProto], opset: int, store: tensors.Store
) -> Body:
    return _Reader(graph, functions, store).body(graph, _Scope(opset))
