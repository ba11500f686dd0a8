"""A graph on whole tensors, with NumPy: floats in float64, and other types as they are.

The C++ reference works element by element. After a wide norm or sum, one element depends on
billions of products, and only matrix routines reach it in time. The tests hold the two together
on every op. Pointwise ops on floats are the C++ reference's own.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailfuse import _core, _tensors
from tailfuse.bench import dense_sequences
from tailfuse.bench.float_types import FLOATS, NARROW

Array = NDArray[np.float64]

_POINTWISE = _core.ops(pointwise=True)
_COMPARISONS = "equal", "less", "greater"  # How their names end.


def _map(op: str, *operands: Array) -> Array:
    """NumPy broadcasts the operands a stretch at a time, and the C++ reference applies the op."""
    roles: Any = [["readonly", "contig"]] * len(operands) + [["writeonly", "contig", "allocate"]]
    with np.nditer([*operands, None], ["external_loop", "buffered", "zerosize_ok"], roles) as walk:
        for *stretches, result in walk:
            _core.reference_map(op, stretches, result)
        return walk.operands[-1]


def _logsumexp(x: Array, axis: tuple[int, ...], keepdims: bool) -> Any:
    centre = np.nan_to_num(x.max(axis, keepdims=True), posinf=0, neginf=0)
    result = np.log(np.exp(x - centre).sum(axis, keepdims=True)) + centre
    return result if keepdims else result.squeeze(axis)


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": np.sum,
    "prod": np.prod,
    "mean": np.mean,
    "max": np.max,
    "min": np.min,
    "variance": np.var,
    "logsumexp": _logsumexp,
}


def _taps(
    at: _core.Attributes, kernel: Sequence[int], coarse: Sequence[int], fine: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...], tuple[slice, ...]]]:
    """Each tap, the positions on the strided side that have it, and those that it joins them to."""
    for tap in itertools.product(*map(range, kernel)):
        near, far = [], []
        for i, stride in enumerate(at.stride):
            shift = tap[i] * (at.dilation[i] if at.dilation else 1) - at.padding[i]
            first, end = max(0, -(shift // stride)), min(coarse[i], -((shift - fine[i]) // stride))
            near.append(slice(first, end))
            far.append(slice(first * stride + shift, (end - 1) * stride + shift + 1, stride))
        if all(each.start < each.stop for each in near):
            yield tap, tuple(near), tuple(far)


def _convolution(node: _core.Node, x: Array, w: Array, bias: Array | None = None) -> Array:
    groups, transposed = node.attributes.groups, node.op == "conv_transpose"
    y = np.zeros(node.shape)
    w = w.reshape(groups, -1, *w.shape[1:])
    sides = (x.shape[2:], y.shape[2:]) if transposed else (y.shape[2:], x.shape[2:])
    taps = list(_taps(node.attributes, w.shape[3:], *sides))
    for sample, result in zip(x, y, strict=True):
        for tap, near, far in taps:
            source, target = (near, far) if transposed else (far, near)
            matrix = w.reshape(*w.shape[:3], -1)[:, :, :, np.ravel_multi_index(tap, w.shape[3:])]
            matrix = np.ascontiguousarray(matrix.swapaxes(1, 2) if transposed else matrix)
            part = result[:, *target]
            part += (matrix @ sample[:, *source].reshape(groups, matrix.shape[2], -1)).reshape(
                part.shape
            )
    if bias is not None:
        y += bias.reshape(-1, *[1] * (y.ndim - 2))
    return y


def _linear(x: Array, w: NDArray[np.floating], bias: Array | float = 0) -> Array:
    # A slab at a time, so that large weights are never whole in float64.
    slabs = np.array_split(w, max(1, w.size >> 22))
    y: Array = np.concatenate([x @ slab.astype(np.float64).T for slab in slabs], -1) + bias
    return y


def _pool(node: _core.Node, x: Array) -> Array:
    at, largest = node.attributes, node.op == "max_pool"
    rank = len(at.window)
    y = np.full(node.shape, -np.inf if largest else 0.0)
    count = np.zeros(node.shape[-rank:])
    outer = [slice(None)] * (y.ndim - rank)
    for _, near, far in _taps(at, at.window, y.shape[-rank:], x.shape[-rank:]):
        part = y[*outer, *near]
        (np.maximum if largest else np.add)(part, x[*outer, *far], out=part)
        count[near] += 1
    if largest:
        return y
    if at.count_include_pad:
        sizes = zip(at.window, at.stride, at.padding, x.shape[-rank:], count.shape, strict=True)
        count = functools.reduce(
            np.multiply.outer,
            [np.minimum(w, n + 2 * p - s * np.arange(m)) for w, s, p, n, m in sizes],
        )
    return np.asarray(y / count)


def _adaptive_pool(node: _core.Node, x: Array) -> Array:
    fold = np.max if node.op == "adaptive_max_pool" else np.mean
    for axis, size in enumerate(node.attributes.shape, x.ndim - len(node.attributes.shape)):
        x, extent = np.moveaxis(x, axis, 0), x.shape[axis]
        parts = [x[i * extent // size : -(-(i + 1) * extent // size)] for i in range(size)]
        x = np.stack([fold(part, 0) for part in parts], axis)
    return x


def _pad(node: _core.Node, x: Array) -> Any:
    at = node.attributes
    widths = [(0, 0)] * (x.ndim - len(at.before)) + list(zip(at.before, at.after, strict=True))
    if node.op == "pad":
        return np.pad(x, widths, constant_values=at.fill)
    mode: Any = {"reflect_pad": "reflect", "replicate_pad": "edge", "circular_pad": "wrap"}[node.op]
    return np.pad(x, widths, mode)


def _norm(node: _core.Node, x: Array, *affine: Array) -> Array:
    at = node.attributes
    if node.op == "layer_norm":
        axes = own = tuple(at.axes)
    else:
        own = (1,)
        if node.op == "group_norm":
            x = x.reshape(len(x), at.groups, -1)
        axes = (0,) * (node.op == "batch_norm") + tuple(range(2, x.ndim))
    y: Array = x - x.mean(axes, keepdims=True)
    y /= np.sqrt(np.square(y).mean(axes, keepdims=True) + at.eps)
    y = y.reshape(node.shape)
    shape = [extent if axis in own else 1 for axis, extent in enumerate(node.shape)]
    for apply, values in zip((np.multiply, np.add), affine, strict=False):
        apply(y, values.reshape(shape), out=y)
    return y


def _apply(node: _core.Node, x: Any = None, *rest: Any) -> Any:
    op, at, axes = node.op, node.attributes, tuple(node.attributes.axes)
    if op == "where":
        return np.where(x, *rest)
    if op in _POINTWISE or op.startswith(("bitwise", "shift")) or op.endswith(_COMPARISONS):
        return (_map if x.dtype.kind == "f" else dense_sequences.integer_map)(op, x, *rest)
    if op in _REDUCTIONS:
        return _REDUCTIONS[op](x, axis=axes, keepdims=node.attributes.keepdim)
    match op:
        case "reshape":
            return x.reshape(node.shape)
        case "permute":
            return x.transpose(axes)
        case "broadcast":
            return np.broadcast_to(x, node.shape)
        case "slice":
            steps = zip(at.start, at.shape, at.stride, strict=True)
            return x[np.ix_(*(start + stride * np.arange(n) for start, n, stride in steps))]
        case "concat":
            return np.concatenate([x, *rest], axes[0])
        case "pad" | "reflect_pad" | "replicate_pad" | "circular_pad":
            return _pad(node, x)
        case "upsample":
            extents = zip(x.shape, node.shape, strict=True)
            return x[np.ix_(*(np.arange(new) * old // new for old, new in extents))]
        case "upsample_linear" | "upsample_cubic":
            return dense_sequences.interpolated(node, x)
        case "cast" if node.dtype in NARROW:
            return x.astype(_tensors.dtype_named(node.dtype))
        case "full" if node.dtype in NARROW:
            return np.full(node.shape, at.fill, _tensors.dtype_named(node.dtype))
        case "cast":
            return x.astype(np.int64) if x.dtype.kind == "f" and node.dtype == "uint8" else x
        case "arange":
            return at.start[0] + at.stride[0] * np.arange(at.shape[0])
        case "full":
            return np.broadcast_to(at.fill, node.shape)
        case "embedding" | "index_select" | "gather" | "index" | "index_put":
            return dense_sequences.indexed(node, x, *rest)
        case "argmax" | "argmin":
            return getattr(np, op)(x, axes[0], keepdims=at.keepdim)
        case "cumsum" | "cumprod":
            return getattr(np, op)(x, axes[0])
        case "triu" | "tril":
            return getattr(np, op)(x, at.diagonal[0])
        case "flip":
            return np.flip(x, axes)
        case "roll":
            return np.roll(x, at.shift, axes)
        case "matmul":
            return x @ rest[0]
        case "attention":
            return dense_sequences.attention(node, x, *rest)
        case "linear":
            return _linear(x, *rest)
        case "conv" | "conv_transpose":
            return _convolution(node, x, *rest)
        case "max_pool" | "avg_pool":
            return _pool(node, x)
        case "adaptive_avg_pool" | "adaptive_max_pool":
            return _adaptive_pool(node, x)
        case "softmax" | "log_softmax":
            x = x - x.max(axes, keepdims=True)
            x -= np.log(np.exp(x).sum(axes, keepdims=True))
            return np.exp(x) if op == "softmax" else x
        case "layer_norm" | "group_norm" | "instance_norm" | "batch_norm":
            return _norm(node, x, *rest)
    raise _core.Error(f"the dense reference has no op {op}")


def _typed(values: Any, dtype: str) -> NDArray[Any]:
    return np.asarray(values).astype("float64" if dtype in FLOATS else dtype, copy=False)


def evaluate(graph: _core.Graph, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    nodes, outputs, given = graph.nodes(), graph.output_ids(), iter(inputs)
    last_use = {operand: i for i, node in enumerate(nodes) for operand in node.operands}
    values: dict[int, Any] = {}

    def read(node: _core.Node, place: int, x: int) -> Any:
        if nodes[x].op == "constant":  # A number has the type of the op's tensors.
            tensors = [nodes[each] for each in node.operands if nodes[each].op != "constant"]
            return _typed(
                nodes[x].value,
                node.dtype if node.op == "where" or not tensors else tensors[0].dtype,
            )
        return values[x] if (node.op, place) == ("linear", 1) else _typed(values[x], nodes[x].dtype)

    with np.errstate(all="ignore"):
        for i, node in enumerate(nodes):
            if node.op in ("constant", "input", "param"):
                values[i] = node.value if node.op == "constant" else next(given)
                continue
            operands = [read(node, place, x) for place, x in enumerate(node.operands)]
            values[i] = _typed(_apply(node, *operands), node.dtype)
            for operand in set(node.operands).difference(outputs):
                if last_use[operand] == i:
                    del values[operand]
    return [_typed(values[i], nodes[i].dtype) for i in outputs]
