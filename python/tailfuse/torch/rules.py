"""ATen ops in the engine's terms.

A rule takes a Builder and the op's own arguments. Where an op has several results, the rule
returns None for those that the engine does not make.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from tailfuse.torch import strides
from tailfuse.torch.builder import Builder, Mask, Operand, Unsupported, Value

aten = torch.ops.aten
Rule = Callable[..., Any]
Results = tuple[Value | None, ...]
_R = TypeVar("_R", bound=Rule)

RULES: dict[Any, Rule] = {}
# Ops that only rename memory. A region repeats them inside itself, and never writes their result.
VIEWS: set[Any] = set()


def _rule(*targets: Any) -> Callable[[_R], _R]:
    def register(rule: _R) -> _R:
        RULES.update(dict.fromkeys(targets, rule))
        return rule

    return register


def _each(rule: Rule, ops: dict[Any, Any]) -> None:
    """Register `rule` for each target, with that target's entry as its first argument."""
    RULES.update({target: partial(rule, op) for target, op in ops.items()})


# Views


def _reshape(target: Any, b: Builder, x: Value, *args: Any) -> Value:
    seen = target(x.layout.tensor(), *args)
    return b.reshape(x, seen.shape).with_strides(seen.stride())


_each(_reshape, dict.fromkeys((aten.view.default, aten._unsafe_view.default), torch.Tensor.reshape))
_each(
    _reshape,
    dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), torch.squeeze),
)
_each(_reshape, {aten.unsqueeze.default: torch.unsqueeze})


@_rule(aten.alias.default, aten.detach.default)
def _alias(b: Builder, x: Value) -> Value:
    return x


