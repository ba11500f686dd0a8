"""Reductions and softmax."""

import math
from collections.abc import Sequence
from typing import Any

from tailfuse.torch.builder import Builder, Unsupported, Value
from tailfuse.torch.rules.table import Results, aten, each, rule


def _reduce(
    op: str,
    b: Builder,
    x: Value,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: object = None,
) -> Value:
    return b.apply(op, x, axes=dim or [], keepdim=keepdim)  # The result is known to be float32.


each(_reduce, {aten.sum.default: "sum", aten.sum.dim_IntList: "sum"})
each(_reduce, {aten.mean.default: "mean", aten.mean.dim: "mean"})
each(_reduce, {aten.max.default: "max", aten.amax.default: "max"})
each(_reduce, {aten.min.default: "min", aten.amin.default: "min"})
each(_reduce, {aten.logsumexp.default: "logsumexp"})


@rule(aten.var.correction)
def _var(
    b: Builder,
    x: Value,
    dim: Sequence[int] | None = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> Value:
    variance = _reduce("variance", b, x, dim, keepdim)
    count = math.prod(x.shape) // max(math.prod(variance.shape), 1)
    freedom = count - (1 if correction is None else correction)
    if freedom <= 0:
        raise Unsupported("it has no degrees of freedom")
    return b.scale(variance, count / freedom)


@rule(aten.std.correction)
def _std(b: Builder, *args: Any, **named: Any) -> Value:
    return b.map("sqrt", _var(b, *args, **named))


@rule(aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim)
def _norm(b: Builder, x: Value, order: float | None = 2, *args: Any, **named: Any) -> Value:
    if order in (2, None):
        return b.map("sqrt", _reduce("sum", b, b.map("mul", x, x), *args, **named))
    if order not in (1, math.inf):
        raise Unsupported(f"its order is {order}, not 1, 2 or infinity")
    return _reduce("sum" if order == 1 else "max", b, b.map("abs", x), *args, **named)


def _extreme(op: str, b: Builder, x: Value, dim: int, keepdim: bool = False) -> Results:
    return _reduce(op, b, x, [dim], keepdim), None


each(_extreme, {aten.max.dim: "max", aten.min.dim: "min"})


def _softmax(op: str, b: Builder, x: Value, dim: int, half_to_float: bool) -> Value:
    return b.apply(op, x, axes=[dim])


each(_softmax, {aten._softmax.default: "softmax", aten._log_softmax.default: "log_softmax"})
