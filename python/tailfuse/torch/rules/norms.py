"""Norms of activations and of weights."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tailfuse.frontend import recipes
from tailfuse.torch import strides
from tailfuse.torch.builder import Builder, Unsupported, Value
from tailfuse.torch.rules.table import Results, aten, rule
from tailfuse.torch.rules.views import cut


def normalised(
    op: str, b: Builder, x: Value, weight: Value | None, bias: Value | None, **named: Any
) -> Value:
    """An input of 16 bits may have float32 parameters."""
    wide, weight, bias = b.agreeing(x, weight, bias)
    if weight is not None or bias is None:
        return b.cast(b.apply(op, wide, weight, bias, **named), x.dtype)
    shift = bias if op == "layer_norm" else b.by_channel(bias, len(x.shape))
    return b.cast(b.apply("add", b.apply(op, wide, **named), shift), x.dtype)


def _statistics(
    b: Builder, x: Value, like: Value | None, eps: float, find: Callable[[str, Value], Value]
) -> Results:
    """The mean and the reciprocal deviation, which the engine shares with the norm itself."""
    dtype = torch.float32 if b.on_gpu else (like or x).dtype

    def mean() -> Value:
        return b.cast(find("mean", b.cast(x, torch.float32)), dtype)

    def rstd() -> Value:
        variance = find("variance", b.cast(x, torch.float32))
        return b.cast(b.map("rsqrt", b.map("add", variance, eps)), dtype)

    return (None, None) if 0 in x.shape else (mean, rstd)


@rule(aten.native_layer_norm.default)
def _layer_norm(
    b: Builder, x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> Results:
    axes = range(-len(shape), 0)
    y = normalised("layer_norm", b, x, weight, bias, axes=axes, eps=eps)
    return y, *_statistics(b, x, weight or bias, eps, partial(b.apply, axes=axes, keepdim=True))


@rule(aten._fused_rms_norm.default)
def _rms_norm(
    b: Builder, x: Value, shape: Sequence[int], weight: Value | None, eps: float | None
) -> Results:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    y = recipes.rms_norm(b, x, weight, range(-len(shape), 0), eps)
    return b.cast(y, x.dtype).contiguous(), None


@rule(aten.native_group_norm.default)
def _group_norm(
    b: Builder, x: Value, weight: Value | None, bias: Value | None, *rest: Any
) -> Results:
    *_, groups, eps = rest
    y = normalised("group_norm", b, x, weight, bias, groups=groups, eps=eps)
    y = y if b.on_gpu else y.with_strides(strides.same_format(y.shape, x.layout))

    def find(op: str, wide: Value) -> Value:
        by_channel = b.apply(f"group_{op}", wide, groups=groups)
        return b.reshape(cut(b, by_channel, 1, step=int(x.shape[1] // groups)), [-1, groups])

    return y, *_statistics(b, x, weight or bias, eps, find)


@rule(aten._native_batch_norm_legit.no_stats)
def _batch_norm_by_batch(b: Builder, x: Value, *rest: Any, like: Value | None = None) -> Results:
    weight, bias, _training, _momentum, eps = rest
    y = normalised("batch_norm", b, x, weight, bias, eps=eps)
    y = y.with_strides(strides.batch_norm(x.layout))
    find = partial(b.apply, axes=[0, *range(2, len(x.shape))])
    return y, *_statistics(b, x, like or weight or bias, eps, find)


@rule(aten._native_batch_norm_legit_no_training.default)
def _batch_norm_by_running(b: Builder, x: Value, *rest: Any) -> Results:
    weight, bias, mean, var, _momentum, eps = rest
    y = b.cast(recipes.batch_norm(b, x, weight, bias, mean, var, eps), x.dtype)
    return y.with_strides(strides.batch_norm(x.layout)), None, None


@rule(aten._native_batch_norm_legit_functional.default)
def _batch_norm_and_update(b: Builder, x: Value, *rest: Any) -> Results:
    weight, bias, mean, var, training, momentum, eps = rest
    if not training:
        same = b.apply("copy", mean), b.apply("copy", var)
        return *_batch_norm_by_running(b, x, weight, bias, mean, var, momentum, eps), *same
    axes = [0, *range(2, len(x.shape))]
    count = math.prod(x.shape[axis] for axis in axes)
    if count < 2:
        raise Unsupported("a channel has fewer than two values")

    def moved(running: Value, statistic: str, correction: float) -> Value:
        values, old = b.agreeing(x, running)
        batch = b.apply("mul", b.apply(statistic, values, axes=axes), momentum * correction)
        return b.cast(b.apply("add", batch, b.apply("mul", old, 1 - momentum)), running.dtype)

    updated = moved(mean, "mean", 1), moved(var, "variance", count / (count - 1))
    return *_batch_norm_by_batch(b, x, weight, bias, training, momentum, eps, like=mean), *updated


@rule(aten._weight_norm_interface.default)
def _weight_norm(b: Builder, v: Value, g: Value, dim: int = 0) -> Results:
    others = [axis for axis in range(len(v.shape)) if axis != dim]
    squares = b.apply("mul", v, v)
    norm = b.apply(
        "sqrt", b.apply("sum", squares, axes=others, keepdim=True) if others else squares
    )
    return b.apply("mul", v, b.apply("div", b.reshape(g, norm.shape), norm)), None
