"""Convolutions and matrix products."""

import math

from tailfuse._core import Error
from tailfuse.frontend import sizes
from tailfuse.onnx import views
from tailfuse.onnx.builder import Builder, Value
from tailfuse.onnx.ops.table import require_one_of, rule
from tailfuse.onnx.ops.window import Ints, output_extents, spatial_axes


def _kernel(w: Value, kernel_shape: Ints) -> tuple[int, ...]:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise Error(f"kernel_shape is {kernel_shape}, but the weights have shape {list(w.shape)}")
    return w.shape[2:]


def _of_nothing(b: Builder, x: Value, channels: int, bias: Value | None, shape: list[int]) -> Value:
    """A convolution that has no products to sum."""
    if x.shape[1] != channels:
        raise Error(f"the input has {x.shape[1]} channels but the weights expect {channels}")
    if bias is None:
        return views.zeros(b, shape, x.dtype)
    return views.broadcast(b, b.by_channel(bias, x.ndim), shape)


@rule("Conv")
def conv(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    axes = spatial_axes(x.shape, _kernel(w, kernel_shape), auto_pad, strides, dilations, pads)
    if 0 in x.shape or 0 in w.shape:
        shape = [x.shape[0], w.shape[0], *output_extents(axes)]
        return _of_nothing(b, x, w.shape[1] * group, bias, shape)
    even = [min(axis.before, axis.after) if axis.has_fixed_padding else 0 for axis in axes]
    before = [axis.before - both for axis, both in zip(axes, even, strict=True)]
    after = [axis.after - both for axis, both in zip(axes, even, strict=True)]
    x = views.pad(b, x, before, after)
    steps = {"stride": [a.stride for a in axes], "dilation": [a.dilation for a in axes]}
    return b.apply("conv", x, w, bias, padding=even, groups=group, **steps)


@rule("ConvTranspose")
def conv_transpose(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    axes = spatial_axes(x.shape, _kernel(w, kernel_shape), auto_pad, strides, dilations, pads)
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = [axis.extent * axis.stride for axis in axes]
    padding, extra, before, after, extents = [], [], [], [], []
    for i, axis in enumerate(axes):
        added = output_padding[i] if output_padding else 0
        whole = (axis.extent - 1) * axis.stride + axis.span
        if output_shape:
            total = whole + added - output_shape[i - len(axes)]
            axis.share(max(total, 0), auto_pad)
            added -= min(total, 0)
        extents.append(max(whole + added - axis.before - axis.after, 0))
        # The engine crops both ends alike, and gives back less than a stride at the far one.
        far = axis.after - added
        padding.append(min(axis.before, max(far + axis.stride - 1, 0)))
        extra.append(min(max(padding[-1] - far, 0), axis.stride - 1))
        before.append(padding[-1] - axis.before)
        after.append(padding[-1] - extra[-1] - far)
    if 0 in x.shape or 0 in w.shape or not all(extents):
        return _of_nothing(b, x, w.shape[0], bias, [x.shape[0], w.shape[1] * group, *extents])
    grows = max(after) > 0  # What is added holds the bias too.
    y = b.apply(
        "conv_transpose",
        *(x, w, None if grows else bias),
        stride=[axis.stride for axis in axes],
        dilation=[axis.dilation for axis in axes],
        padding=padding,
        output_padding=extra,
        groups=group,
    )
    result = views.pad(b, y, before, after)
    if grows and bias is not None:
        return b.map("add", result, b.by_channel(bias, y.ndim))
    return result


@rule("CausalConvWithState", outputs=2)
def causal_conv(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Value]:
    """Depthwise. The state holds the inputs that the next call's first output will need."""
    require_one_of("activation", activation, "none", "silu", "swish")
    kept = (w.shape[2] - 1) * dilation
    if past is not None and past.shape[2] != kept:
        raise Error(f"its state has shape {list(past.shape)}, but must hold {kept} steps")
    whole = views.pad(b, x, [kept], [0]) if past is None else views.concat(b, [past, x], 2)
    y = conv(b, whole, w, bias, dilations=[dilation], group=w.shape[0]) if x.shape[2] else x
    state = views.select(b, whole, {2: sizes.Span(x.shape[2], kept)})
    return [y if activation == "none" else b.map("silu", y), state]


@rule("Gemm")
def gemm(
    b: Builder,
    x: Value,
    w: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    x, w = views.swap_last(b, x) if transA else x, w if transB else views.swap_last(b, w)
    if c is None or beta == 0:
        return b.scale(linear(b, x, w), alpha)
    if alpha == beta == 1 and c.shape[-1:] == w.shape[:1] == (c.size,):
        return linear(b, x, w, b.reshape(c, [c.size]))
    return b.map("add", b.scale(linear(b, x, w), alpha), b.scale(c, beta))


def linear(b: Builder, x: Value, w: Value, bias: Value | None = None) -> Value:
    if 0 not in w.shape or x.shape[-1:] != w.shape[1:]:
        return b.apply("linear", x, w, bias)
    shape = [*x.shape[:-1], w.shape[0]]
    return views.zeros(b, shape, x.dtype) if bias is None else views.broadcast(b, bias, shape)


def _batched_product(b: Builder, x: Value, y: Value) -> Value:
    batch = sizes.broadcast(x.shape[:-2], y.shape[:-2])
    groups, (rows, depth), columns = math.prod(batch), x.shape[-2:], y.shape[-1]
    if 0 in (*batch, rows, depth, columns):
        return views.zeros(b, [*batch, rows, columns], x.dtype)
    if not b.on_gpu:
        return b.apply("matmul", x, y)
    # A 1x1 convolution with a group for each matrix: x's rows are positions, and y the weights.
    x, y = (views.swap_last(b, views.broadcast(b, v, [*batch, *v.shape[-2:]])) for v in (x, y))
    x = b.reshape(x, [1, groups * depth, rows])
    product = b.apply("conv", x, b.reshape(y, [groups * columns, depth, 1]), groups=groups)
    return views.swap_last(b, b.reshape(product, [*batch, columns, rows]))


@rule("MatMul")
def matmul(b: Builder, x: Value, y: Value) -> Value:
    if not x.ndim or not y.ndim or x.shape[-1] != y.shape[-min(y.ndim, 2)]:
        raise Error(f"shapes {list(x.shape)} and {list(y.shape)} cannot be multiplied")
    if y.ndim == 1:
        return b.reshape(linear(b, x, b.reshape(y, [1, y.size])), x.shape[:-1])
    if y.ndim == 2:
        return linear(b, x, views.swap_last(b, y))
    if x.ndim == 1:
        return matmul(b, views.swap_last(b, y), x)
    if x.ndim == 2:
        return views.swap_last(b, linear(b, views.swap_last(b, y), x))
    return _batched_product(b, x, y)
