"""Pools. The engine's own are PyTorch's; ONNX's further forms are padded by hand."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tailfuse.onnx import kinds, views
from tailfuse.onnx.builder import Builder, Value, require_modest
from tailfuse.onnx.ops.powers import power
from tailfuse.onnx.ops.table import rule
from tailfuse.onnx.ops.window import Axis, Ints, output_extents, spatial_axes


class _Pool:
    def __init__(self, axes: Sequence[Axis], ceil_mode: int = 0) -> None:
        self.axes = axes
        self.ceil_mode = bool(ceil_mode)
        self.outputs = output_extents(axes, self.ceil_mode)
        self.steps = {"window": self.each("taps"), "stride": self.each("stride")}

    def each(self, field: str) -> list[int]:
        return [getattr(axis, field) for axis in self.axes]

    def as_pytorch(self) -> dict[str, Any] | None:
        """The attributes of the engine's pool with these windows, if it has one."""
        fits = (
            all(self.outputs) and all(self.each("extent")) and all(self.each("has_fixed_padding"))
        )
        if fits and all(a.before == a.after and 2 * a.before <= a.taps for a in self.axes):
            return {**self.steps, "padding": self.each("before"), "ceil_mode": self.ceil_mode}
        return None

    def nothing(self, x: Value) -> Value:
        """The result where there is no room for a window."""
        return np.empty([*x.shape[:2], *self.outputs], x.dtype)

    def padded(self, b: Builder, x: Value, fill: float) -> Value:
        """So that every window is whole."""
        pairs = zip(self.axes, self.outputs, strict=True)
        after = [max((n - 1) * a.stride + a.span - a.before - a.extent, 0) for a, n in pairs]
        return views.pad(b, x, self.each("before"), after, fill=fill)

    def mean_of_taps(self, b: Builder, x: Value) -> Value:
        """Those outside count as 0."""
        if not all(self.outputs):
            return self.nothing(x)
        x = self.padded(b, x, 0.0)
        if max(self.each("dilation")) == 1:
            return b.apply("avg_pool", x, **self.steps)
        taps = self.each("taps")
        w = views.broadcast(b, np.array(1 / math.prod(taps), np.float32), [1, 1, *taps])
        planes = b.reshape(x, [x.shape[0] * x.shape[1], 1, *x.shape[2:]])
        y = b.apply("conv", planes, w, stride=self.each("stride"), dilation=self.each("dilation"))
        return b.reshape(y, [*x.shape[:2], *self.outputs])

    def counted_share(self, with_padding: bool) -> Any:
        """Of each window's taps."""
        require_modest(self.outputs)
        shares = []
        for a, outputs in zip(self.axes, self.outputs, strict=True):
            low, high = (-a.before, a.extent + a.after) if with_padding else (0, a.extent)
            starts = np.arange(outputs) * a.stride - a.before
            below = [np.clip(-((starts - end) // a.dilation), 0, a.taps) for end in (low, high)]
            shares.append((below[1] - below[0]) / a.taps)
        return functools.reduce(np.multiply.outer, shares).astype(np.float32)


@rule("MaxPool", types=kinds.Types([*kinds.FLOATS, kinds.UINT8]))
def max_pool(
    b: Builder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    pool = _Pool(spatial_axes(x.shape, kernel_shape, auto_pad, strides, dilations, pads), ceil_mode)
    dtype, x = x.dtype, b.cast(x, kinds.FLOAT32) if x.dtype == kinds.UINT8 else x
    if attributes := pool.as_pytorch():
        y: Value = b.apply("max_pool", x, dilation=pool.each("dilation"), **attributes)
    elif not all(pool.outputs):
        y = pool.nothing(x)
    else:
        x = pool.padded(b, x, -math.inf if dtype in kinds.FLOATS else 0)
        y = b.apply("max_pool", x, dilation=pool.each("dilation"), **pool.steps)
    return b.cast(y, dtype)


@rule("AveragePool")
def average_pool(
    b: Builder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    pool = _Pool(spatial_axes(x.shape, kernel_shape, auto_pad, strides, dilations, pads), ceil_mode)
    is_dilated = max(pool.each("dilation")) > 1
    if (attributes := pool.as_pytorch()) and not is_dilated:
        return b.apply("avg_pool", x, count_include_pad=bool(count_include_pad), **attributes)
    mean = pool.mean_of_taps(b, b.widened(x))  # Its weights and shares are float32.
    # ONNX's tests count what ceil_mode adds; PyTorch does not.
    if not (count_include_pad and is_dilated):
        share = pool.counted_share(bool(count_include_pad))
        mean = mean if (share == 1).all() else b.map("div", mean, share)
    return b.cast(mean, x.dtype)


@rule("LpPool", widens=True)
def lp_pool(
    b: Builder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    pool = _Pool(spatial_axes(x.shape, kernel_shape, auto_pad, strides, dilations, pads), ceil_mode)
    mean = pool.mean_of_taps(b, power(b, b.map("abs", x), p))
    return power(b, b.scale(mean, math.prod(kernel_shape)), 1 / p)


@rule("LRN", widens=True)
def local_response_norm(
    b: Builder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    planes = [x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])]
    pads = [(size - 1) // 2, 0, size // 2, 0]
    pool = _Pool(spatial_axes(planes, [size, 1], "NOTSET", None, None, pads))
    mean = pool.mean_of_taps(b, b.reshape(b.map("mul", x, x), planes))
    base = b.map("add", b.scale(b.reshape(mean, x.shape), alpha), bias)
    return b.map("mul", x, power(b, base, -beta))
