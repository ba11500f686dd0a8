"""Rearranging a value, whether it is known or the engine computes it."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from tailfuse._core import Error, alike
from tailfuse.frontend import recipes
from tailfuse.frontend.sizes import Span, always, is_open
from tailfuse.onnx import kinds
from tailfuse.onnx.builder import MOST_OPERANDS, Builder, Tensor, Value, number, require_modest
from tailfuse.onnx.extents import Extents
from tailfuse.onnx.model import Array

PADS = {  # ONNX and NumPy name these modes alike.
    "constant": "pad",
    "reflect": "reflect_pad",
    "edge": "replicate_pad",
    "wrap": "circular_pad",
}


def ints(values: Any) -> list[int]:
    """A list from an attribute, or from the input that took its place in a later opset."""
    if isinstance(values, Extents):
        return list(values.items)
    return [] if values is None else [int(each) for each in np.ravel(values)]


def resolve(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def resolve_all(axes: Any, rank: int) -> list[int]:
    """None means all."""
    found = list(range(rank)) if axes is None else [resolve(axis, rank) for axis in ints(axes)]
    if len(set(found)) < len(found):
        raise Error(f"axes {ints(axes)} repeat an axis")
    return found


def resolve_set(axes: Any, rank: int) -> list[int]:
    """Where an axis may be named twice."""
    return sorted({resolve(axis, rank) for axis in ints(axes)})


def swap_last(b: Builder, x: Value) -> Value:
    return b.permute(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]) if x.ndim > 1 else x


def lined_up(b: Builder, y: Value, rank: int, axis: int | None) -> Any:
    """Until opset 7, a second operand's axes could line up with the first's from `axis` on."""
    if axis is None or not y.ndim:
        return y
    return b.reshape(y, [*y.shape, *[1] * (rank - y.ndim - resolve(axis, rank))])


def _is_for_engine(x: Value, sizes: Iterable[int]) -> bool:
    """A known value goes there too, where that keeps a dimension open."""
    return isinstance(x, Tensor) or (x.dtype in kinds.ANY and any(map(is_open, sizes)))


def positions(b: Builder, extent: int, axes_after: int = 0) -> Value:
    """The indices of an axis, shaped to broadcast along it."""
    return b.reshape(b.arange(extent), [extent, *[1] * axes_after])


def size_as_data(b: Builder, size: int) -> Value:
    return (
        b.tensor(Extents([size], (), kinds.INT64)) if is_open(size) else np.array(size, kinds.INT64)
    )


def zeros(b: Builder, shape: Sequence[int], dtype: kinds.DType) -> Value:
    return broadcast(b, np.zeros((), dtype), shape)


def broadcast(b: Builder, x: Value, shape: Sequence[int]) -> Value:
    x = b.reshape(x, [*[1] * (len(shape) - x.ndim), *x.shape])
    if alike(x.shape, shape):
        return x
    if _is_for_engine(x, shape):
        return b.apply("broadcast", x, shape=shape)
    require_modest(shape)
    return np.broadcast_to(cast(Array, x), tuple(map(int, shape)))


def select(b: Builder, x: Value, picks: Mapping[int, Span]) -> Value:
    """Keep these indices along these axes."""
    spans = [picks.get(axis) or Span(0, extent) for axis, extent in enumerate(x.shape)]
    starts, shape = [span.start for span in spans], tuple(span.length for span in spans)
    if all(map(Span.is_all_of, spans, x.shape)):
        return x
    if 0 in shape:
        return np.empty(shape, x.dtype)
    if _is_for_engine(x, [*starts, *shape]):
        steps = [1 if always(span.length, 1) else span.step for span in spans]
        return b.apply("slice", x, start=starts, shape=shape, stride=steps)
    rest: Any = x
    rest = rest[tuple(slice(span.start, None, span.step) for span in spans)]
    return cast(Value, rest[tuple(map(slice, shape))])


def concat(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    arrays = [x for x in parts if not isinstance(x, Tensor)]
    if len(arrays) == len(parts):
        require_modest([sum(x.size for x in arrays)])
        return np.concatenate(arrays, axis)
    parts = [x for x in parts if not always(x.shape[axis], 0)] or parts[:1]
    while len(parts) > 1:
        starts = range(0, len(parts), MOST_OPERANDS)
        groups = [parts[start : start + MOST_OPERANDS] for start in starts]
        parts = [b.apply("concat", *g, axes=[axis]) if len(g) > 1 else g[0] for g in groups]
    return parts[0]


def _padded_by_joining(
    b: Builder, x: Value, widths: Sequence[tuple[int, int]], mode: str, fill: Any
) -> Value:
    """The engine's own pads are for floats."""
    for axis, (low, high) in enumerate(widths):
        extent, margins = x.shape[axis], []
        starts = {"edge": (0, extent - 1), "reflect": (low, extent - 2), "wrap": (extent - low, 0)}
        for side, width in enumerate((low, high)):
            if mode == "constant" or width == 0:
                source: Value = np.array(fill, x.dtype)
            else:
                length, step = 1 if mode == "edge" else width, -1 if mode == "reflect" else 1
                source = select(b, x, {axis: Span(starts[mode][side], length, step)})
            margins.append(broadcast(b, source, [*x.shape[:axis], width, *x.shape[axis + 1 :]]))
        x = concat(b, [margins[0], x, margins[1]], axis)
    return x


