"""Ops that move values: joins, pads, resizing, shuffles, flips and rolls."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tailfuse.frontend import recipes
from tailfuse.frontend.sizes import is_open
from tailfuse.torch import dtypes, strides
from tailfuse.torch.builder import Builder, Unsupported, Value
from tailfuse.torch.rules.pointwise import clone
from tailfuse.torch.rules.table import Rule, aten, each, each_loose, loose, rule
from tailfuse.torch.rules.views import cut, reshape, unsqueeze

_LONGEST_CHECKED = 1 << 16


def _like(y: Value, x: Value, keeps_format: bool = True) -> Value:
    return y.with_strides(strides.same_format(y.shape, x.layout)) if keeps_format else y


def _joined(b: Builder, parts: Sequence[Value], dim: int) -> Value:
    dtype = dtypes.common(parts)
    y = b.apply("concat", *(b.cast(part, dtype) for part in parts), axes=[dim])
    return _like(y, parts[0], all(strides.looks_channels_last(part.layout) for part in parts))


@rule(aten.cat.default)
def _cat(b: Builder, tensors: Sequence[Value], dim: int = 0) -> Value:
    # An empty vector joins anything, and makes the result contiguous.
    parts = [x for x in tensors if x.shape != (0,)] or tensors
    y = b.cast(_joined(b, parts, dim), dtypes.common(tensors))
    return y if len(parts) == len(tensors) else y.contiguous()


@rule(aten.stack.default)
def _stack(b: Builder, tensors: Sequence[Value], dim: int = 0) -> Value:
    rank = len(tensors[0].shape)
    dim %= rank + 1
    if dim == rank:
        return _joined(b, [unsqueeze(b, x, dim) for x in tensors], dim)
    shape = [*tensors[0].shape[:dim], len(tensors), *tensors[0].shape[dim:]]
    return reshape(b, _joined(b, tensors, dim), shape)


def _pad(op: str, b: Builder, x: Value, pad: Sequence[int], **attributes: Any) -> Value:
    before, after = list(pad[-2::-2]), list(pad[::-2])
    return recipes.gather(b, op, x, len(before), before=before, after=after, **attributes)


def _between_fills(b: Builder, x: Value, pad: Sequence[int], value: float) -> Value:
    """The engine's own padding is for floats."""
    for i in range(len(pad) // 2):
        axis = len(x.shape) - 1 - i
        before, after = (
            [b.tensor(value, x.dtype, [*x.shape[:axis], n, *x.shape[axis + 1 :]])] if n > 0 else []
            for n in pad[2 * i : 2 * i + 2]
        )
        x = b.apply("concat", *before, x, *after, axes=[axis])
    return x


@rule(aten.constant_pad_nd.default)
def _constant_pad(b: Builder, x: Value, pad: Sequence[int], value: float = 0) -> Value:
    kept = x
    for i in range(len(pad) // 2):
        extent = x.shape[-1 - i]
        kept = cut(b, kept, -1 - i, max(-pad[2 * i], 0), extent + min(pad[2 * i + 1], 0))
    if all(n <= 0 for n in pad):
        return clone(b, kept)
    if not x.dtype.is_floating_point:
        return _like(_between_fills(b, kept, pad, value), x)
    return _like(_pad("pad", b, kept, [max(n, 0) for n in pad], fill=value), x)


def _edge_pad(op: str, b: Builder, x: Value, pad: Sequence[int]) -> Value:
    return _like(_pad(op, b, x, pad), x, not b.on_gpu)


each(_edge_pad, {getattr(aten, f"reflection_pad{n}d").default: "reflect_pad" for n in (1, 2, 3)})
each(_edge_pad, {getattr(aten, f"replication_pad{n}d").default: "replicate_pad" for n in (1, 2, 3)})


@functools.lru_cache(64)
def _picks_alike(shift: float, extent: int, wanted: int, scale: float | None) -> bool:
    """PyTorch finds the source in float32, and the engine in integers."""
    step = np.float32(1 / scale if scale else extent / wanted)
    sources = ((np.arange(wanted) + shift).astype(np.float32) * step).astype(int)
    return recipes.is_upsampling(np.minimum(sources, extent - 1), extent)


def _repeats_alike(shift: float, extent: int, wanted: int, scale: float | None) -> bool:
    """With a whole factor, one long axis answers for all shorter ones."""
    factor = recipes.repeats(extent, wanted) if is_open(extent) else None
    if not factor or scale not in (None, factor) or extent > (most := _LONGEST_CHECKED // factor):
        return False
    return _picks_alike(shift, most, most * factor, scale)


def _upsample(
    shift: float, b: Builder, x: Value, size: Sequence[int], *scales: float | None
) -> Value:
    given = (*scales, None, None, None)
    for extent, wanted, scale in zip(x.shape[2:], size, given, strict=False):
        if _repeats_alike(shift, extent, wanted, scale):
            continue
        if not _picks_alike(shift, int(extent), int(wanted), scale):
            raise Unsupported(
                f"from {extent} to {wanted}, it picks other pixels than the engine would"
            )
    return _like(b.apply("upsample", x, shape=size), x, not b.on_gpu or x.shape[1] >= 4)


each(_upsample, {getattr(aten, f"upsample_nearest{n}d").default: 0 for n in (1, 2, 3)})
each(_upsample, {getattr(aten, f"_upsample_nearest_exact{n}d").default: 0.5 for n in (1, 2, 3)})


def _interpolate(
    op: str, b: Builder, x: Value, size: Sequence[int], align_corners: bool, *scales: float | None
) -> Value:
    given = [] if align_corners else [scale for scale in scales if scale]
    if 0 < len(given) < len(size):
        raise Unsupported("only some of its axes have a scale")
    return b.apply(op, x, shape=size, align_corners=align_corners, scale=given)


each_loose(
    _interpolate,
    {
        aten.upsample_linear1d.default: "upsample_linear",
        aten.upsample_bilinear2d.default: "upsample_linear",
        aten.upsample_trilinear3d.default: "upsample_linear",
        aten.upsample_bicubic2d.default: "upsample_cubic",
    },
)


@loose(aten.flip.default)
def _flip(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    return b.apply("flip", x, axes=dims) if dims and x.shape else clone(b, x)


@loose(aten.roll.default)
def _roll(b: Builder, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return b.reshape(_roll(b, b.reshape(x, [math.prod(x.shape)]), shifts, [0]), x.shape)
    by_axis: dict[int, int] = {}
    for shift, dim in zip(shifts, dims, strict=True):
        by_axis[dim % len(x.shape)] = by_axis.get(dim % len(x.shape), 0) + shift
    axes = sorted(by_axis)
    return b.apply("roll", x, shift=[by_axis[axis] for axis in axes], axes=axes)


def _triangle(op: str, b: Builder, x: Value, diagonal: int = 0) -> Value:
    return b.apply(op, x, diagonal=[diagonal])


each_loose(_triangle, {aten.triu.default: "triu", aten.tril.default: "tril"})


def _shuffle(recipe: Rule, b: Builder, x: Value, factor: int) -> Value:
    return _like(recipe(b, x, factor), x, len(x.shape) == 4 and not b.on_gpu)


each(_shuffle, {aten.pixel_shuffle.default: recipes.depth_to_space})
each(_shuffle, {aten.pixel_unshuffle.default: recipes.space_to_depth})
