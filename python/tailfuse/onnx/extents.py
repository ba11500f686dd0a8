"""Known values whose elements follow dimensions: a shape, and the arithmetic on it."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tailfuse.frontend.sizes import is_open
from tailfuse.onnx import kinds
from tailfuse.onnx.model import Array, Node, Shape

_MOST_ELEMENTS = 1024
_MOST_SIZES = 16  # As many as pads have. Arithmetic on more is left to the engine, as data.
_LARGEST_EXACT = {"int64": None, "int32": (1 << 31) - 1, "float32": 1 << 24, "float64": 1 << 48}


@dataclass(eq=False, repr=False)
class Extents:
    """It stands where an array would, until something needs its values."""

    items: Sequence[int]  # Row-major. They are whole numbers, whatever the type.
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return len(self.items)

    def fixed(self) -> Array:
        return np.array(list(map(int, self.items))).astype(self.dtype).reshape(self.shape)


Known = Extents | Array


def of(items: Sequence[int], shape: Shape, dtype: Any = np.int64) -> Known:
    """An array, unless an element is open and the type holds them all exactly."""
    made = Extents(items, shape, np.dtype(dtype))
    if not any(map(is_open, items)) or made.dtype.name not in _LARGEST_EXACT:
        return made.fixed()
    most = _LARGEST_EXACT[made.dtype.name]
    return made if most is None or all(-most <= x <= most for x in items) else made.fixed()


def is_whole(x: Any) -> bool:
    if not isinstance(x, np.ndarray):
        return isinstance(x, Extents)
    if x.size > _MOST_ELEMENTS or x.dtype.kind not in "ibf":
        return False
    return x.dtype.kind != "f" or bool(((x == np.rint(x)) & (np.abs(x) <= 1 << 24)).all())


def _items(x: Known) -> Sequence[int]:
    return x.items if isinstance(x, Extents) else [int(each) for each in x.ravel()]


def _spread(x: Known, shape: Shape) -> list[int]:
    items, places = _items(x), np.arange(x.size).reshape(x.shape)
    return [items[i] for i in np.broadcast_to(places, shape).ravel().tolist()]


def _divide(x: int, y: int) -> int:
    """Towards zero."""
    return x // y if (x >= 0) == (y > 0) else -(-x // y)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": lambda x: x if x >= 0 else -x,
    "Add": operator.add,
    "Div": _divide,
    "Max": lambda *items: max(items),
    "Min": lambda *items: min(items),
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": lambda condition, x, y: x if condition else y,
    **dict.fromkeys(("Ceil", "Floor", "Round"), lambda x: x),
}
_COMPARISONS = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
_MOVES = (
    "Concat Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze"
)


def _elementwise(node: Node, inputs: Sequence[Known]) -> list[Known] | None:
    dtype = bool if node.op in _COMPARISONS else inputs[-1].dtype
    divides = node.op in ("Div", "Mod")
    if any(node.attributes.values()) or (divides and inputs[0].dtype.kind == "f"):
        return None
    if divides and 0 in _items(inputs[1]):
        return None
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    if math.prod(shape) > _MOST_SIZES:
        return None
    function = _COMPARISONS.get(node.op) or _ARITHMETIC[node.op]
    return [of(list(map(function, *(_spread(x, shape) for x in inputs))), shape, dtype)]


def _moved(
    apply: Callable[[list[Any]], Sequence[Array]], data: Sequence[Known], rest: Sequence[Any]
) -> list[Known]:
    """The op's own rule moves the elements' numbers."""
    items: list[int] = []
    numbers = []
    for x in data:
        numbers.append(np.arange(len(items), len(items) + x.size).reshape(x.shape))
        items += _items(x)
    results = apply([*numbers, *rest])
    return [of([items[i] for i in np.ravel(x).tolist()], x.shape, data[0].dtype) for x in results]


def results(
    node: Node, inputs: Sequence[Any], apply: Callable[[list[Any]], Sequence[Array]]
) -> Sequence[Known] | None:
    """None if the node needs their values. `apply` runs it on arrays."""
    first = inputs[0]
    if node.op in _MOVES.split():
        count = len(inputs) if node.op == "Concat" else 1
        data = inputs[:count]
        moves = any(isinstance(x, Extents) for x in data) and all(map(is_whole, data))
        rest = inputs[count:]
        moves = moves and all(x is None or isinstance(x, np.ndarray) for x in rest)
        if moves and node.op in ("Expand", "Tile"):
            moves = math.prod(rest[0].ravel().tolist()) <= _MOST_SIZES
        return _moved(apply, data, rest) if moves else None
    if not all(map(is_whole, inputs)):
        return None
    if node.op == "Cast":
        to = node.attributes["to"]  # Few sizes are exact in 16 bits, so the engine rounds them.
        is_followed = to.kind in "if" and to not in kinds.OF_16_BITS
        return [of(first.items, first.shape, to)] if is_followed else None
    if node.op == "ReduceProd" and first.ndim == 1 and len(inputs) == 1:
        ones = apply([np.ones(first.shape, first.dtype)])[0]
        return [of([math.prod(first.items)], ones.shape, first.dtype)] if ones.size == 1 else None
    return _elementwise(node, inputs) if node.op in _ARITHMETIC | _COMPARISONS else None
