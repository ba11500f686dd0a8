"""ONNX's other ops on known values, by the onnx package's own reference implementation.

The package is imported only when it is needed, as an unpickled model runs without it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tailfuse import _extras
from tailfuse._core import Error
from tailfuse._locks import importing
from tailfuse.onnx.builder import Tensor, require_modest
from tailfuse.onnx.model import Array, Node

_RANDOM = ("Bernoulli", "Multinomial", "Random")
_NOT_ON_TENSORS = ("ConcatFromSequence", "Optional", "Sequence", "SplitToSequence")
_IGNORE_ATTRIBUTES = ("GRU", "LSTM", "RNN")  # There the activations are always the defaults.


def _schema(node: Node) -> Any:
    with importing:
        import onnx

    try:
        return onnx.defs.get_schema(node.op, node.opset or onnx.defs.onnx_opset_version())
    except (onnx.defs.SchemaError, TypeError):
        return None


def has(node: Node) -> bool:
    if node.branches or node.op.startswith((*_RANDOM, *_NOT_ON_TENSORS, *_IGNORE_ATTRIBUTES)):
        return False
    return _schema(node) is not None


def mismatch(node: Node) -> str | None:
    unknown = [name for name in node.attributes if name not in _schema(node).attributes]
    return f"with attribute {unknown[0]}" if unknown else None


def _model(node: Node, given: Mapping[str, Array]) -> Any:
    """The node alone, in its op's newest version: for some ops the reference has no other."""
    from onnx import defs, helper, version_converter

    outputs = [name or f"{node.name}/{i}" for i, name in enumerate(node.outputs)]
    proto, schema = helper.make_node(node.op, node.inputs, outputs), _schema(node)
    for name, value in node.attributes.items():
        kind = schema.attributes[name].type.value
        proto.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    sources = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in given.items()
    ]
    ends = list(map(helper.make_empty_tensor_value_info, outputs))
    model = helper.make_model(
        helper.make_graph([proto], "known", sources, ends),
        opset_imports=[helper.make_opsetid("", schema.since_version)],
    )
    newest = defs.get_schema(node.op).since_version
    return (
        model
        if newest == schema.since_version
        else version_converter.convert_version(model, newest)
    )


def results(node: Node, inputs: Sequence[Any]) -> list[Array]:
    _extras.require("onnx", ["onnx"], "this op")
    given = {  # Of a tensor, only the shape is read.
        name: np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, Tensor) else x
        for name, x in zip(node.inputs, inputs, strict=True)
        if name
    }
    try:
        with importing:  # The evaluator and its ops import more as they go.
            from onnx.reference import ReferenceEvaluator

            found = list(map(np.asarray, ReferenceEvaluator(_model(node, given)).run(None, given)))
    except Exception as error:  # Its ops raise errors of every kind.
        raise Error(f"onnx cannot compute it: {error}") from error
    for each in found:
        require_modest(each.shape)
    return found
