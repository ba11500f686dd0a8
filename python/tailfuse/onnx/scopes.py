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
from tailfuse.onnx import kinds, onnx_package, proto, tensors
from tailfuse.onnx.model import Array, Body, Input, Node
from tailfuse.onnx.ops import FOLDS, RULES

OWN_DOMAINS = ("", "ai.onnx")
UNTYPED = "of no type"
KNOWN_TO_ANY_ONNX = 21  # The newest opset of onnx 1.16, before which functions had no overloads.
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

_Arguments = Mapping[str, tuple[proto.Attribute, "_Scope"]]  # A graph reads its own scope.


def own_opset(imports: Iterable[proto.Opset]) -> int | None:
    opset = max((each.version for each in imports if each.domain in OWN_DOMAINS), default=None)
    if opset is None or opset <= KNOWN_TO_ANY_ONNX:
        return opset
    if opset > (newest := onnx_package.imported().defs.onnx_opset_version()):
        raise Error(f"it has opset {opset}, but onnx knows {newest}: pip install --upgrade onnx")
    return opset


@dataclass(eq=False, repr=False)
class _Scope:
    """The main graph, a branch, or one call of a function."""

    opset: int
    names: dict[str, str] = field(default_factory=dict)  # From the file's to the body's.
    constants: dict[str, Array] = field(default_factory=dict)  # The body's.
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

    def inputs(self, node: proto.Node) -> list[str]:
        try:
            found = list(map(self.find, node.input))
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

    def attributes(self, node: proto.Node) -> _Arguments:
        """One that refers to an attribute that the function was not given is left out."""
        return {
            each.name: self.arguments[each.ref_attr_name] if each.ref_attr_name else (each, self)
            for each in node.attribute
            if not each.ref_attr_name or each.ref_attr_name in self.arguments
        }

    def label(self, node: proto.Node) -> str:
        return f"{self.prefix}{node.name or next(iter(node.output), '')}"


def _held_tensor(node: proto.Node) -> proto.Tensor | None:
    """If the node is a plain Constant. Some exporters write each weight so."""
    if node.op_type != "Constant" or node.domain not in OWN_DOMAINS or node.input:
        return None
    if len(node.attribute) != 1 or len(node.output) != 1 or not node.output[0]:
        return None
    (value,) = node.attribute
    is_own = value.name == "value" and value.type == proto.A_TENSOR and not value.ref_attr_name
    return value.t if is_own else None


def _sparse(graph: proto.Graph) -> list[proto.SparseTensor]:
    return list(map(proto.SparseTensor.decode, graph.sparse_initializer))


def _sources(graph: proto.Graph) -> list[str]:
    weights = (*graph.initializer, *(each.values for each in _sparse(graph)))
    return [x.name for x in graph.input] + [x.name for x in weights]


def port(info: proto.ValueInfo) -> Input:
    """An input or an output, as the model declares it."""
    tensor = info.type.tensor_type
    dims = [
        dim.dim_value if dim.dim_value >= 0 else dim.dim_param.strip("?") or f"{info.name}_{axis}"
        for axis, dim in enumerate(tensor.shape.dim if tensor.shape else ())
    ]
    kind = kinds.of(info.type)
    return Input.of(info.name, UNTYPED if kind is None else kind, dims if tensor.shape else None)


