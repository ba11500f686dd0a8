"""Comparisons, logic and bits."""

import math

from tailfuse.onnx import kinds
from tailfuse.onnx.builder import Builder, Value
from tailfuse.onnx.ops.pointwise import binary, unary
from tailfuse.onnx.ops.table import each, require_one_of, rule

_COMPARISONS = {
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
}
each(binary, _COMPARISONS, types=kinds.ANY, gives=[kinds.BOOL])
for prefix, types in (("", kinds.Types([kinds.BOOL])), ("Bitwise", kinds.INTEGERS)):
    each(binary, {prefix + op: f"bitwise_{op.lower()}" for op in ("And", "Or", "Xor")}, types=types)
    each(unary, {f"{prefix}Not": "bitwise_not"}, types=types)


@rule("BitShift", types=kinds.INTEGERS)
def bit_shift(b: Builder, x: Value, y: Value, *, direction: str) -> Value:
    require_one_of("direction", direction, "LEFT", "RIGHT")
    return b.map(f"shift_{direction.lower()}", x, y)


@rule("Where", types=kinds.ANY, typed_by=1)
def where(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    return b.map("where", condition, x, y)


@rule("IsNaN", gives=[kinds.BOOL])
def is_nan(b: Builder, x: Value) -> Value:
    return b.map("not_equal", x, x)


@rule("IsInf", gives=[kinds.BOOL])
def is_inf(b: Builder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return b.map("equal", b.map("abs", x), math.inf)
    wanted = -math.inf if detect_negative else math.inf if detect_positive else math.nan
    return b.map("equal", x, wanted)
