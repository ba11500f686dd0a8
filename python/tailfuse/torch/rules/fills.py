"""Ops that make a tensor from numbers alone."""

import math
from functools import partial
from typing import Any

import torch

from tailfuse.torch import dtypes
from tailfuse.torch.builder import Builder, Operand, Unsupported, Value
from tailfuse.torch.rules.table import FILLS, LOOSE, RULES, Rule, aten, loose

_Type = torch.dtype | None


def _full(b: Builder, size: Any, fill: Operand, dtype: _Type = None) -> Value:
    return b.tensor(fill, dtype or dtypes.of_number(fill), size)


def _full_like(b: Builder, x: Value, fill: Operand, dtype: _Type = None) -> Value:
    return _full(b, x.shape, fill, dtype or x.dtype)


def _new_full(b: Builder, x: Value, size: Any, fill: Operand, dtype: _Type = None) -> Value:
    return _full(b, size, fill, dtype or x.dtype)


def _scalar(b: Builder, fill: Operand, dtype: _Type = None) -> Value:
    return _full(b, [], fill, dtype or torch.get_default_dtype())


def _arange(b: Builder, *limits: Any, dtype: _Type = None) -> Value:
    start, end, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    dtype = dtype or dtypes.common(limits)
    if any(isinstance(x, float) and not x.is_integer() for x in limits):
        return _fractional_arange(b, start, end, step, dtype)
    start, end, step = (int(x) if isinstance(x, float) else x for x in (start, end, step))
    span = end - start if step > 0 else start - end
    return b.cast(b.arange((span + abs(int(step)) - 1) // abs(int(step)), start, step), dtype)


def _fractional_arange(
    b: Builder, start: float, end: float, step: float, dtype: torch.dtype
) -> Value:
    """Eager sums in float64, so the engine only takes those that float32 gets exactly."""
    count = math.ceil((end - start) / step)
    unit = max(float(x).as_integer_ratio()[1] for x in (start, step))
    if not dtype.is_floating_point or max(abs(start), abs(end)) * unit > 1 << 24:
        raise Unsupported("its steps are not exact in float32")
    units = b.arange(count, int(start * unit), int(step * unit))
    return b.cast(b.map("mul", b.cast(units, torch.float32), 1 / unit), dtype)


def _eye(b: Builder, rows: int, columns: int | None = None, dtype: _Type = None) -> Value:
    down = b.reshape(b.arange(rows), [rows, 1])
    is_diagonal = b.map("equal", down, b.arange(rows if columns is None else columns))
    return b.cast(is_diagonal, dtype or torch.get_default_dtype())


def _made(make: Rule, b: Builder, *given: Any, dtype: _Type = None, **named: Any) -> Any:
    """Where the tensor lies is checked on the traced result."""
    if named.get("pin_memory"):
        raise Unsupported("its result is pinned")
    return make(b, *given, dtype=dtype)


_MAKERS: dict[Any, Rule] = {
    aten.full.default: _full,
    aten.full_like.default: _full_like,
    aten.new_full.default: _new_full,
    aten.scalar_tensor.default: _scalar,
    **dict.fromkeys([aten.arange.default, aten.arange.start, aten.arange.start_step], _arange),
    **dict.fromkeys([aten.eye.default, aten.eye.m], _eye),
}
for _word, _fill in (("zeros", 0.0), ("ones", 1.0)):
    _MAKERS[getattr(aten, _word).default] = partial(_full, fill=_fill)
    _MAKERS[getattr(aten, f"{_word}_like").default] = partial(_full_like, fill=_fill)
    _MAKERS[getattr(aten, f"new_{_word}").default] = partial(_new_full, fill=_fill)
RULES.update({target: partial(_made, make) for target, make in _MAKERS.items()})
FILLS.update(_MAKERS)
LOOSE.update(_MAKERS)


@loose(aten.fill.Scalar, aten.fill.Tensor, aten.zero.default)
def _refill(b: Builder, x: Value, value: Operand = 0) -> Value:
    return b.tensor(value, x.dtype, x.shape)
