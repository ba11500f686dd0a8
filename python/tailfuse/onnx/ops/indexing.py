"""Ops that read or write elements by their indices."""

import functools
from typing import Any

import numpy as np

from tailfuse._core import Error
from tailfuse.frontend.sizes import Span
from tailfuse.onnx import kinds, sampling, views
from tailfuse.onnx.builder import Builder, Tensor, Value, require_modest
from tailfuse.onnx.extents import Extents
from tailfuse.onnx.model import Array, Node
from tailfuse.onnx.ops.table import require_one_of, rule

by_index = functools.partial(rule, types=kinds.ANY)


def _require_within(index: int, extent: int) -> None:
    if not -extent <= index < extent:
        raise Error(f"index {index} is out of range for an extent of {extent}")


def _at_known(b: Builder, x: Value, indices: Array, axis: int) -> Value:
    """Evenly spaced indices are a slice, which costs no pass."""
    extent, flat = x.shape[axis], indices.ravel()
    ends = [int(flat.min()), int(flat.max())] if flat.size else []
    for index in ends:
        _require_within(index, extent)
    if not isinstance(x, Tensor):
        return np.asarray(np.take(x, flat, axis))
    is_even = len(set(np.diff(flat).tolist())) <= 1 and (not ends or ends[0] >= 0)
    if is_even or b.on_gpu:
        column = flat.reshape(-1, 1)
        return sampling.sample(b, x, axis, column % extent if ends and ends[0] < 0 else column)
    return b.apply("index", x, flat, axes=[axis])


