"""Reductions, global pools and softmax."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tailfuse._core import Error
from tailfuse.frontend.sizes import Span
from tailfuse.onnx import kinds, views
from tailfuse.onnx.builder import LARGEST, Builder, Value
from tailfuse.onnx.ops.powers import power
from tailfuse.onnx.ops.table import each, rule

Step = Callable[[Builder, Value], Value]
Reduction = Callable[[Builder, Value, list[int], bool], Value]

SMALLEST = float(np.finfo(np.float32).tiny)
_OF_NOTHING = {
    "sum": 0.0,
    "prod": 1.0,
    "mean": 0.0,  # ONNX leaves it open, and this is ONNX Runtime's.
    "variance": math.nan,
    "max": -math.inf,
    "min": math.inf,
    "logsumexp": -math.inf,
}


def reduce(b: Builder, op: str, x: Value, axes: list[int], keepdim: bool = True) -> Value:
    if not axes:  # The engine would take that for all.
        return x
    if all(x.shape[axis] for axis in axes):
        return b.apply(op, x, axes=sorted(axes), keepdim=keepdim)
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdim or i not in axes]
    value = _OF_NOTHING[op]
    if x.dtype not in kinds.FLOATS and math.isinf(value):
        ends = (0, 1) if x.dtype == bool else (np.iinfo(x.dtype.str).min, np.iinfo(x.dtype.str).max)
        value = ends[value > 0]
    return np.full(shape, value, x.dtype)


def scaled_norm(b: Builder, x: Value, axes: list[int], p: float) -> tuple[Value, Value, Value]:
    """x / unit, its p-norm, and the unit: the largest element, so that no power leaves float32."""
    unit = b.map("clamp", reduce(b, "max", b.map("abs", x), axes), SMALLEST, LARGEST)
    scaled = b.map("div", x, unit)
    total = reduce(b, "sum", power(b, scaled if p == 2 else b.map("abs", scaled), p), axes)
    return scaled, power(b, total, 1 / p), unit


def _norm(p: float, b: Builder, x: Value, axes: list[int], keepdim: bool) -> Value:
    _, norm, unit = scaled_norm(b, x, axes, p)
    shape = [n for axis, n in enumerate(norm.shape) if keepdim or axis not in axes]
    return b.reshape(b.map("mul", norm, unit), shape)


def _same(b: Builder, x: Value) -> Value:
    return x


def _plain(op: str, before: Step = _same, after: Step = _same) -> Reduction:
    return lambda b, x, axes, keepdim: after(b, reduce(b, op, before(b, x), axes, keepdim))


def _reduction(
    reduction: Reduction,
    b: Builder,
    x: Value,
    axes: Any = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    chosen = views.resolve_set(axes, x.ndim) or ([] if noop_with_empty_axes else range(x.ndim))
    return reduction(b, x, list(chosen), bool(keepdims))


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceLogSum": _plain("sum", after=lambda b, x: b.map("log", x)),
    "ReduceLogSumExp": _plain("logsumexp"),
    "ReduceMean": _plain("mean"),
}
_OF_NUMBERS: dict[str, Reduction] = {
    "ReduceL1": _plain("sum", before=lambda b, x: b.map("abs", x)),
    "ReduceProd": _plain("prod"),
    "ReduceSum": _plain("sum"),
    "ReduceSumSquare": _plain("sum", before=lambda b, x: b.map("mul", x, x)),
}
_OF_ANY = {"ReduceMax": _plain("max"), "ReduceMin": _plain("min")}
each(_reduction, _REDUCTIONS, known=["axes"])
each(_reduction, {"ReduceL2": functools.partial(_norm, 2)}, known=["axes"], widens=True)
each(_reduction, _OF_NUMBERS, known=["axes"], types=kinds.NUMBERS)
each(_reduction, _OF_ANY, known=["axes"], types=kinds.ANY)


def _place_of(
    op: str, b: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    axes = [views.resolve(axis, x.ndim)]
    if not select_last_index:
        return b.apply(op, x, axes=axes, keepdim=bool(keepdims))
    from_the_end = b.apply(op, b.apply("flip", x, axes=axes), axes=axes, keepdim=bool(keepdims))
    return b.map("sub", views.size_as_data(b, x.shape[axis] - 1), from_the_end)


each(_place_of, {"ArgMax": "argmax", "ArgMin": "argmin"}, types=kinds.ANY, gives=[kinds.INT64])


def _running(
    op: str, b: Builder, x: Value, axis: Any, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    if np.size(axis) != 1:
        raise Error(f"it takes one axis, not {views.ints(axis)}")
    axis = views.resolve(views.ints(axis)[0], x.ndim)
    if 0 in x.shape:
        return x
    x = b.apply("flip", x, axes=[axis]) if reverse else x
    y: Value = b.apply(op, x, axes=[axis])
    if exclusive:
        before = [1, *[0] * (x.ndim - axis - 1)]
        y = views.pad(b, y, before, [0] * len(before), fill=int(op == "cumprod"))
        y = views.select(b, y, {axis: Span(0, x.shape[axis])})
    return b.apply("flip", y, axes=[axis]) if reverse else y


each(_running, {"CumSum": "cumsum", "CumProd": "cumprod"}, known=["axis"], types=kinds.NUMBERS)


def _global_pool(op: str, b: Builder, x: Value) -> Value:
    return reduce(b, op, x, list(range(2, x.ndim)))


each(_global_pool, {"GlobalAveragePool": "mean", "GlobalMaxPool": "max"})


@rule("GlobalLpPool", widens=True)
def global_lp_pool(b: Builder, x: Value, *, p: int = 2) -> Value:
    return _norm(p, b, x, list(range(2, x.ndim)), True)


def _softmax(op: str, b: Builder, x: Value, *, axis: int | None = None) -> Value:
    if b.opset >= 13:
        return b.apply(op, x, axes=[-1 if axis is None else axis])
    first = views.resolve(1 if axis is None else axis, x.ndim)  # All from there on count as one.
    return b.apply(op, x, axes=list(range(first, x.ndim)))


each(_softmax, {"Softmax": "softmax", "LogSoftmax": "log_softmax"})


@rule("Hardmax")
def hardmax(b: Builder, x: Value, *, axis: int | None = None) -> Value:
    if 0 in x.shape:
        return x
    is_early, rows = b.opset < 13, x
    axis = views.resolve((1 if is_early else -1) if axis is None else axis, x.ndim)
    if is_early:
        rows = b.reshape(x, [*x.shape[:axis], math.prod(x.shape[axis:])])
    places = views.positions(b, rows.shape[axis], rows.ndim - axis - 1)
    is_first = b.map("equal", b.apply("argmax", rows, axes=[axis], keepdim=True), places)
    return b.reshape(b.cast(is_first, x.dtype), x.shape)
