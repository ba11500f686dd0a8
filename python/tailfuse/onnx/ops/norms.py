"""Normalisations."""

from typing import Any

from tailfuse.frontend import recipes
from tailfuse.onnx import kinds, proto, views
from tailfuse.onnx.builder import Builder, Tensor, Value, number
from tailfuse.onnx.model import Node
from tailfuse.onnx.ops.reductions import SMALLEST, reduce, scaled_norm
from tailfuse.onnx.ops.table import rule


def _is_all(value: Value, wanted: float) -> bool:
    return not isinstance(value, Tensor) and bool((value == wanted).all())


@rule("BatchNormalization")
def batch_norm(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    spatial: int = 1,  # At 0 the statistics have more axes, which broadcast as they are.
    training_mode: int = 0,
) -> Value:
    dtype, operands = x.dtype, [x, weight, bias, mean, variance]
    if any(each.dtype != dtype for each in operands):
        operands = [b.cast(each, kinds.FLOAT32) for each in operands]
    elif dtype in kinds.OF_16_BITS:  # The engine derives the scale, so that it is not rounded.
        operands = list(map(b.tensor, operands))
    x, weight, bias, mean, variance = operands
    if training_mode or any(b.node.outputs[1:]):
        return b.cast(b.apply("batch_norm", x, weight, bias, eps=number(epsilon)), dtype)
    return b.cast(recipes.batch_norm(b, x, weight, bias, mean, variance, epsilon), dtype)


@rule("InstanceNormalization")
def instance_norm(
    b: Builder, x: Value, weight: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    affine = () if _is_all(weight, 1) and _is_all(bias, 0) else (weight, bias)
    return b.apply("instance_norm", x, *affine, eps=number(epsilon))


@rule("GroupNormalization")
def group_norm(
    b: Builder, x: Value, weight: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    def for_each_channel(values: Value) -> Value:
        if b.opset >= 21 or values.size != num_groups:  # Until then, there was one for each group.
            return values
        column = b.reshape(values, [num_groups, 1])
        spread = views.broadcast(b, column, [num_groups, x.shape[1] // num_groups])
        return b.reshape(spread, [spread.size])

    affine = map(for_each_channel, (weight, bias))
    return b.apply("group_norm", x, *affine, groups=num_groups, eps=number(epsilon))


def _stashed(node: Node) -> kinds.DType:
    return kinds.dtype((node.idle or {}).get("stash_type", proto.FLOAT))


@rule("LayerNormalization", outputs=3, gives=lambda node: [None, _stashed(node), _stashed(node)])
def layer_norm(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> list[Value]:
    axes = list(range(views.resolve(axis, x.ndim), x.ndim))
    y = b.map("mul", b.apply("layer_norm", x, axes=axes, eps=number(epsilon)), weight)
    y = y if bias is None else b.map("add", y, bias)
    if not any(b.node.outputs[1:]):
        return [y]
    x = b.widened(x)
    variance = b.map("add", reduce(b, "variance", x, axes), epsilon)
    statistics = [reduce(b, "mean", x, axes), b.map("rsqrt", variance)]
    stashed = _stashed(b.node)  # The engine may lack it, where nothing reads them.
    return [y, *(b.cast(each, stashed) if stashed in kinds.ANY else each for each in statistics)]


@rule("RMSNormalization", typed_by=1, widens=True)
def rms_norm(
    b: Builder, x: Value, weight: Value, *, axis: int = -1, epsilon: float = 1e-5
) -> Value:
    axes = list(range(views.resolve(axis, x.ndim), x.ndim))
    return (
        recipes.rms_norm(b, x, weight, axes, epsilon)
        if 0 not in x.shape
        else b.map("mul", x, weight)
    )


@rule("LpNormalization", widens=True)
def lp_normalization(b: Builder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    scaled, norm, _ = scaled_norm(b, x, [views.resolve(axis, x.ndim)], p)
    return b.map("div", scaled, b.map("maximum", norm, SMALLEST))  # Zeros stay zeros.


@rule("MeanVarianceNormalization", widens=True)
def mean_variance_norm(
    b: Builder, x: Value, *, axes: Any = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    chosen = views.resolve_all(views.ints(axes) or None, x.ndim)
    deviation = b.map("add", b.map("sqrt", reduce(b, "variance", x, chosen)), epsilon)
    return b.map("div", b.map("sub", x, reduce(b, "mean", x, chosen)), deviation)