@by_index("Gather", sizes=["indices"], folds=True)
def gather(b: Builder, x: Value, indices: Any, *, axis: int = 0) -> Value:
    axis = views.resolve(axis, x.ndim)
    extent, shape = x.shape[axis], [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
    if indices.dtype.kind not in "iu":
        raise Error(f"its indices are {indices.dtype}, and no integers")
    if not isinstance(indices, Tensor) and indices.size == 1:
        (index,) = views.ints(indices)
        _require_within(index, extent)
        taken = views.select(b, x, {axis: Span(index + extent if index < 0 else index, 1)})
    elif isinstance(indices, Tensor | Extents):
        taken = b.apply("index", x, b.tensor(indices), axes=[axis])
    else:
        if not isinstance(x, Tensor):
            require_modest(shape)
        taken = _at_known(b, x, indices, axis)
    return b.reshape(taken, shape)


def _elements(b: Builder, x: Value, indices: Value, axis: int) -> list[Value]:
    """An index for each axis of x. Along all but one, it is the element's own."""
    if indices.ndim != x.ndim:
        raise Error(f"its indices have rank {indices.ndim}, but its data has {x.ndim}")
    axis = views.resolve(axis, x.ndim)
    return [
        b.cast(indices, kinds.INT64) if i == axis else views.positions(b, n, x.ndim - i - 1)
        for i, n in enumerate(indices.shape)
    ]


@by_index("GatherElements")
def gather_elements(b: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.apply("index", x, *_elements(b, x, indices, axis), axes=[0])


@by_index("GatherND")
def gather_nd(b: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if not 0 <= batch_dims < indices.ndim or x.shape[:batch_dims] != indices.shape[:batch_dims]:
        shapes = f"shapes {list(x.shape)} and {list(indices.shape)}"
        raise Error(f"{shapes} do not share {batch_dims} batch axes")
    if indices.shape[-1] == 0:
        ones = [1] * (indices.ndim - 1 - batch_dims)
        x = b.reshape(x, [*x.shape[:batch_dims], *ones, *x.shape[batch_dims:]])
        return views.broadcast(b, x, [*indices.shape[:-1], *x.shape[indices.ndim - 1 :]])
    batch = [views.positions(b, x.shape[i], indices.ndim - i - 2) for i in range(batch_dims)]
    return b.apply("index", x, *batch, *views.columns(b, b.cast(indices, kinds.INT64)), axes=[0])


def _other_reduction(node: Node) -> str | None:
    reduction = node.attributes.get("reduction", "none")
    return None if reduction in ("none", "add") else f"with reduction {reduction}"


def _put(b: Builder, x: Value, values: Value, indices: list[Value], reduction: str) -> Value:
    if 0 in values.shape:
        return x
    return b.apply("index_put", x, values, *indices, axes=[0], accumulate=reduction == "add")


@by_index("Scatter", "ScatterElements", limit=_other_reduction)
def scatter_elements(
    b: Builder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    if updates.shape != indices.shape:
        raise Error(f"its updates have shape {list(updates.shape)}, not {list(indices.shape)}")
    return _put(b, x, updates, _elements(b, x, indices, axis), reduction)


@by_index("ScatterND", limit=_other_reduction)
def scatter_nd(
    b: Builder, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    shape = (*indices.shape[:-1], *x.shape[indices.shape[-1] :])
    if updates.shape != shape:
        raise Error(f"its updates have shape {list(updates.shape)}, not {list(shape)}")
    if indices.shape[-1] == 0:  # Each update is the whole of x.
        first = views.broadcast(b, np.zeros((), kinds.INT64), indices.shape[:-1])
        whole = _put(b, b.reshape(x, [1, *x.shape]), updates, [first], reduction)
        return b.reshape(whole, x.shape)
    return _put(b, x, updates, views.columns(b, indices), reduction)


@by_index("TensorScatter")
def tensor_scatter(
    b: Builder,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    require_one_of("mode", mode, "linear", "circular")
    axis = views.resolve(axis, cache.ndim)
    indices = [views.positions(b, n, axis - i) for i, n in enumerate(update.shape[: axis + 1])]
    if starts is not None:
        indices[-1] = b.map("add", indices[-1], b.reshape(starts, [starts.size, *[1] * axis]))
    if mode == "circular":
        indices[-1] = b.map("remainder", indices[-1], views.size_as_data(b, cache.shape[axis]))
    return _put(b, cache, update, indices, "none")


@by_index("ReverseSequence")
def reverse_sequence(
    b: Builder, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    if {batch_axis, time_axis} != {0, 1} or lengths.shape != (x.shape[batch_axis],):
        shapes = f"lengths of shape {list(lengths.shape)} for shape {list(x.shape)}"
        raise Error(f"it has {shapes}, with batch_axis {batch_axis} and time_axis {time_axis}")
    indices = [views.positions(b, x.shape[0], 1), views.positions(b, x.shape[1])]
    last = b.map("sub", b.reshape(lengths, [lengths.size, *[1] * time_axis]), 1)
    time = indices[time_axis]
    mirrored = b.map("sub", last, time)
    indices[time_axis] = b.map("where", b.map("greater_equal", mirrored, 0), mirrored, time)
    return b.apply("index", x, *indices, axes=[0])


@by_index("OneHot", known=["depth"], sizes=["depth"], typed_by=2)
def one_hot(b: Builder, indices: Value, depth: Any, values: Value, *, axis: int = -1) -> Value:
    """An index that is out of range selects nothing."""
    (count,), axis = views.ints(depth), views.resolve(axis, indices.ndim + 1)
    if values.size != 2 or count < 0:
        raise Error(f"it needs two values and a depth, but has {values.size} and {count}")
    shape = [*indices.shape[:axis], 1, *indices.shape[axis:]]
    chosen = b.reshape(b.cast(indices, kinds.INT64), shape)
    places = views.positions(b, count, indices.ndim - axis)
    is_hot = b.map("equal", chosen, places)
    if b.opset >= 11:
        from_the_end = b.map("sub", places, views.size_as_data(b, count))
        is_hot = b.map("bitwise_or", is_hot, b.map("equal", chosen, from_the_end))
    off, on = (views.select(b, b.reshape(values, [2]), {0: Span(i, 1)}) for i in (0, 1))
    return b.map("where", is_hot, on, off)


@by_index("Trilu", sizes=["k"])
def trilu(b: Builder, x: Value, k: Any = None, *, upper: int = 1) -> Value:
    if not isinstance(k, Tensor):
        (diagonal,) = views.ints(k) or [0]
        return b.apply("triu" if upper else "tril", x, diagonal=[diagonal])
    offsets = b.map("sub", views.positions(b, x.shape[-1]), views.positions(b, x.shape[-2], 1))
    is_kept = b.map("greater_equal" if upper else "less_equal", offsets, b.reshape(k, []))
    return b.map("where", is_kept, x, np.zeros((), x.dtype))
