"""Reductions, global pools and softmax."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tailfuse.onnx import views
from tailfuse.onnx.builder import Builder, Value
from tailfuse.onnx.ops.pointwise import power
from tailfuse.onnx.ops.table import rule

Step = Callable[[Builder, Value], Value]

_OF_NOTHING = {
    "sum": 0.0,
    "mean": math.nan,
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


def _same(b: Builder, x: Value) -> Value:
    return x


def _square(b: Builder, x: Value) -> Value:
    return b.map("mul", x, x)


def _reduction(
    steps: tuple[Step, str, Step],
    b: Builder,
    x: Value,
    axes: Any = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    before, op, after = steps
    chosen = views.resolve_all(views.ints(axes) or ([] if noop_with_empty_axes else None), x.ndim)
    return after(b, reduce(b, op, before(b, x), chosen, bool(keepdims)))


_REDUCTIONS: dict[str, tuple[Step, str, Step]] = {
    "ReduceL1": (lambda b, x: b.map("abs", x), "sum", _same),
    "ReduceL2": (_square, "sum", lambda b, x: b.map("sqrt", x)),
    "ReduceLogSum": (_same, "sum", lambda b, x: b.map("log", x)),
    "ReduceLogSumExp": (_same, "logsumexp", _same),
    "ReduceMax": (_same, "max", _same),
    "ReduceMean": (_same, "mean", _same),
    "ReduceMin": (_same, "min", _same),
    "ReduceSum": (_same, "sum", _same),
    "ReduceSumSquare": (_square, "sum", _same),
}
for _op, _steps in _REDUCTIONS.items():
    rule(_op, known=["axes"])(functools.partial(_reduction, _steps))


def lp_norm(b: Builder, x: Value, axes: list[int], p: float) -> Value:
    total = reduce(b, "sum", power(b, b.map("abs", x), np.array(p)), axes)
    return power(b, total, np.array(1 / p))


@rule("GlobalAveragePool")
def global_average_pool(b: Builder, x: Value) -> Value:
    return reduce(b, "mean", x, list(range(2, x.ndim)))


@rule("GlobalMaxPool")
def global_max_pool(b: Builder, x: Value) -> Value:
    return reduce(b, "max", x, list(range(2, x.ndim)))


@rule("GlobalLpPool")
def global_lp_pool(b: Builder, x: Value, *, p: int = 2) -> Value:
    return lp_norm(b, x, list(range(2, x.ndim)), p)


def _softmax(op: str, b: Builder, x: Value, *, axis: int | None = None) -> Value:
    if b.opset >= 13:
        return b.apply(op, x, axes=[-1 if axis is None else axis])
    first = views.resolve(1 if axis is None else axis, x.ndim)  # All from there on count as one.
    return b.apply(op, x, axes=list(range(first, x.ndim)))


rule("Softmax")(functools.partial(_softmax, "softmax"))
rule("LogSoftmax")(functools.partial(_softmax, "log_softmax"))
