"""Norms of activations and of weights."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tailfuse.frontend import recipes
from tailfuse.torch import strides
from tailfuse.torch.builder import Builder, Unsupported, Value
from tailfuse.torch.rules.table import Results, aten, rule


def normalised(
    op: str, b: Builder, x: Value, weight: Value | None, bias: Value | None, **named: Any
) -> Value:
    """An input of 16 bits may have float32 parameters."""
    wide, weight, bias = b.agreeing(x, weight, bias)
    if weight is not None or bias is None:
        return b.cast(b.apply(op, wide, weight, bias, **named), x.dtype)
    shift = bias if op == "layer_norm" else b.by_channel(bias, len(x.shape))
    return b.cast(b.apply("add", b.apply(op, wide, **named), shift), x.dtype)


@rule(aten.native_layer_norm.default)
def _layer_norm(
    b: Builder, x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> Results:
    return (
        normalised("layer_norm", b, x, weight, bias, axes=range(-len(shape), 0), eps=eps),
        None,
        None,
    )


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
    return (y if b.on_gpu else y.with_strides(strides.same_format(y.shape, x.layout))), None, None


@rule(aten._native_batch_norm_legit.no_stats)
def _batch_norm_by_batch(b: Builder, x: Value, *rest: Any) -> Results:
    weight, bias, _training, _momentum, eps = rest
    y = normalised("batch_norm", b, x, weight, bias, eps=eps)
    return y.with_strides(strides.batch_norm(x.layout)), None, None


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
    return *_batch_norm_by_batch(b, x, weight, bias, training, momentum, eps), *updated


@rule(aten._weight_norm_interface.default)
def _weight_norm(b: Builder, v: Value, g: Value, dim: int = 0) -> Results:
    others = [axis for axis in range(len(v.shape)) if axis != dim]
    squares = b.apply("mul", v, v)
    norm = b.apply(
        "sqrt", b.apply("sum", squares, axes=others, keepdim=True) if others else squares
    )
    return b.apply("mul", v, b.apply("div", b.reshape(g, norm.shape), norm)), None