class _Reader:
    def __init__(
        self, graph: proto.Graph, functions: Iterable[proto.Function], store: tensors.Store
    ) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in functions}
        self._store = store
        self._count = itertools.count()
        self._main = graph
        self._taken: set[str] = set()  # Filled once a function or a branch defines a name.

    def body(self, graph: proto.Graph, scope: _Scope) -> Body:
        sources = dict.fromkeys(_sources(graph))
        names = {name: self._define(name, scope) for name in sources}
        for each in graph.initializer:
            scope.constants[names[each.name]] = tensors.read(each, self._store)
        for sparse in _sparse(graph):
            scope.constants[names[sparse.values.name]] = tensors.dense(sparse, self._store)
        nodes = list(self._nodes(graph.node, scope))
        passed = [x for x in graph.input if names[x.name] not in scope.constants]
        inputs = [replace(port(x), name=names[x.name]) if scope.depth else port(x) for x in passed]
        outputs = [scope.output(each.name) for each in graph.output]
        return Body(
            nodes, scope.constants, outputs, inputs, [kinds.of(x.type) for x in graph.output]
        )

    def _define(self, name: str, scope: _Scope) -> str:
        """The main graph's values keep their names."""
        if not name:
            return ""
        if name in scope.names:
            raise Error(f"{scope.prefix}{name} is defined twice")
        own = name
        if scope.depth:
            if not self._taken:
                self._taken = set(_sources(self._main))
                self._taken.update(name for node in self._main.node for name in node.output)
            while own in self._taken:
                own = f"{name}_{len(self._taken)}" if own == name else f"{own}_"
            self._taken.add(own)
        scope.names[name] = own
        return own

    def _nodes(self, nodes: Iterable[proto.Node], scope: _Scope) -> Iterator[Node]:
        for node in nodes:
            if next(self._count) == _MOST_NODES:
                raise Error(f"with its functions inlined, it has more than {_MOST_NODES:,} nodes")
            key = (node.domain, node.op_type, node.overload) if self._functions else None
            if key and (function := self._functions.get(key)):
                yield from self._inlined(function, node, scope)
            elif tensor := _held_tensor(node):
                name = self._define(node.output[0], scope)
                scope.constants[name] = tensors.read(tensor, self._store)
            else:
                yield self._node(node, scope)

    def _inlined(self, function: proto.Function, call: proto.Node, scope: _Scope) -> Iterator[Node]:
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

    def _node(self, node: proto.Node, scope: _Scope) -> Node:
        op = node.op_type if node.domain in OWN_DOMAINS else f"{node.domain}.{node.op_type}"
        inputs, label = scope.inputs(node), scope.label(node)
        attributes: dict[str, Any] = {}
        idle = {}
        for name, (attribute, origin) in scope.attributes(node).items() if node.attribute else ():
            if not 0 < attribute.type <= proto.LAST_ATTRIBUTE_TYPE:
                raise Error(f"attribute {name} of node {label} has no type")
            if op == "Cast" and name == "to":
                attributes[name] = kinds.dtype(attribute.i)
            elif op == "Constant" and name == "sparse_value":
                sparse = proto.SparseTensor.decode(attribute.sparse_tensor)
                attributes["value"] = tensors.dense(sparse, self._store)
            elif name in _IDLE_ATTRIBUTES and (op in RULES or op in FOLDS):
                idle[name] = self._value(attribute, origin)
            else:
                attributes[name] = self._value(attribute, origin)
        outputs = [self._define(name, scope) for name in node.output]
        return Node(op, label, inputs, outputs, attributes, scope.opset, idle or None)

    def _value(self, attribute: proto.Attribute, scope: _Scope) -> Any:
        kind = attribute.type
        if kind == proto.INTS:
            return list(attribute.ints)
        if kind == proto.AN_INT:
            return attribute.i
        if kind == proto.A_FLOAT:
            return attribute.f
        if kind == proto.FLOATS:
            return np.frombuffer(attribute.floats, np.float32).tolist()
        if kind == proto.A_TENSOR:
            return tensors.read(attribute.t, self._store)
        if kind == proto.A_GRAPH:
            return self.body(
                attribute.g or proto.Graph(), scope.inner(names={}, constants={}, outer=scope)
            )
        if kind == proto.A_STRING:
            return attribute.s
        if kind == proto.A_TYPE:
            return attribute.tp
        return list(attribute.strings) if kind == proto.STRINGS else None  # No op takes the others.


def read(
    graph: proto.Graph, functions: Iterable[proto.Function], opset: int, store: tensors.Store
) -> Body:
    return _Reader(graph, functions, store).body(graph, _Scope(opset))
