"""Ops that only move elements."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tailfuse._core import Error
from tailfuse.frontend import recipes, sizes
from tailfuse.frontend.sizes import Span, always
from tailfuse.onnx import kinds, sampling, views
from tailfuse.onnx.builder import Builder, Value, require_modest
from tailfuse.onnx.model import Array
from tailfuse.onnx.ops import window
from tailfuse.onnx.ops.table import each, require_one_of, rule

move = functools.partial(rule, folds=True, types=kinds.ANY)


@move("Reshape", known=["shape"], sizes=["shape"])
def reshape(b: Builder, x: Value, shape: Array, *, allowzero: int = 0) -> Value:
    extents = [
        x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(views.ints(shape))
    ]
    if extents.count(-1) == 1:  # An empty axis on both sides cancels, as it would at any extent.
        cancels = 0 in extents and not allowzero
        size, rest = (math.prod(filter(None, s) if cancels else s) for s in (x.shape, extents))
        if 0 not in extents or cancels:
            extents[extents.index(-1)] = size // -rest
    if any(n < 0 for n in extents) or math.prod(extents) != x.size:
        raise Error(f"shape {list(x.shape)} does not fit {views.ints(shape)}")
    return b.reshape(x, extents)


@move("Flatten")
def flatten(b: Builder, x: Value, *, axis: int = 1) -> Value:
    cut = axis if axis == x.ndim else views.resolve(axis, x.ndim)
    return b.reshape(x, [math.prod(x.shape[:cut]), math.prod(x.shape[cut:])])


@move("Squeeze", known=["axes"])
def squeeze(b: Builder, x: Value, axes: Any = None) -> Value:
    dropped = views.resolve_set(axes, x.ndim) or [i for i, n in enumerate(x.shape) if n == 1]
    if any(x.shape[axis] != 1 for axis in dropped):
        raise Error(f"axes {dropped} of shape {list(x.shape)} do not all have extent 1")
    return b.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in dropped])


@move("Unsqueeze", known=["axes"])
def unsqueeze(b: Builder, x: Value, axes: Any) -> Value:
    rank = x.ndim + len(views.ints(axes))
    added, extents = views.resolve_all(axes, rank), iter(x.shape)
    return b.reshape(x, [1 if axis in added else next(extents) for axis in range(rank)])


@move("Transpose")
def transpose(b: Builder, x: Value, *, perm: list[int] | None = None) -> Value:
    return b.permute(x, perm or range(x.ndim)[::-1])


@move("Expand", known=["shape"], sizes=["shape"])
def expand(b: Builder, x: Value, shape: Array) -> Value:
    return views.broadcast(b, x, sizes.broadcast(x.shape, views.ints(shape)))


@move("Tile", known=["repeats"], sizes=["repeats"])
def tile(b: Builder, x: Value, repeats: Array) -> Value:
    for axis, count in zip(range(x.ndim), views.ints(repeats), strict=True):
        before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if not always(count, 1):
            x = b.reshape(x, [*before, 1, extent, *after])
            x = views.broadcast(b, x, [*before, count, extent, *after])
            x = b.reshape(x, [*before, count * extent, *after])
    return x


@move("Concat")
def concat(b: Builder, first: Value, *rest: Value, axis: int) -> Value:
    return views.concat(b, [first, *rest], views.resolve(axis, first.ndim))


@move("Slice", known=["starts", "ends", "axes", "steps"], sizes=["starts", "ends"])
def slice_(
    b: Builder, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Value:
    starts = views.ints(starts)
    chosen = views.resolve_all(views.ints(axes) or range(len(starts)), x.ndim)
    bounds = zip(
        chosen, starts, views.ints(ends), views.ints(steps) or [1] * len(starts), strict=True
    )
    picks = {}
    for axis, start, end, step in bounds:
        # Unlike Python, a backward slice that starts before the first element takes it.
        extent = x.shape[axis]
        picks[axis] = Span.of(extent, start if step > 0 else max(start, -extent), end, step)
    return views.select(b, x, picks)


@move("Split", known=["split"], sizes=["split"], outputs=None)
def split_(
    b: Builder, x: Value, split: Any = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    axis = views.resolve(axis, x.ndim)
    extent, count = x.shape[axis], len(b.node.outputs)
    part = -(-extent // (num_outputs or count))
    parts = views.ints(split) or [*[part] * (count - 1), extent - part * (count - 1)]
    if any(n < 0 for n in parts) or sum(parts) != extent:
        raise Error(f"parts {parts} do not make up an extent of {extent}")
    spans = map(Span, itertools.accumulate(parts, initial=0), parts)
    return [views.select(b, x, {axis: span}) for span in spans]


@move("Pad", known=["pads", "value", "axes"], sizes=["pads"])
def pad(
    b: Builder, x: Value, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Value:
    require_one_of("mode", mode, *views.PADS)
    amounts = views.ints(pads)
    chosen = views.resolve_all(views.ints(axes) or (None if amounts else axes), x.ndim)
    if len(amounts) != 2 * len(chosen):
        raise Error(f"pads {amounts} must have two entries for each of {len(chosen)} axes")
    before, after = [0] * x.ndim, [0] * x.ndim
    for i, axis in enumerate(chosen):
        before[axis], after[axis] = amounts[i], amounts[i + len(chosen)]
    if mode == "constant":
        fill = 0 if value is None or not np.size(value) else np.reshape(value, ())
        return views.pad(b, x, before, after, fill=fill)
    x = views.pad(b, x, *([0 if n >= 0 else n for n in side] for side in (before, after)))
    for axis, extent in enumerate(x.shape):
        ends = before[axis], after[axis] = max(before[axis], 0), max(after[axis], 0)
        # The engine goes round only once.
        if mode != "edge" and any(n >= extent and n > 0 for n in ends):
            extent, ends = int(extent), (int(ends[0]), int(ends[1]))
            require_modest([extent + sum(ends)])
            indices = np.pad(np.arange(extent), ends, "reflect" if mode == "reflect" else "wrap")
            x, before[axis], after[axis] = sampling.sample(b, x, axis, indices[:, None]), 0, 0
    return views.pad(b, x, before, after, mode)


@move("CenterCropPad", known=["shape"], sizes=["shape"])
def center_crop_pad(b: Builder, x: Value, shape: Any, *, axes: Any = None) -> Value:
    before, after = [0] * x.ndim, [0] * x.ndim
    chosen = views.resolve_all(views.ints(axes) or None, x.ndim)
    for axis, extent in zip(chosen, views.ints(shape), strict=True):
        added = extent - x.shape[axis]
        before[axis] = added // 2 if added >= 0 else -(-added // 2)
        after[axis] = added - before[axis]
    return views.pad(b, x, before, after)


@rule("Col2Im", known=["image", "block"], sizes=["image"], widens=True)
def columns_to_image(
    b: Builder,
    x: Value,
    image: Any,
    block: Any,
    *,
    dilations: window.Ints = None,
    pads: window.Ints = None,
    strides: window.Ints = None,
) -> Value:
    extents, taps = views.ints(image), views.ints(block)
    axes = window.spatial_axes([1, 1, *extents], taps, "NOTSET", strides, dilations, pads)
    places, rank = window.output_extents(axes), len(axes)
    if x.ndim != 3 or x.shape[1] % math.prod(taps) or x.shape[2] != math.prod(places):
        raise Error(f"shape {list(x.shape)} does not hold {places} blocks of {taps}")
    lead = [x.shape[0], x.shape[1] // math.prod(taps)]
    x = b.reshape(x, [*lead, *taps, *places])
    if all(a.taps == a.stride == a.span for a in axes):  # The blocks lie side by side.
        x = b.permute(x, [0, 1, *(2 + i + side for i in range(rank) for side in (rank, 0))])
        x = b.reshape(x, [*lead, *(n * a.taps for n, a in zip(places, axes, strict=True))])
    else:
        indices = [
            b.map(
                "add",
                b.map("mul", views.positions(b, a.taps, 2 * rank - i - 1), a.dilation),
                b.map("mul", views.positions(b, places[i], rank - i - 1), a.stride),
            )
            for i, a in enumerate(axes)
        ]
        padded = [*lead, *(a.before + a.extent + a.after for a in axes)]
        zeros = views.broadcast(b, np.zeros((), x.dtype), padded)
        x = b.apply("index_put", zeros, x, *indices, axes=[2], accumulate=True)
    after = [a.before + a.extent - n for a, n in zip(axes, x.shape[2:], strict=True)]
    return views.pad(b, x, [0, 0, *(-a.before for a in axes)], [0, 0, *after])


def _shuffle(
    recipe: Callable[..., Value], b: Builder, x: Value, *, blocksize: int, mode: str = "DCR"
) -> Value:
    require_one_of("mode", mode, "DCR", "CRD")
    if x.ndim != 4:
        raise ValueError(f"its input has {x.ndim} axes, not 4")
    return recipe(b, x, blocksize, channels_first=mode == "CRD")


each(_shuffle, {"DepthToSpace": recipes.depth_to_space}, folds=True, types=kinds.ANY)
each(_shuffle, {"SpaceToDepth": recipes.space_to_depth}, folds=True, types=kinds.ANY)
