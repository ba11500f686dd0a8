"""Powers, with the special values of C's pow."""

import math
from typing import Any

import numpy as np

from tailfuse.frontend import recipes
from tailfuse.onnx import views
from tailfuse.onnx.builder import Builder, Tensor, Value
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


@rule("Pow", known=["exponent"])
def power(b: Builder, x: Value, exponent: Any, *, axis: int | None = None) -> Value:
    """exp(exponent * log |x|), with the sign of x where the exponent is odd."""
    exponent = views.lined_up(b, np.asarray(exponent), x.ndim, axis)
    is_scalar = exponent.size == 1 and exponent.ndim <= x.ndim
    if is_scalar and (result := _without_logarithm(b, x, exponent.item())) is not None:
        return result
    odd, whole = exponent % 2 == 1, (exponent % 1 == 0) | np.isinf(exponent)

    def signs(negative: Any) -> Value:
        return np.where(negative, np.float32(-1), np.float32(1))

    base = b.map("abs", x) if whole.all() else _for_fractions(b, x)
    if whole.any() and not whole.all():
        base = b.map("leaky_relu", base, signs(whole))
    logarithm = b.map("log", base)
    product = b.map("mul", logarithm, factor := exponent.astype(np.float32))
    # threshold(a, limit, value) chooses: the value where a <= limit, and otherwise a.
    if not np.isfinite(factor).all():  # Any power of 1 is 1.
        product = b.map("threshold", b.map("neg", b.map("abs", logarithm)), -1e-30, product)
    result = b.map("exp", product)
    if odd.any():
        sign = b.map("clamp", b.map("add", x, b.map("div", 1, x)), -1, 1)  # That of -0 too.
        result = b.map("mul", result, sign if odd.all() else b.map("maximum", sign, signs(odd)))
    if (exponent == 0).any():  # Even NaN to the power of 0 is 1.
        result = b.map("threshold", signs(exponent != 0), 0, result)
    return result
