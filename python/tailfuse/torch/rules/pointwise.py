"""Arithmetic, activations and dropout."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tailfuse.frontend import recipes
from tailfuse.torch import dtypes, strides
from tailfuse.torch.builder import Builder, Mask, Operand, Unsupported, Value, as_one_op
from tailfuse.torch.rules.table import RULES, Results, aten, each, loose, rule
from tailfuse.torch.rules.views import expand

_UNARY = """abs atan bitwise_not cos erf exp expm1 hardsigmoid hardswish log log1p mish neg relu
    rsqrt sigmoid sign silu sin sqrt tan tanh"""
# The engine's ops that take an ATen op's arguments as they are. Its schema has the defaults.
_MAPS = {
    **{name: [getattr(aten, name).default] for name in _UNARY.split()},
    "div": [aten.div.Tensor, aten.div.Scalar],
    "floor_divide": [aten.floor_divide.default, aten.floor_divide.Scalar],
    "fmod": [aten.fmod.Tensor, aten.fmod.Scalar],
    "hardshrink": [aten.hardshrink.default],
    "leaky_relu": [aten.leaky_relu.default],
    "maximum": [aten.maximum.default, aten.clamp_min.default, aten.clamp_min.Tensor],
    "minimum": [aten.minimum.default, aten.clamp_max.default, aten.clamp_max.Tensor],
    "mul": [aten.mul.Tensor, aten.mul.Scalar],
    "pow": [aten.pow.Tensor_Tensor, aten.pow.Scalar],
    "remainder": [aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor],
    "softplus": [aten.softplus.default],
    "threshold": [aten.threshold.default],
}


def _map(op: str, target: Any, b: Builder, *given: Operand, **named: Operand) -> Value:
    rest = target._schema.arguments[len(given) :]
    return b.map(op, *given, *(named.get(x.name, x.default_value) for x in rest))


RULES.update({target: partial(_map, op, target) for op in _MAPS for target in _MAPS[op]})


@rule(aten._prelu_kernel.default)
def _prelu(b: Builder, x: Value, slopes: Value) -> Value:
    return b.apply("leaky_relu", x, slopes).with_strides(strides.preserved(x.layout))


def _add(op: str, b: Builder, x: Operand, y: Operand, alpha: float = 1) -> Value:
    if alpha == 1:
        return b.map(op, x, y)
    dtype = dtypes.common([x, y])
    addend = b.map("mul", b.tensor(y, dtype), bool(alpha) if dtype == torch.bool else alpha)
    return as_one_op(b.map(op, x, addend), x, y)


each(_add, {aten.add.Tensor: "add", aten.add.Scalar: "add"})
each(_add, {aten.sub.Tensor: "sub", aten.sub.Scalar: "sub"})


@rule(aten.rsub.Scalar, aten.rsub.Tensor)
def _rsub(b: Builder, x: Value, y: Operand, alpha: float = 1) -> Value:
    return _add("sub", b, y, x, alpha)


@rule(aten.reciprocal.default)
def _reciprocal(b: Builder, x: Value) -> Value:
    return as_one_op(b.map("div", 1, x), x)


@rule(aten.pow.Tensor_Scalar)
def _pow(b: Builder, x: Value, exponent: float) -> Value:
    x = b.cast(x, dtypes.common([x, exponent]))
    if exponent in (2, 3, 4, 0.5, -0.5):
        return recipes.power(b, x, exponent)
    if exponent in (-1, -2):
        return _reciprocal(b, recipes.power(b, x, -exponent))
    return b.map("copy", x) if exponent == 1 else b.map("pow", x, exponent)


def _rounded(op: str, b: Builder, x: Value) -> Value:
    return b.map(op if x.dtype.is_floating_point else "copy", x)


each(_rounded, {getattr(aten, op).default: op for op in ("floor", "ceil", "round", "trunc")})


@rule(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(b: Builder, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    return b.map(f"{rounding_mode}_divide" if rounding_mode else "div", x, y)


@rule(aten.clone.default, aten.lift_fresh_copy.default)
def clone(b: Builder, x: Value, memory_format: torch.memory_format | None = None) -> Value:
    y = b.apply("copy", x)
    if memory_format in (None, torch.preserve_format):
        return y.with_strides(strides.preserved(x.layout))
    is_plain = memory_format == torch.contiguous_format
    return y if is_plain else y.with_strides(strides.channels_last(y.shape))


@rule(aten.copy.default)
def _copy(b: Builder, x: Value, source: Operand, non_blocking: bool = False) -> Value:
    return clone(b, expand(b, b.tensor(source, x.dtype), x.shape).with_strides(x.layout.strides))


@loose(aten._to_copy.default)
def _to_copy(b: Builder, x: Value, dtype: torch.dtype | None = None, **named: Any) -> Value:
    if named.get("pin_memory"):
        raise Unsupported("its result is pinned")
    return clone(b, b.cast(x, dtype or x.dtype), named.get("memory_format"))


@rule(aten.repeat.default)
def _repeat(b: Builder, x: Value, repeats: Sequence[int]) -> Value:
    pairs = list(zip(repeats, (1,) * (len(repeats) - len(x.shape)) + x.shape, strict=True))
    spaced = b.reshape(x, [n for _, size in pairs for n in (1, size)])
    tiled = b.apply("broadcast", spaced, shape=[n for pair in pairs for n in pair])
    return b.reshape(tiled, [math.prod(pair) for pair in pairs])


@rule(aten.clamp.default, aten.clamp.Tensor)
def _clamp(b: Builder, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    if min is None:
        return b.map("copy", x) if max is None else b.map("minimum", x, max)
    return b.map("maximum", x, min) if max is None else b.map("clamp", x, min, max)


@rule(aten.hardtanh.default)
def _hardtanh(b: Builder, x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    limits = b.typed(min_val, x.dtype), b.typed(max_val, x.dtype)
    return b.apply("clamp", x, *limits).with_strides(strides.preserved(x.layout))


@rule(aten.gelu.default)
def _gelu(b: Builder, x: Value, approximate: str = "none") -> Value:
    return b.map("gelu_tanh" if approximate == "tanh" else "gelu", x)


@rule(aten.elu.default)
def _elu(b: Builder, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    if input_scale <= 0:
        raise Unsupported("input_scale is not positive")
    y = b.map("elu", b.scale(x, input_scale), alpha * input_scale)
    return as_one_op(b.scale(y, scale / input_scale), x)


@rule(aten.celu.default)
def _celu(b: Builder, x: Value, alpha: float = 1) -> Value:
    return _elu(b, x, alpha, 1, 1 / alpha)


@rule(aten.softshrink.default)
def _softshrink(b: Builder, x: Value, lambd: float = 0.5) -> Value:
    return b.map("sub", x, b.map("clamp", x, -lambd, lambd))


@rule(aten.log_sigmoid_forward.default)
def _log_sigmoid(b: Builder, x: Value) -> Results:
    y = b.map("softplus", x, -1, 20)
    return (y if b.on_gpu else y.contiguous()), None


@rule(aten.rrelu_with_noise_functional.default)
def _rrelu(
    b: Builder,
    x: Value,
    noise: Value,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
) -> Results:
    if training:
        raise Unsupported("it draws its slopes in training mode")
    y = b.map("leaky_relu", x, (lower + upper) / 2)
    return y.contiguous(), None


@rule(aten.native_dropout.default)
def _dropout(b: Builder, x: Value, p: float, train: bool | None) -> tuple[Value, Mask]:
    if train is False or not 0 < p < 1:
        raise Unsupported("it draws no mask")
    mask = b.draw_mask(x, 1 - p)
    y = b.apply("mul", x, b.apply("mul", mask.value, 1 / (1 - p)))
    return as_one_op(y, x, mask.value), mask
