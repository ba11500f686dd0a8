"""Arithmetic on shapes and constants, in NumPy."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tailfuse._core import Error
from tailfuse._tensors import is_float
from tailfuse.onnx import extents, kinds, views
from tailfuse.onnx.builder import Builder, Value, require_modest
from tailfuse.onnx.extents import Extents, Known
from tailfuse.onnx.model import Array, Node
from tailfuse.onnx.ops.table import FOLDS, each, rule

fold = functools.partial(rule, table=FOLDS, folds=True)


def _divide(x: Array, y: Array) -> Any:
    """Integers round towards zero."""
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


def _power(x: Array, y: Array) -> Any:
    if x.dtype.kind in "iu" and y.dtype.kind in "iu" and (y >= 0).all():
        return np.power(x, y.astype(x.dtype))
    return np.power(x.astype(np.float64), y.astype(np.float64)).astype(x.dtype)


def _across(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays: functools.reduce(function, arrays)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": lambda x: np.abs(x),
    "Add": lambda x, y: x + y,
    "And": lambda x, y: x & y,
    "Ceil": lambda x: np.ceil(x),
    "Cos": lambda x: np.cos(x),
    "Div": _divide,
    "Equal": lambda x, y: x == y,
    "Exp": lambda x: np.exp(x),
    "Floor": lambda x: np.floor(x),
    "Greater": lambda x, y: x > y,
    "GreaterOrEqual": lambda x, y: x >= y,
    "Less": lambda x, y: x < y,
    "LessOrEqual": lambda x, y: x <= y,
    "Log": lambda x: np.log(x),
    "Max": _across(np.maximum),
    "Min": _across(np.minimum),
    "Mul": lambda x, y: x * y,
    "Neg": lambda x: -x,
    "Not": lambda x: ~x,
    "Or": lambda x, y: x | y,
    "Pow": _power,
    "Reciprocal": lambda x: np.ones((), x.dtype) / x,
    "Relu": lambda x: np.maximum(x, np.zeros((), x.dtype)),
    "Round": lambda x: np.rint(x),
    "Sign": lambda x: np.sign(x),
    "Sin": lambda x: np.sin(x),
    "Sqrt": lambda x: np.sqrt(x),
    "Sub": lambda x, y: x - y,
    "Where": lambda condition, x, y: np.where(condition, x, y),
    "Xor": lambda x, y: x ^ y,
}


def _elementwise(
    function: Callable[..., Any], b: Builder, *arrays: Array, axis: int | None = None
) -> Any:
    arrays = (arrays[0], *(views.lined_up(b, y, arrays[0].ndim, axis) for y in arrays[1:]))
    require_modest(np.broadcast_shapes(*(x.shape for x in arrays)))
    return function(*arrays)


def _reduce(
    ufunc: np.ufunc,
    b: Builder,
    x: Array,
    axes: Any = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Any:
    chosen = tuple(views.resolve_set(axes, x.ndim)) or (() if noop_with_empty_axes else None)
    if ufunc.identity is not None or x.size:
        wide = x.dtype if x.dtype.kind in "iub" else np.float64  # A long sum would drift.
        return ufunc.reduce(x, chosen, wide, keepdims=bool(keepdims)).astype(x.dtype)
    limits = np.iinfo(x.dtype) if x.dtype.kind in "iu" else None
    low, high = (
        (limits.min, limits.max) if limits else (0, 1) if x.dtype == bool else (-math.inf, math.inf)
    )
    initial = low if ufunc is np.maximum else high
    return ufunc.reduce(x, chosen, x.dtype, keepdims=bool(keepdims), initial=initial)


_UFUNCS = {"Max": np.maximum, "Min": np.minimum, "Prod": np.multiply, "Sum": np.add}
each(_elementwise, _ELEMENTWISE, table=FOLDS, folds=True)
each(_reduce, {f"Reduce{op}": ufunc for op, ufunc in _UFUNCS.items()}, table=FOLDS, folds=True)


@fold("Mod")
def mod(b: Builder, x: Array, y: Array, *, fmod: int = 0) -> Any:
    return _elementwise(np.fmod if fmod else np.mod, b, x, y)


@fold("Clip")
def clip(b: Builder, x: Array, min: Any = None, max: Any = None) -> Any:
    if is_float(x.dtype):  # A bound that is left out is the type's own.
        largest = kinds.largest(x.dtype)
        min, max = -largest if min is None else min, largest if max is None else max
    raised = x if min is None else np.maximum(x, min)
    return (raised if max is None else np.minimum(raised, max)).astype(x.dtype)


def _dequantised_type(node: Node) -> list[kinds.DType | None]:
    return [kinds.dtype(number) if (number := node.attributes.get("output_dtype")) else None]


@fold("DequantizeLinear", typed_by=1, gives=_dequantised_type)
def dequantize(
    b: Builder,
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    """Many files hold their weights so, and should load without the onnx package."""

    def spread(values: Array) -> Any:
        values = values.astype(np.float64 if x.dtype == kinds.INT32 else np.float32)
        if values.size == 1:
            return values.reshape(())
        along = views.resolve(axis, x.ndim)
        if block_size:
            return values.take(np.arange(x.shape[along]) // block_size, along)
        return values.reshape(x.shape[along], *[1] * (x.ndim - along - 1))

    shifted = x.astype(np.float32) if zero is None else x.astype(spread(zero).dtype) - spread(zero)
    return (shifted * spread(scale)).astype(
        kinds.dtype(output_dtype) if output_dtype else scale.dtype
    )


def _type_of_value(node: Node) -> list[kinds.DType]:
    for name, value in node.attributes.items():
        if isinstance(value, np.ndarray):
            return [value.dtype]
        if name.startswith("value_int"):
            return [kinds.INT64]
    return [kinds.FLOAT32]


@fold("Constant", gives=_type_of_value)
def constant(
    b: Builder,
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Array:
    forms = (value_float, "f4"), (value_floats, "f4"), (value_int, "i8"), (value_ints, "i8")
    for given, dtype in ((value, None), *forms):
        if given is not None:
            return np.asarray(given, dtype)
    raise Error("it has no value")


@fold("ConstantOfShape", known=["shape"], sizes=["shape"], gives=_type_of_value)
def constant_of_shape(b: Builder, shape: Array, *, value: Array | None = None) -> Value:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return views.broadcast(b, fill, views.ints(shape))


@fold("Range", known=["start", "limit", "delta"], sizes=["start", "limit"])
def arange(b: Builder, start: Any, limit: Any, delta: Array) -> Any:
    if isinstance(start, Extents) or isinstance(limit, Extents):
        if delta.dtype in kinds.ANY and all(map(extents.is_whole, (start, limit, delta))):
            (first,), (end,), (step,) = map(views.ints, (start, limit, delta))
            return b.cast(b.arange(max(-((first - end) // step), 0), first, step), delta.dtype)
        start, limit = (x.fixed() if isinstance(x, Extents) else x for x in (start, limit))
    if start.dtype.kind in "iu":
        count = max(-((start.item() - limit.item()) // delta.item()), 0)
    else:  # The difference is rounded to the values' own type, or to float32.
        wide = np.promote_types(start.dtype, np.float32)
        length = limit.astype(wide) - start.astype(wide)
        count = max(math.ceil(length.item() / float(delta.item())), 0)
    require_modest([count])
    return (start.item() + np.arange(count) * delta.item()).astype(start.dtype)


@fold("Shape", gives=[kinds.INT64])
def shape(b: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Known:
    return extents.of(x.shape[start:end], (len(x.shape[start:end]),))


@fold("Size", gives=[kinds.INT64])
def size(b: Builder, x: Value) -> Known:
    return extents.of([x.size], ())
