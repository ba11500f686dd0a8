"""Powers, with the special values of C's pow."""

import math
from typing import Any

import numpy as np

from tailfuse._tensors import is_float
from tailfuse.frontend import recipes
from tailfuse.onnx import extents, kinds, views
from tailfuse.onnx.builder import Builder, Tensor, Value
from tailfuse.onnx.model import Unsupported
from tailfuse.onnx.ops.table import rule


def _has_no_sign(x: Value | float, depth: int = 4) -> bool:
    """Whether it is plainly a sum of squares or the like."""
    if not isinstance(x, Tensor):
        return not np.signbit(x).any()
    if x.op == "abs" or (x.op == "mul" and x.operands[0] is x.operands[1]):
        return True
    keeps = depth > 0 and x.op in ("add", "mul", "sum", "mean", "avg_pool", "reshape")
    return keeps and all(_has_no_sign(each, depth - 1) for each in x.operands)


def _for_fractions(b: Builder, x: Value) -> Value:
    """A fractional power of a negative number is NaN, but that of -inf is that of inf."""
    return x if _has_no_sign(x) else b.map("threshold", x, -math.inf, math.inf)


def _without_logarithm(b: Builder, x: Value, exponent: float) -> Value | None:
    if exponent == -1:
        return b.map("div", 1, x)
    if abs(exponent) == 0.5 and not _has_no_sign(x):
        x = b.map("hardshrink", _for_fractions(b, x), 0)  # A root would keep the sign of -0.
    return recipes.power(b, x, exponent) if exponent in (1, 2, 3, 4, 0.5, -0.5) else None


@rule("Pow", types=kinds.NUMBERS)
def power(b: Builder, x: Value, exponent: Any, *, axis: int | None = None) -> Value:
    if not isinstance(exponent, Tensor):
        exponent = np.asarray(exponent)
    exponent = views.lined_up(b, exponent, x.ndim, axis)
    is_known = not isinstance(exponent, Tensor)
    if x.dtype not in kinds.FLOATS:
        if is_float(exponent.dtype) and not (is_known and extents.is_whole(exponent)):
            raise Unsupported(f"the engine does not raise {x.dtype} to a {exponent.dtype} power")
    elif is_known and exponent.size == 1 and exponent.ndim <= x.ndim:
        value = exponent.item()
        if (result := _without_logarithm(b, x, value)) is not None:
            return result
        if value and math.isfinite(value) and _has_no_sign(x):  # It is far quicker than `pow`.
            return b.map("exp", b.map("mul", b.map("log", x), float(value)))
        if x.dtype in kinds.OF_16_BITS:
            return b.map("pow", x, float(value))
    if x.dtype in kinds.OF_16_BITS and exponent.dtype != x.dtype:  # It may not hold the exponent.
        return b.cast(power(b, b.widened(x), exponent), x.dtype)
    return b.map("pow", x, b.cast(exponent, x.dtype))
