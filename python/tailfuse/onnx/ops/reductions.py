"""Reductions, global pools and softmax."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tailfuse.onnx import views
from tailfuse.onnx.builder import LARGEST, Builder, Value
from tailfuse.onnx.ops.powers import power
from tailfuse.onnx.ops.table import each, rule

Step = Callable[[Builder, Value], Value]
Reduction = Callable[[Builder, Value, list[int], bool], Value]

SMALLEST = float(np.finfo(np.float32).tiny)
_OF_NOTHING = {
    "sum": 0.0,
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
    return np.full(shape, _OF_NOTHING[op], np.float32)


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
    "ReduceL1": _plain("sum", before=lambda b, x: b.map("abs", x)),
    "ReduceL2": functools.partial(_norm, 2),
    "ReduceLogSum": _plain("sum", after=lambda b, x: b.map("log", x)),
    "ReduceLogSumExp": _plain("logsumexp"),
    "ReduceMax": _plain("max"),
    "ReduceMean": _plain("mean"),
    "ReduceMin": _plain("min"),
    "ReduceSum": _plain("sum"),
    "ReduceSumSquare": _plain("sum", before=lambda b, x: b.map("mul", x, x)),
}
each(_reduction, _REDUCTIONS, known=["axes"])


def _global_pool(op: str, b: Builder, x: Value) -> Value:
    return reduce(b, op, x, list(range(2, x.ndim)))


each(_global_pool, {"GlobalAveragePool": "mean", "GlobalMaxPool": "max"})


@rule("GlobalLpPool")
def global_lp_pool(b: Builder, x: Value, *, p: int = 2) -> Value:
    return _norm(p, b, x, list(range(2, x.ndim)), True)


def _softmax(op: str, b: Builder, x: Value, *, axis: int | None = None) -> Value:
    if b.opset >= 13:
        return b.apply(op, x, axes=[-1 if axis is None else axis])
    first = views.resolve(1 if axis is None else axis, x.ndim)  # All from there on count as one.
    return b.apply(op, x, axes=list(range(first, x.ndim)))


each(_softmax, {"Softmax": "softmax", "LogSoftmax": "log_softmax"})
