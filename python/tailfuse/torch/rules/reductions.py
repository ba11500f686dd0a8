"""Reductions, cumulative sums and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tailfuse.torch import dtypes
from tailfuse.torch.builder import Builder, Unsupported, Value
from tailfuse.torch.rules.table import Results, aten, each, each_loose, loose, rule


def _reduce(
    op: str,
    b: Builder,
    x: Value,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Value:
    if dtype is None and op not in ("max", "min"):
        dtype = dtypes.summed(x.dtype) if op in ("sum", "prod") else dtypes.floating(x.dtype)
    axes = [dim] if isinstance(dim, int) else dim or []
    return b.apply(op, b.cast(x, dtype or x.dtype), axes=axes, keepdim=keepdim)


each(_reduce, {aten.sum.default: "sum", aten.sum.dim_IntList: "sum"})
each(_reduce, {aten.mean.default: "mean", aten.mean.dim: "mean"})
each(_reduce, {aten.max.default: "max", aten.amax.default: "max"})
each(_reduce, {aten.min.default: "min", aten.amin.default: "min"})
each(_reduce, {aten.logsumexp.default: "logsumexp"})
each(_reduce, {aten.prod.default: "prod", aten.prod.dim_int: "prod"})


def _holds(
    op: str, b: Builder, x: Value, dim: int | Sequence[int] | None = None, keepdim: bool = False
) -> Value:
    truths = b.cast(x, torch.bool)
    y = b.apply("copy", truths) if dim in ([], ()) else _reduce(op, b, truths, dim, keepdim)
    return b.cast(y, torch.uint8) if x.dtype == torch.uint8 else y


each(_holds, dict.fromkeys([aten.any.default, aten.any.dim, aten.any.dims], "max"))
each(_holds, dict.fromkeys([aten.all.default, aten.all.dim, aten.all.dims], "min"))


def _position(
    op: str, b: Builder, x: Value, dim: int | None = None, keepdim: bool = False
) -> Value:
    if dim is not None and x.shape:
        return b.apply(op, x, axes=[dim], keepdim=keepdim)
    y = b.apply(op, b.reshape(x, [math.prod(x.shape)]), axes=[0])
    return b.reshape(y, [1] * len(x.shape)) if keepdim else y


each(_position, {aten.argmax.default: "argmax", aten.argmin.default: "argmin"})


def _scan(op: str, b: Builder, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    x = b.cast(x, dtype or dtypes.summed(x.dtype))
    return b.apply(op, x, axes=[dim]) if x.shape else b.apply("copy", x)


each_loose(_scan, {aten.cumsum.default: "cumsum", aten.cumprod.default: "cumprod"})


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


@rule(aten.var_mean.correction)
def _var_mean(b: Builder, x: Value, dim: Sequence[int] | None = None, **named: Any) -> Results:
    return _var(b, x, dim, **named), _reduce("mean", b, x, dim, named.get("keepdim", False))


@rule(aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim)
def _norm(b: Builder, x: Value, order: float | None = 2, *args: Any, **named: Any) -> Value:
    if order in (2, None):
        return b.map("sqrt", _reduce("sum", b, b.map("mul", x, x), *args, **named))
    if order not in (1, math.inf):
        raise Unsupported(f"its order is {order}, not 1, 2 or infinity")
    return _reduce("sum" if order == 1 else "max", b, b.map("abs", x), *args, **named)


def _extreme(op: str, b: Builder, x: Value, dim: int, keepdim: bool = False) -> Results:
    positions = None if b.on_gpu else _position(f"arg{op}", b, x, dim, keepdim)
    return _reduce(op, b, x, [dim], keepdim), positions


each(_extreme, {aten.max.dim: "max", aten.min.dim: "min"})


def _softmax(op: str, b: Builder, x: Value, dim: int, half_to_float: bool) -> Value:
    return b.apply(op, b.cast(x, torch.float32) if half_to_float else x, axes=[dim])


each(_softmax, {aten._softmax.default: "softmax", aten._log_softmax.default: "log_softmax"})


@loose(aten._safe_softmax.default)
def safe_softmax(b: Builder, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    """Attention's, which gives zeros where a whole row is masked."""
    x = b.cast(x, dtype or x.dtype)
    is_masked = b.apply("equal", b.apply("max", x, axes=[dim], keepdim=True), -math.inf)
    return b.apply("where", is_masked, 0.0, b.apply("softmax", x, axes=[dim]))
