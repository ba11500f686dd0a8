"""Ops that both front ends have, spelled with the engine's."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tailfuse import _core
from tailfuse.frontend.builder import BaseBuilder, V

_HARMLESS_SHIFT = 32  # Rounding x * scale, which then nearly cancels, costs under 4e-6.


def batch_norm(
    b: BaseBuilder[V], x: V, weight: V | None, bias: V | None, mean: V, variance: V, eps: float
) -> V:
    """By running statistics. Those that come as arrays are folded here, in float64."""
    spread = functools.partial(b.by_channel, rank=len(x.shape))
    given: Any = weight, bias, mean, variance
    if all(isinstance(each, np.ndarray) for each in given):
        gain, shift, centre, square = (np.asarray(spread(each)) for each in given)
        exact = gain / np.sqrt(square.astype(np.float64) + eps)
        scale = exact.astype(np.float32)
        if np.abs(centre * exact).max(initial=0) <= _HARMLESS_SHIFT:
            return b.map("add", b.map("mul", x, scale), (shift - centre * exact).astype(np.float32))
    else:
        scale = b.map("rsqrt", b.map("add", variance, eps))
        scale = scale if weight is None else b.map("mul", scale, weight)
    y = b.map("mul", b.map("sub", x, spread(mean)), spread(scale))
    return y if bias is None else b.map("add", y, spread(bias))


def rms_norm(b: BaseBuilder[V], x: V, weight: V | None, axes: Sequence[int], eps: float) -> V:
    square = b.apply("mean", b.map("mul", x, x), axes=axes, keepdim=True)
    y = b.map("mul", x, b.map("rsqrt", b.map("add", square, eps)))
    return y if weight is None else b.map("mul", y, weight)


def power(b: BaseBuilder[V], x: V, exponent: float) -> V:
    """For 0.5, -0.5 and small positive integers."""
    if abs(exponent) == 0.5:
        return b.map("sqrt" if exponent > 0 else "rsqrt", x)
    return functools.reduce(functools.partial(b.map, "mul"), [x] * int(exponent))


def gather(b: BaseBuilder[V], op: str, x: V, count: int, **attributes: Any) -> V:
    """Pad or upsample the last `count` axes. The engine wants an axis before them."""
    if count < len(x.shape):
        return b.apply(op, x, **attributes)
    y = b.apply(op, b.reshape(x, [1, *x.shape]), **attributes)
    return b.reshape(y, y.shape[1:])


def is_upsampling(sources: Any, extent: int) -> bool:
    """Whether the engine's `upsample` reads an axis of this extent at these indices."""
    return np.array_equal(sources, np.arange(len(sources)) * extent // len(sources))


def repeats(extent: int, outputs: int) -> int | None:
    """How many times the one extent goes into the other, if that is a whole number."""
    factor = _core.example(outputs) // max(_core.example(extent), 1)
    return factor if factor and outputs == factor * extent else None


def depth_to_space(b: BaseBuilder[V], x: V, r: int, *, channels_first: bool = True) -> V:
    """The depth counts [channel, row, column] of an r x r square, or [row, column, channel]."""
    *batch, depth, h, w = x.shape
    c = depth // r**2
    parts = b.reshape(x, [math.prod(batch), *([c, r, r] if channels_first else [r, r, c]), h, w])
    moved = b.permute(parts, [0, 1, 4, 2, 5, 3] if channels_first else [0, 3, 4, 1, 5, 2])
    return b.reshape(moved, [*batch, c, h * r, w * r])


def space_to_depth(b: BaseBuilder[V], x: V, r: int, *, channels_first: bool = True) -> V:
    *batch, c, h, w = x.shape
    parts = b.reshape(x, [math.prod(batch), c, h // r, r, w // r, r])
    moved = b.permute(parts, [0, 1, 3, 5, 2, 4] if channels_first else [0, 3, 5, 1, 2, 4])
    return b.reshape(moved, [*batch, c * r * r, h // r, w // r])
