"""A model with another type in the place of bfloat16, for which ONNX Runtime has few kernels."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tailfuse._tensors import is_bfloat16
from tailfuse.onnx import kinds, proto
from tailfuse.onnx.kinds import DType
from tailfuse.onnx.model import Body, Input, Model, Node

_NAME_A_TYPE = ("dtype", "output_dtype", "output_datatype")  # Attributes, by its number.


def holds_bfloat16(value: Any) -> bool:
    """Whether it is that type, or an array or a port of it."""
    kind = value.dtype if isinstance(value, np.ndarray | Input) else value
    return isinstance(kind, np.dtype) and is_bfloat16(kind)


def _typed_by_number(node: Node) -> list[str]:
    return [name for name in _NAME_A_TYPE if node.attributes.get(name) == proto.BFLOAT16]


def has_bfloat16(model: Model) -> bool:
    nodes = list(model.body.walk())
    bodies = [model.body, *(each for node in nodes for each in node.branches)]
    values = [*model.inputs, *(x for node in nodes for x in node.attributes.values())]
    values += (x for body in bodies for x in body.constants.values())
    return any(map(holds_bfloat16, values)) or any(map(_typed_by_number, nodes))


def _value(value: Any, other: DType) -> Any:
    if isinstance(value, Body):
        return _body(value, other)
    if not holds_bfloat16(value):
        return value
    with np.errstate(over="ignore"):
        return value.astype(other) if isinstance(value, np.ndarray) else other


def _port(port: Input, other: DType) -> Input:
    return replace(port, dtype=_value(port.dtype, other))


def _nodes(node: Node, other: DType) -> Iterator[Node]:
    if node.op == "Cast" and holds_bfloat16(node.attributes.get("to")):  # It still rounds.
        rounded = [f"{name}, as rounded to bfloat16" for name in node.outputs]
        yield replace(node, outputs=rounded)
        node = replace(node, inputs=rounded)
    attributes = {name: _value(each, other) for name, each in node.attributes.items()}
    attributes.update(dict.fromkeys(_typed_by_number(node), kinds.number(other)))
    yield replace(node, attributes=attributes)


def _body(body: Body, other: DType) -> Body:
    return Body(
        [each for node in body.nodes for each in _nodes(node, other)],
        {name: _value(array, other) for name, array in body.constants.items()},
        body.outputs,
        [_port(port, other) for port in body.inputs],
        [_value(kind, other) for kind in body.output_kinds],
    )


def replaced(model: Model, other: DType) -> Model:
    inputs = [_port(port, other) for port in model.inputs]
    return replace(model, inputs=inputs, body=_body(model.body, other))