def pad(
    b: Builder,
    x: Value,
    before: Sequence[int],
    after: Sequence[int],
    mode: Any = "constant",
    fill: Any = 0.0,
) -> Value:
    """Over the last axes. A negative amount crops, before anything is added."""
    if len(before) == len(after) <= x.ndim and alike([*before, *after], [0, 0] * len(before)):
        return x
    leading = [0] * (x.ndim - len(before))
    ends = list(zip([*leading, *before], [*leading, *after], strict=True))
    widths = [(lo if lo >= 0 else 0, hi if hi >= 0 else 0) for lo, hi in ends]
    kept = [
        Span(added[0] - lo, n + lo + hi - sum(added))
        for n, (lo, hi), added in zip(x.shape, ends, widths, strict=True)
    ]
    if any(span.length < 0 for span in kept):
        shape = [n + lo + hi for n, (lo, hi) in zip(x.shape, ends, strict=True)]
        if min(shape) < 0:
            raise Error(f"pads {[*before, *after]} remove more than shape {list(x.shape)} holds")
        return broadcast(b, np.array(fill, x.dtype), shape)  # What one end adds, the other crops.
    x = select(b, x, dict(enumerate(kept)))
    if all(alike(pair, [0, 0]) for pair in widths):
        return x
    if not _is_for_engine(x, itertools.chain(*widths)) or 0 in x.shape:
        widths = [(int(lo), int(hi)) for lo, hi in widths]
        require_modest([n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)])
        array = np.empty(x.shape, x.dtype) if isinstance(x, Tensor) else x
        if mode == "constant":
            return np.pad(array, widths, constant_values=fill)
        return np.pad(array, widths, mode)
    if x.dtype not in kinds.FLOATS:
        return _padded_by_joining(b, x, widths, mode, fill)
    while alike(widths[0], [0, 0]):
        del widths[0]
    before, after = ([pair[side] for pair in widths] for side in (0, 1))
    filling = {"fill": number(fill)} if mode == "constant" else {}
    return recipes.gather(b, PADS[mode], x, len(widths), before=before, after=after, **filling)


def columns(b: Builder, x: Value) -> list[Value]:
    """The entries of the last axis, each without it."""
    parts = (select(b, x, {x.ndim - 1: Span(i, 1)}) for i in range(x.shape[-1]))
    return [b.reshape(part, x.shape[:-1]) for part in parts]
