"""The dense reference's indexing, attention and interpolation, and its ops on integers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailfuse import _core

Array = NDArray[Any]


def _power(x: Array, y: Array) -> Array:
    """A negative exponent gives the true power, cut towards 0."""
    whole: Array = np.power(x, np.where(y < 0, y & 1, y))
    return np.where((y < 0) & (np.abs(x) != 1), 0, whole)


# Any other pointwise op on integers is NumPy's function of the same name.
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "sub": np.subtract,
    "mul": np.multiply,
    "pow": _power,
    "relu": lambda x: np.maximum(x, 0),
    "clamp": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "trunc_divide": lambda x, y: (x - np.fmod(x, y)) // y,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
}


def integer_map(op: str, *operands: Array) -> Any:
    if op in ("floor_divide", "trunc_divide", "remainder", "fmod") and not operands[1].all():
        raise _core.Error(f"{op}: an integer is divided by 0")
    return (_ON_INTEGERS.get(op) or getattr(np, op))(*operands)


def _checked(node: _core.Node, ids: Array, extent: int) -> Array:
    wrong = ids[(ids >= extent) | (ids < (-extent if node.op in ("index", "index_put") else 0))]
    if wrong.size:
        raise _core.Error(f"{node.op}: index {wrong[0]} is out of range")
    return ids


def indexed(node: _core.Node, x: Array, *rest: Array) -> Any:
    axis = node.attributes.axes[0]
    given = rest[node.op == "index_put" :]
    ids = [
        _checked(node, each, extent) for each, extent in zip(given, x.shape[axis:], strict=False)
    ]
    if node.op == "gather":
        grid = list(np.indices(node.shape, sparse=True))
        return x[*grid[:axis], ids[0], *grid[axis + 1 :]]
    places: Any = (*[slice(None)] * axis, *ids)
    if node.op != "index_put":
        return x[places]
    y = x.copy()
    if node.attributes.accumulate:
        np.add.at(y, places, rest[0])
    else:
        y[places] = rest[0]
    return y


def attention(node: _core.Node, q: Array, k: Array, v: Array, mask: Array | None = None) -> Any:
    at = node.attributes
    if q.ndim > 2:
        k, v = (np.repeat(x, q.shape[-3] // max(x.shape[-3], 1), -3) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (at.scale[0] if at.scale else q.shape[-1] ** -0.5)
    if mask is not None:
        scores += np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    if at.causal:
        scores = np.where(np.tri(q.shape[-2], k.shape[-2], at.diagonal[0]), scores, -np.inf)
    largest = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - largest)
    return np.where(largest == -np.inf, 0, weights / weights.sum(-1, keepdims=True)) @ v


def _cubic(distance: Array) -> Any:
    near = (1.25 * distance - 2.25) * distance**2 + 1
    return np.where(distance <= 1, near, -0.75 * (distance - 1) * (distance - 2) ** 2)


def interpolated(node: _core.Node, x: Array) -> Array:
    at, is_linear = node.attributes, node.op == "upsample_linear"
    for axis in range(-len(at.shape), 0):
        old, new = x.shape[axis], at.shape[axis]
        scale = at.scale[axis] if at.scale else new / old
        if old == new and (is_linear or scale == 1):
            continue
        places = (np.arange(new) + 0.5) / scale - 0.5
        places = np.arange(new) * (old - 1) / max(new - 1, 1) if at.align_corners else places
        places = np.clip(places, 0 if is_linear else -1, old)
        taps = np.floor(places).astype(int) + np.array(
            [[0], [1]] if is_linear else [[-1], [0], [1], [2]]
        )
        weights = 1 - np.abs(places - taps) if is_linear else _cubic(np.abs(places - taps))
        picked = np.moveaxis(x, axis, -1)[..., np.clip(taps, 0, old - 1)]
        x = np.moveaxis((picked * weights).sum(-2), -1, axis)
    return x
