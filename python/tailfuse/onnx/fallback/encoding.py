"""A `Model` as ONNX's bytes again. Its large constants stay in their arrays."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tailfuse._core import Error
from tailfuse.onnx import kinds, onnx_package, proto, scopes
from tailfuse.onnx.model import Array, Body, Input, Model, Node
from tailfuse.onnx.proto import encode

_IR_VERSION = 10
_SMALL = 1 << 10  # Elements. Shape inference reads only the values that are in the bytes.
_SINGLE = {int: ("i", proto.AN_INT), float: ("f", proto.A_FLOAT), str: ("s", proto.A_STRING)}
_LISTED = {
    int: ("ints", proto.INTS),
    float: ("floats", proto.FLOATS),
    str: ("strings", proto.STRINGS),
}


def _opset(model: Model) -> int:
    """One that means the same for every node, and is old enough for ONNX Runtime if any is."""
    own = {(x.op, x.opset or model.opset) for x in model.body.walk() if "." not in x.op}
    versions = {version for _, version in own} or {scopes.KNOWN_TO_ANY_ONNX}
    if len(versions) == 1 and max(versions) <= scopes.KNOWN_TO_ANY_ONNX:
        return max(versions)
    defs = onnx_package.imported().defs
    since = {each: defs.get_schema(*each).since_version for each in own if defs.has(*each)}
    opset = max([*since.values(), min(*versions, scopes.KNOWN_TO_ANY_ONNX)])
    for (op, version), first in since.items():
        if defs.get_schema(op, opset).since_version != first:
            raise Error(f"its functions have {op} from opset {version} among ops of opset {opset}")
    return int(opset)


def _is_plain(array: Array) -> bool:
    return array.dtype.isbuiltin == 1 and not array.dtype.hasobject


def _tensor(name: str, array: Array, **data: Any) -> bytes:
    if not _is_plain(array):
        return bytes(
            onnx_package.imported().numpy_helper.from_array(array, name).SerializeToString()
        )
    head = {"name": name, "dims": array.shape, "data_type": kinds.number(array.dtype)}
    return encode(proto.Tensor, **head, **(data or {"raw_data": array.tobytes()}))


def _port(port: Input) -> bytes:
    if port.container == scopes.UNTYPED:
        return encode(proto.ValueInfo, name=port.name)
    dims = [
        encode(proto.Dimension, **{"dim_param" if isinstance(dim, str) else "dim_value": dim})
        for dim in port.dims or ()
    ]
    shape = {} if port.dims is None else {"shape": encode(proto.Shape, dim=dims)}
    return encode(proto.ValueInfo, name=port.name, type=kinds.encoded(port.kind, **shape))


class Encoded:
    def __init__(self, model: Model) -> None:
        self.weights: dict[str, Array] = {}  # The external data.
        self._taken = {*model.body.reads(), *(x for n in model.body.walk() for x in n.outputs)}
        self._count = itertools.count()
        # No name is used twice, so the main graph can hold the constants of its branches.
        bodies = [model.body, *(x for node in model.body.walk() for x in node.branches)]
        constants = [self._constant(*each) for body in bodies for each in body.constants.items()]
        graph = encode(
            proto.Graph,
            name="part",
            node=list(map(self._node, model.body.nodes)),
            initializer=constants,
            input=list(map(_port, model.inputs)),
            output=[encode(proto.ValueInfo, name=name) for name in model.body.outputs],
        )
        opsets = [("", _opset(model)), *model.domains]
        imports = [encode(proto.Opset, domain=domain, version=n) for domain, n in opsets]
        self.data = encode(proto.Model, ir_version=_IR_VERSION, opset_import=imports, graph=graph)

    def _constant(self, name: str, array: Array) -> bytes:
        if array.size <= _SMALL or not _is_plain(array):
            return _tensor(name, array)
        self.weights[name] = np.require(array, requirements=["C", "A"])
        place = encode(proto.Entry, key="location", value="memory")
        return _tensor(name, array, external_data=place, data_location=proto.EXTERNAL)

    def _fresh_name(self) -> str:
        return next(name for i in self._count if (name := f"result{i}") not in self._taken)

    def _branch(self, body: Body) -> bytes:
        """Each output must come from a node of its own, and not from outside."""
        nodes, outputs = list(body.nodes), []
        unused = {name for node in nodes for name in node.outputs}
        for name, kind in itertools.zip_longest(body.outputs, body.output_kinds):
            if name not in unused:
                nodes.append(Node("Identity", "", [name], [name := self._fresh_name()], {}))
            unused.discard(name)
            outputs.append(_port(Input.of(name, scopes.UNTYPED if kind is None else kind)))
        return encode(
            proto.Graph,
            name="branch",
            node=list(map(self._node, nodes)),
            input=list(map(_port, body.inputs)),
            output=outputs,
        )

    def _attributes(self, node: Node) -> Iterator[bytes]:
        for name, value in {**node.attributes, **(node.idle or {})}.items():
            if isinstance(value, np.dtype):
                value = kinds.number(value)
            if isinstance(value, Body):
                field, kind, value = "g", proto.A_GRAPH, self._branch(value)
            elif isinstance(value, np.ndarray):
                field, kind, value = "t", proto.A_TENSOR, _tensor("", value)
            elif isinstance(value, bytes):
                field, kind = "tp", proto.A_TYPE
            elif value is None:
                raise Error(f"attribute {name} of node {node.name} has a type that no op takes")
            elif not isinstance(value, list):
                field, kind = _SINGLE[type(value)]
            elif value:
                field, kind = _LISTED[type(value[0])]
            elif node.op == "Constant":
                field, kind = _LISTED[{"value_ints": int, "value_floats": float}.get(name, str)]
            else:  # An empty list counts as left out.
                continue
            yield encode(proto.Attribute, name=name, type=kind, **{field: value})

    def _node(self, node: Node) -> bytes:
        domain, _, op = node.op.rpartition(".")
        return encode(
            proto.Node,
            name=f"{node.name}#{next(self._count)}",  # An inlined function repeats its names.
            op_type=op,
            domain=domain,
            input=node.inputs,
            output=node.outputs,
            attribute=list(self._attributes(node)),
        )
