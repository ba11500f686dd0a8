"""A rule's results where every input is known: the ops that it would give the engine, in NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tailfuse._core import Error
from tailfuse.bench import dense_reference
from tailfuse.onnx import emit
from tailfuse.onnx.builder import Builder, Tensor, Value, require_modest
from tailfuse.onnx.model import Array, Node
from tailfuse.onnx.ops.table import Rule

_LARGEST_EXACT = 2.0**53


class _Scratch(Builder):
    """Its graph is evaluated in float64, so params may have any type."""

    takes_any_type = True

    def apply(self, op: str, *operands: Value | float | None, **attributes: Any) -> Tensor:
        # In float64, 0.1 is less than a float32 that holds it.
        exact = [float(np.float32(x)) if isinstance(x, float) else x for x in operands]
        result = super().apply(op, *exact, **attributes)
        require_modest(result.shape)
        return result


def _as_type(values: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "iu" and values.dtype.kind == "f":
        if (np.abs(values) >= _LARGEST_EXACT).any():
            raise Error("its integers pass 2^53, and would not be exact")
        nearest = np.rint(values)  # A root of 25 must not be cut to 4.
        values = np.where(np.abs(values - nearest) < 1e-9, nearest, values).astype(np.int64)
    return values.astype(dtype, copy=False)


def results(rule: Rule, node: Node, opset: int, inputs: Sequence[Any]) -> list[Array]:
    """They have the type of the first input."""
    builder = _Scratch(opset)
    made = rule.apply(builder, node, inputs)[: len(node.outputs)]
    values: dict[str, Any] = {str(i): x for i, x in enumerate(made)}
    if computed := [name for name, x in values.items() if isinstance(x, Tensor)]:
        network = emit.pieces(builder, values, computed)[0].network
        found = dense_reference.evaluate(network.graph, list(network.weights.values()))
        values.update(zip(computed, found, strict=True))
    return [_as_type(x, inputs[0].dtype) for x in values.values()]
