"""Casts. A computed tensor may take one of the engine's types; a known value may take any type."""

from typing import Any

import numpy as np

from tailfuse.onnx import kinds
from tailfuse.onnx.builder import Builder, Tensor, Value
from tailfuse.onnx.model import Array, Unsupported
from tailfuse.onnx.ops.table import require_one_of, rule

_LARGEST_FLOAT8 = {
    "float8_e4m3fn": 448,
    "float8_e4m3fnuz": 240,
    "float8_e5m2": 57344,
    "float8_e5m2fnuz": 57344,
}
_LARGEST_EXPONENT = 127  # Of float8_e8m0, whose values are the powers of two.


def _power_of_two(x: Array, saturate: int, round_mode: str) -> Any:
    require_one_of("round_mode", round_mode, "up", "down", "nearest")
    low, high = 2.0**-_LARGEST_EXPONENT, 2.0**_LARGEST_EXPONENT
    fraction, exponent = np.frexp(np.abs(x).clip(low, high))  # From 1/2 to 1.
    up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[round_mode]
    fits = ~np.isnan(x) if saturate else (low <= x) & (x <= high)
    return np.where(fits, np.ldexp(1.0, exponent - 1 + up), np.nan)


@rule("Cast", folds=True, types=kinds.ANY, gives=lambda node: [node.attributes["to"]])
def cast(
    b: Builder, x: Value, *, to: np.dtype[Any], saturate: int = 1, round_mode: str = "up"
) -> Value:
    if x.dtype == to:
        return x
    if isinstance(x, Tensor):
        return b.cast(x, to)
    if to.kind == "O":
        raise Unsupported("only a number type can be cast to")
    if to.name == "float8_e8m0fnu":
        x = _power_of_two(x.astype(np.float64), saturate, round_mode)
    elif saturate and (largest := _LARGEST_FLOAT8.get(to.name)):
        x = np.clip(x.astype(np.float64), -largest, largest)
    elif to.name in ("int2", "uint2", "int4", "uint4") and "float" in x.dtype.name:
        x = np.rint(x.astype(np.float64))  # Only these round to nearest.
    elif x.dtype in kinds.OF_16_BITS:
        x = x.astype(np.float32)
    elif x.dtype.isbuiltin != 1:  # NumPy has no cast from one narrow type to another.
        x = x.astype(np.int64 if "int" in x.dtype.name else np.float64)
    return np.asarray(x).astype(to)


@rule("CastLike", folds=True, types=kinds.ANY, typed_by=1)
def cast_like(
    b: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return cast(b, x, to=like.dtype, saturate=saturate, round_mode=round_mode)
