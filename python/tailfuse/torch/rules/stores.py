"""What an assignment to a part of a tensor becomes: a copy of the whole, with that part new."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tailfuse.frontend.sizes import Span
from tailfuse.torch.builder import Builder, Operand, Unsupported, Value
from tailfuse.torch.rules.indexing import Indexed
from tailfuse.torch.rules.logic import masked_fill
from tailfuse.torch.rules.table import STORES, AnyRule, aten, loose
from tailfuse.torch.rules.views import cut, unsqueeze


def _store(*targets: Any) -> Callable[[AnyRule], AnyRule]:
    STORES.update(targets)
    return loose(*targets)


@_store(aten.index_put.default)
def _index_put(
    b: Builder, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    *skipped, last = indices
    is_mask = last is not None and last.dtype == torch.bool and not any(skipped)
    if last is not None and is_mask and not values.shape and not accumulate:
        trailing = len(x.shape) - len(skipped) - len(last.shape)
        return masked_fill(b, x, b.reshape(last, [*last.shape, *[1] * trailing]), values)
    x, ids, first, order = Indexed.of(b, x, indices)
    y = b.apply("index_put", x, b.cast(values, x.dtype), *ids, axes=[first], accumulate=accumulate)
    return b.permute(y, [order.index(axis) for axis in range(len(order))]) if order else y


def _from_zero(b: Builder, ids: Value, extent: int) -> Value:
    """The same indices, after a look-up that refuses negative ones."""
    return b.reshape(b.apply("embedding", b.reshape(b.arange(extent), [extent, 1]), ids), ids.shape)


def _along(b: Builder, x: Value, dim: int, ids: Value, values: Value, *, adds: bool) -> Value:
    ids = ids if ids.shape else b.reshape(ids, [1])
    return b.apply("index_put", x, values, ids, axes=[dim], accumulate=adds)


def _extent(x: Value, dim: int) -> int:
    if not x.shape:
        raise Unsupported("it stores into a scalar")
    return x.shape[dim]


@_store(aten.index_copy.default)
def _index_copy(b: Builder, x: Value, dim: int, ids: Value, source: Value) -> Value:
    return _along(b, x, dim, _from_zero(b, ids, _extent(x, dim)), source, adds=False)


@_store(aten.index_add.default)
def _index_add(
    b: Builder, x: Value, dim: int, ids: Value, source: Value, alpha: float = 1
) -> Value:
    return _along(b, x, dim, _from_zero(b, ids, _extent(x, dim)), b.scale(source, alpha), adds=True)


@_store(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(b: Builder, x: Value, dim: int, ids: Value, value: Operand) -> Value:
    return _along(b, x, dim, ids, b.tensor(value, x.dtype), adds=False)


@_store(aten.scatter.src, aten.scatter.value)
def _scatter(
    b: Builder, x: Value, dim: int, ids: Value, source: Operand, accumulate: bool = False
) -> Value:
    chosen, rank = _from_zero(b, ids, _extent(x, dim)), len(x.shape)
    places = [
        chosen if axis == dim % rank else b.reshape(b.arange(n), [n, *[1] * (rank - 1 - axis)])
        for axis, n in enumerate(ids.shape)
    ]
    values = b.tensor(source, x.dtype)
    for axis, extent in enumerate(ids.shape if values.shape else ()):
        values = cut(b, values, axis, 0, extent)
    return b.apply("index_put", x, values, *places, axes=[0], accumulate=accumulate)


@_store(aten.scatter_add.default)
def _scatter_add(b: Builder, x: Value, dim: int, ids: Value, source: Value) -> Value:
    return _scatter(b, x, dim, ids, source, accumulate=True)


@_store(aten.slice_scatter.default)
def slice_scatter(
    b: Builder,
    x: Value,
    source: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    source = b.cast(source, x.dtype)
    first, length, _ = Span.of(x.shape[dim], start, end, step)
    if step != 1:
        return _along(b, x, dim, b.arange(length, first, step), source, adds=False)
    parts = cut(b, x, dim, 0, first), source, cut(b, x, dim, first + length)
    return b.apply(
        "concat", *[part for part in parts if part is source or part.shape[dim]], axes=[dim]
    )


@_store(aten.select_scatter.default)
def select_scatter(b: Builder, x: Value, source: Value, dim: int, index: int) -> Value:
    first = index + x.shape[dim] if index < 0 else index
    return slice_scatter(b, x, unsqueeze(b, source, dim), dim, first, first + 1)
