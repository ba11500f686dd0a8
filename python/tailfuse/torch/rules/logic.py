"""Comparisons, logic, and choices by a mask."""

import math

import torch

from tailfuse.torch.builder import Builder, Operand, Value
from tailfuse.torch.rules.table import aten, each_loose, loose

_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_BITWISE = {
    **{op: op for op in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    **dict.fromkeys(["bitwise_left_shift", "__lshift__"], "shift_left"),
    **dict.fromkeys(["bitwise_right_shift", "__rshift__"], "shift_right"),
}
_OVERLOADS = "Tensor", "Scalar", "Tensor_Scalar", "Scalar_Tensor"


def _binary(op: str, b: Builder, x: Operand, y: Operand) -> Value:
    return b.map(op, x, y)


each_loose(
    _binary,
    {
        getattr(getattr(aten, name), overload): op
        for name, op in (_COMPARISONS | _BITWISE).items()
        for overload in _OVERLOADS
        if overload in getattr(aten, name).overloads()
    },
)


def _logical(op: str, b: Builder, *operands: Value) -> Value:
    return b.map(op, *(b.cast(x, torch.bool) for x in operands))


each_loose(
    _logical,
    {getattr(aten, f"logical_{n}").default: f"bitwise_{n}" for n in ("and", "or", "xor", "not")},
)


@loose(aten.isnan.default)
def _isnan(b: Builder, x: Value) -> Value:
    return b.map("not_equal", x, x)


@loose(aten.isinf.default)
def _isinf(b: Builder, x: Value) -> Value:
    return b.map("equal", b.map("abs", b.cast(x, torch.float32)), math.inf)


def _equals(infinity: float, b: Builder, x: Value) -> Value:
    return b.map("equal", x, infinity)


each_loose(_equals, {aten.isposinf.default: math.inf, aten.isneginf.default: -math.inf})


@loose(aten.where.self)
def _where(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    return b.where(condition, x, y)


@loose(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(b: Builder, x: Value, mask: Value, value: Operand) -> Value:
    return b.apply("where", mask, b.typed(value, x.dtype), x)


@loose(aten.nan_to_num.default)
def _nan_to_num(
    b: Builder,
    x: Value,
    nan: float | None = None,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Value:
    if not x.dtype.is_floating_point:
        return b.map("copy", x)
    largest = torch.finfo(x.dtype).max
    y = masked_fill(b, x, _isnan(b, x), nan or 0)
    y = masked_fill(b, y, _equals(math.inf, b, x), largest if posinf is None else posinf)
    return masked_fill(b, y, _equals(-math.inf, b, x), -largest if neginf is None else neginf)
