"""Rearranging a value, whether it is known or the engine computes it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tailfuse._core import Error
from tailfuse.frontend import recipes
from tailfuse.onnx.builder import Builder, Tensor, Value, number, require_modest

_MOST_OPERANDS = 1024
PADS = {  # ONNX and NumPy name these modes alike.
    "constant": "pad",
    "reflect": "reflect_pad",
    "edge": "replicate_pad",
    "wrap": "circular_pad",
}


def ints(values: Any) -> list[int]:
    """A list from an attribute, or from the input that took its place in a later opset."""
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


def zeros(b: Builder, shape: Sequence[int]) -> Value:
    return broadcast(b, np.zeros((), np.float32), shape)


def broadcast(b: Builder, x: Value, shape: Sequence[int]) -> Value:
    x = b.reshape(x, [*[1] * (len(shape) - x.ndim), *x.shape])
    if x.shape == tuple(shape):
        return x
    if isinstance(x, Tensor):
        return b.apply("broadcast", x, shape=shape)
    require_modest(shape)
    return np.broadcast_to(x, shape)


def select(b: Builder, x: Value, picks: dict[int, range]) -> Value:
    """Keep these indices along these axes."""
    spans = [picks.get(axis, range(extent)) for axis, extent in enumerate(x.shape)]
    shape = tuple(map(len, spans))
    if spans == list(map(range, x.shape)):
        return x
    if 0 in shape:
        return np.empty(shape, x.dtype)
    if not isinstance(x, Tensor):
        return x[tuple(slice(s.start, None if s.stop < 0 else s.stop, s.step) for s in spans)]
    steps = [span.step if len(span) > 1 else 1 for span in spans]
    return b.apply("slice", x, start=[s.start for s in spans], shape=shape, stride=steps)


def concat(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    arrays = [x for x in parts if not isinstance(x, Tensor)]
    if len(arrays) == len(parts):
        require_modest([sum(x.size for x in arrays)])
        return np.concatenate(arrays, axis)
    parts = [x for x in parts if x.shape[axis]] or parts[:1]
    while len(parts) > 1:
        starts = range(0, len(parts), _MOST_OPERANDS)
        groups = [parts[start : start + _MOST_OPERANDS] for start in starts]
        parts = [b.apply("concat", *g, axes=[axis]) if len(g) > 1 else g[0] for g in groups]
    return parts[0]


def pad(
    b: Builder,
    x: Value,
    before: Sequence[int],
    after: Sequence[int],
    mode: Any = "constant",
    fill: Any = 0.0,
) -> Value:
    """Over the last axes. A negative amount crops, before anything is added."""
    leading = [0] * (x.ndim - len(before))
    ends = list(zip([*leading, *before], [*leading, *after], strict=True))
    kept = [range(max(-lo, 0), n + min(hi, 0)) for n, (lo, hi) in zip(x.shape, ends, strict=True)]
    if any(span.start > span.stop for span in kept):
        shape = [n + lo + hi for n, (lo, hi) in zip(x.shape, ends, strict=True)]
        if min(shape) < 0:
            raise Error(f"pads {[*before, *after]} remove more than shape {list(x.shape)} holds")
        return broadcast(b, np.array(fill, x.dtype), shape)  # What one end adds, the other crops.
    x = select(b, x, dict(enumerate(kept)))
    widths = [(max(lo, 0), max(hi, 0)) for lo, hi in ends]
    if not any(map(any, widths)):
        return x
    if not isinstance(x, Tensor) or not x.size:
        require_modest([n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)])
        array = np.empty(x.shape, x.dtype) if isinstance(x, Tensor) else x
        if mode == "constant":
            return np.pad(array, widths, constant_values=fill)
        return np.pad(array, widths, mode)
    while not any(widths[0]):
        del widths[0]
    before, after = ([pair[side] for pair in widths] for side in (0, 1))
    filling = {"fill": number(fill)} if mode == "constant" else {}
    return recipes.gather(b, PADS[mode], x, len(widths), before=before, after=after, **filling)