@_rule(aten.permute.default)
def _permute(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    return b.apply("permute", x, axes=dims).with_strides([x.layout.strides[dim] for dim in dims])


@_rule(aten.transpose.int, aten.t.default)
def _transpose(b: Builder, x: Value, dim0: int = 0, dim1: int = -1) -> Value:
    dims = list(range(len(x.shape)))
    if dims:
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return _permute(b, x, dims)


@_rule(aten.expand.default)
def _expand(b: Builder, x: Value, size: Sequence[int], implicit: bool = False) -> Value:
    seen = x.layout.tensor().expand(size)
    aligned = b.reshape(x, (1,) * (len(size) - len(x.shape)) + x.shape)
    return b.apply("broadcast", aligned, shape=seen.shape).with_strides(seen.stride())


VIEWS.update(RULES)


# Contractions


@_rule(aten.convolution.default)
def _convolution(b: Builder, x: Value, weight: Value, bias: Value | None, *geometry: Any) -> Value:
    stride, padding, dilation, transposed, output_padding, groups = geometry
    named = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        y = b.apply("conv_transpose", x, weight, bias, output_padding=output_padding, **named)
    else:
        y = b.apply("conv", x, weight, bias, **named)
    if b.on_gpu:
        return y.with_strides(strides.cudnn_convolution(y.shape, x.layout, weight.layout))
    return y.with_strides(strides.convolution(y.shape, x.layout, weight.layout, *geometry))


@_rule(aten.mm.default)
def _mm(b: Builder, x: Value, matrix: Value, bias: Value | None = None) -> Value:
    return b.apply("linear", x, _transpose(b, matrix), bias)


@_rule(aten.addmm.default)
def _addmm(
    b: Builder, addend: Value, x: Value, matrix: Value, beta: float = 1, alpha: float = 1
) -> Value:
    if alpha == 0:
        raise Unsupported("alpha is 0")
    if alpha == beta == 1 and addend.shape == matrix.shape[1:]:
        return _mm(b, x, matrix, addend)
    y = _scaled(b, _mm(b, x, matrix), alpha)
    return y if beta == 0 else b.apply("add", y, _scaled(b, addend, beta))


# Pointwise


def _plain(op: str, b: Builder, *operands: Operand) -> Value:
    return b.map(op, *operands)


_SAME_NAME = (
    "abs exp hardsigmoid hardswish log maximum minimum mish neg relu rsqrt sigmoid silu sqrt tanh"
    " threshold"
)
_each(_plain, {getattr(aten, name).default: name for name in _SAME_NAME.split()})
_each(_plain, {aten.mul.Tensor: "mul", aten.mul.Scalar: "mul"})
_each(_plain, {aten.div.Tensor: "div", aten.div.Scalar: "div"})
_each(_plain, {aten.clamp_min.default: "maximum", aten.clamp_min.Tensor: "maximum"})
_each(_plain, {aten.clamp_max.default: "minimum", aten.clamp_max.Tensor: "minimum"})
_each(_plain, {aten._prelu_kernel.default: "leaky_relu"})


def _scaled(b: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else b.map("mul", x, factor)


def _add(op: str, b: Builder, x: Operand, y: Operand, alpha: float = 1) -> Value:
    return b.map(op, x, _scaled(b, y, alpha) if isinstance(y, Value) else y * alpha)


_each(_add, {aten.add.Tensor: "add", aten.add.Scalar: "add"})
_each(_add, {aten.sub.Tensor: "sub", aten.sub.Scalar: "sub"})


@_rule(aten.rsub.Scalar, aten.rsub.Tensor)
def _rsub(b: Builder, x: Value, y: Operand, alpha: float = 1) -> Value:
    return _add("sub", b, y, x, alpha)


@_rule(aten.reciprocal.default)
def _reciprocal(b: Builder, x: Value) -> Value:
    return b.map("div", 1, x)


@_rule(aten.pow.Tensor_Scalar)
def _pow(b: Builder, x: Value, exponent: float) -> Value:
    if exponent in (0.5, -0.5):
        return b.map("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent not in (2, 3):
        raise Unsupported(f"the exponent is {exponent}, not 2, 3, 0.5 or -0.5")
    square = b.map("mul", x, x)
    return square if exponent == 2 else b.map("mul", square, x)


@_rule(aten.clone.default, aten.lift_fresh_copy.default)
def _clone(b: Builder, x: Value, memory_format: torch.memory_format | None = None) -> Value:
    like = torch.empty_like(x.layout.tensor(), memory_format=memory_format or torch.preserve_format)
    return b.apply("copy", x).with_strides(like.stride())


@_rule(aten.copy.default)
def _copy(b: Builder, x: Value, source: Value, non_blocking: bool = False) -> Value:
    return _clone(b, _expand(b, source, x.shape).with_strides(x.layout.strides))


@_rule(aten.repeat.default)
def _repeat(b: Builder, x: Value, repeats: Sequence[int]) -> Value:
    pairs = list(zip(repeats, (1,) * (len(repeats) - len(x.shape)) + x.shape, strict=True))
    spaced = b.reshape(x, [n for _, size in pairs for n in (1, size)])
    tiled = b.apply("broadcast", spaced, shape=[n for pair in pairs for n in pair])
    return b.reshape(tiled, [math.prod(pair) for pair in pairs])


@_rule(aten.clamp.default, aten.clamp.Tensor)
def _clamp(b: Builder, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    if min is None:
        return b.map("minimum", x, math.inf if max is None else max)
    return b.map("maximum", x, min) if max is None else b.map("clamp", x, min, max)


@_rule(aten.hardtanh.default)
def _hardtanh(b: Builder, x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    return b.map("clamp", x, min_val, max_val)


@_rule(aten.leaky_relu.default)
def _leaky_relu(b: Builder, x: Value, negative_slope: float = 0.01) -> Value:
    return b.map("leaky_relu", x, negative_slope)


@_rule(aten.gelu.default)
def _gelu(b: Builder, x: Value, approximate: str = "none") -> Value:
    return b.map("gelu_tanh" if approximate == "tanh" else "gelu", x)


@_rule(aten.elu.default)
def _elu(b: Builder, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    if input_scale <= 0:
        raise Unsupported("input_scale is not positive")
    y = b.map("elu", _scaled(b, x, input_scale), alpha * input_scale)
    return _scaled(b, y, scale / input_scale)


@_rule(aten.celu.default)
def _celu(b: Builder, x: Value, alpha: float = 1) -> Value:
    return _elu(b, x, alpha, 1, 1 / alpha)


@_rule(aten.hardshrink.default)
def _hardshrink(b: Builder, x: Value, lambd: float = 0.5) -> Value:
    return b.map("hardshrink", x, lambd)


@_rule(aten.softshrink.default)
def _softshrink(b: Builder, x: Value, lambd: float = 0.5) -> Value:
    return b.map("sub", x, b.map("clamp", x, -lambd, lambd))


@_rule(aten.log_sigmoid_forward.default)
def _log_sigmoid(b: Builder, x: Value) -> Results:
    y = b.map("softplus", x, -1, 20)
    return (y if b.on_gpu else y.with_strides(strides.contiguous(y.shape))), None


@_rule(aten.rrelu_with_noise_functional.default)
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
    return y.with_strides(strides.contiguous(y.shape)), None


@_rule(aten.native_dropout.default)
def _dropout(b: Builder, x: Value, p: float, train: bool | None) -> tuple[Value, Mask]:
    if train is False or not 0 < p < 1:
        raise Unsupported("it draws no mask")
    mask = b.draw_mask(x.layout, 1 - p)
    return b.map("mul", x, b.map("mul", mask.value, 1 / (1 - p))), mask


@_rule(aten.softplus.default)
def _softplus(b: Builder, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return b.map("softplus", x, beta, threshold)


# Reductions


def _reduce(
    op: str,
    b: Builder,
    x: Value,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: object = None,
) -> Value:
    return b.apply(op, x, axes=dim or [], keepdim=keepdim)  # The result is known to be float32.


_each(_reduce, {aten.sum.default: "sum", aten.sum.dim_IntList: "sum"})
_each(_reduce, {aten.mean.default: "mean", aten.mean.dim: "mean"})
_each(_reduce, {aten.max.default: "max", aten.amax.default: "max"})
_each(_reduce, {aten.min.default: "min", aten.amin.default: "min"})
_each(_reduce, {aten.logsumexp.default: "logsumexp"})


@_rule(aten.var.correction)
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
    return _scaled(b, variance, count / freedom)


@_rule(aten.std.correction)
def _std(b: Builder, *args: Any, **named: Any) -> Value:
    return b.map("sqrt", _var(b, *args, **named))


def _extreme(op: str, b: Builder, x: Value, dim: int, keepdim: bool = False) -> Results:
    return _reduce(op, b, x, [dim], keepdim), None


_each(_extreme, {aten.max.dim: "max", aten.min.dim: "min"})


def _softmax(op: str, b: Builder, x: Value, dim: int, half_to_float: bool) -> Value:
    return b.apply(op, x, axes=[dim])


_each(_softmax, {aten._softmax.default: "softmax", aten._log_softmax.default: "log_softmax"})


# Pools


def _pool(op: str, rank: int, b: Builder, x: Value, **attributes: Any) -> Value:
    if len(attributes.get("window", ())) == 1:
        attributes["window"] = list(attributes["window"]) * rank
    y = b.apply(op, x, **attributes)
    keeps_format = len(x.shape) == rank + 2 and (rank == 2 or op.endswith("max_pool"))
    return y.with_strides(strides.same_format(y.shape, x.layout)) if keeps_format else y


def _max_pool(
    rank: int,
    b: Builder,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (),
    dilation: Sequence[int] = (),
    ceil_mode: bool = False,
) -> Results:
    named = {"stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    return _pool("max_pool", rank, b, x, window=kernel_size, **named), None


def _avg_pool(
    rank: int,
    b: Builder,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    if divisor_override is not None:
        raise Unsupported("it has a divisor_override")
    named = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    return _pool(
        "avg_pool", rank, b, x, window=kernel_size, count_include_pad=count_include_pad, **named
    )


_each(_max_pool, {aten.max_pool2d_with_indices.default: 2, aten.max_pool3d_with_indices.default: 3})
_each(_avg_pool, {aten.avg_pool2d.default: 2, aten.avg_pool3d.default: 3})


@_rule(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_avg_pool(b: Builder, x: Value, output_size: Sequence[int]) -> Value:
    return _pool("adaptive_avg_pool", len(output_size), b, x, shape=output_size)


@_rule(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max_pool(b: Builder, x: Value, output_size: Sequence[int]) -> Results:
    y = _pool("adaptive_max_pool", len(output_size), b, x, shape=output_size)
    return (y.with_strides(strides.contiguous(y.shape)) if len(output_size) == 3 else y), None


# Norms


def _per_channel(b: Builder, values: Value, like: Value) -> Value:
    return b.reshape(values, [-1] + [1] * (len(like.shape) - 2))


def _norm(
    op: str, b: Builder, x: Value, weight: Value | None, bias: Value | None, **named: Any
) -> Value:
    if weight is not None or bias is None:
        return b.apply(op, x, weight, bias, **named)
    return b.apply(
        "add", b.apply(op, x, **named), bias if op == "layer_norm" else _per_channel(b, bias, x)
    )


@_rule(aten.native_layer_norm.default)
def _layer_norm(
    b: Builder, x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> Results:
    return _norm("layer_norm", b, x, weight, bias, axes=range(-len(shape), 0), eps=eps), None, None


@_rule(aten._fused_rms_norm.default)
def _rms_norm(
    b: Builder, x: Value, shape: Sequence[int], weight: Value | None, eps: float | None
) -> Results:
    power = b.apply("mean", b.apply("mul", x, x), axes=range(-len(shape), 0), keepdim=True)
    padded = b.apply("add", power, torch.finfo(torch.float32).eps if eps is None else eps)
    y = b.apply("mul", x, b.apply("rsqrt", padded))
    return (y if weight is None else b.apply("mul", y, weight)), None


@_rule(aten.native_group_norm.default)
def _group_norm(
    b: Builder, x: Value, weight: Value | None, bias: Value | None, *rest: Any
) -> Results:
    *_, groups, eps = rest
    y = _norm("group_norm", b, x, weight, bias, groups=groups, eps=eps)
    return (y if b.on_gpu else y.with_strides(strides.same_format(y.shape, x.layout))), None, None


@_rule(aten._native_batch_norm_legit.no_stats)
def _batch_norm_by_batch(
    b: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    y = _norm("batch_norm", b, x, weight, bias, eps=eps)
    return y.with_strides(strides.batch_norm(x.layout)), None, None


@_rule(aten._native_batch_norm_legit_no_training.default)
def _batch_norm_by_running(
    b: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    var: Value,
    momentum: float,
    eps: float,
) -> Results:
    scale = b.apply("rsqrt", b.apply("add", var, eps))
    if weight is not None:
        scale = b.apply("mul", scale, weight)
    y = b.apply("mul", b.apply("sub", x, _per_channel(b, mean, x)), _per_channel(b, scale, x))
    if bias is not None:
        y = b.apply("add", y, _per_channel(b, bias, x))
    return y.with_strides(strides.batch_norm(x.layout)), None, None


@_rule(aten._native_batch_norm_legit_functional.default)
def _batch_norm_and_update(
    b: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    var: Value,
    *rest: Any,
) -> Results:
    training, momentum, eps = rest
    if not training:
        same = b.apply("copy", mean), b.apply("copy", var)
        return *_batch_norm_by_running(b, x, weight, bias, mean, var, momentum, eps), *same
    axes = [0, *range(2, len(x.shape))]
    count = math.prod(x.shape[axis] for axis in axes)
    if count < 2:
        raise Unsupported("a channel has fewer than two values")

    def moved(running: Value, statistic: str, correction: float) -> Value:
        batch = b.apply("mul", b.apply(statistic, x, axes=axes), momentum * correction)
        return b.apply("add", batch, b.apply("mul", running, 1 - momentum))

    updated = moved(mean, "mean", 1), moved(var, "variance", count / (count - 1))
    return *_batch_norm_by_batch(b, x, weight, bias, *rest), *updated
