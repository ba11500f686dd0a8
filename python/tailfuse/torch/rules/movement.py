"""Ops that move values and compute nothing: joins, pads, upsampling and shuffles."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tailfuse.frontend import recipes
from tailfuse.frontend.sizes import is_open
from tailfuse.torch import strides
from tailfuse.torch.builder import Builder, Unsupported, Value
from tailfuse.torch.rules.pointwise import clone
from tailfuse.torch.rules.table import Rule, aten, each, rule
from tailfuse.torch.rules.views import cut, reshape, unsqueeze

_LONGEST_CHECKED = 1 << 16


def _like(y: Value, x: Value, keeps_format: bool = True) -> Value:
    return y.with_strides(strides.same_format(y.shape, x.layout)) if keeps_format else y


def _joined(b: Builder, parts: Sequence[Value], dim: int) -> Value:
    y = b.apply("concat", *parts, axes=[dim])
    return _like(y, parts[0], all(strides.looks_channels_last(part.layout) for part in parts))


@rule(aten.cat.default)
def _cat(b: Builder, tensors: Sequence[Value], dim: int = 0) -> Value:
    # An empty vector joins anything, and makes the result contiguous.
    parts = [x for x in tensors if x.shape != (0,)] or tensors
    y = _joined(b, parts, dim)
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


@rule(aten.constant_pad_nd.default)
def _constant_pad(b: Builder, x: Value, pad: Sequence[int], value: float = 0) -> Value:
    kept = x
    for i in range(len(pad) // 2):
        extent = x.shape[-1 - i]
        kept = cut(b, kept, -1 - i, max(-pad[2 * i], 0), extent + min(pad[2 * i + 1], 0))
    if all(n <= 0 for n in pad):
        return clone(b, kept)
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


def _shuffle(recipe: Rule, b: Builder, x: Value, factor: int) -> Value:
    return _like(recipe(b, x, factor), x, len(x.shape) == 4 and not b.on_gpu)


each(_shuffle, {aten.pixel_shuffle.default: recipes.depth_to_space})
each(_shuffle, {aten.pixel_unshuffle.default: recipes.space_to_depth})
