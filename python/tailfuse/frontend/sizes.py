"""Extents that follow a graph's dimensions.

Such an extent is a `_core.Size`, which rules compute with as with an int. Comparing it narrows the
shapes that the translation serves, and using its value, in NumPy or in a `range`, narrows them to
one. So a rule that only looks for a short cut asks `alike`, which narrows nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

from tailfuse import _core
from tailfuse._core import Error, alike

_LONGEST = 1 << 48  # No axis is longer.


def is_open(extent: object) -> bool:
    return isinstance(extent, _core.Size)


def always(extent: int, value: int) -> bool:
    return not is_open(extent) and extent == value


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, own in enumerate(shape, len(result) - len(shape)):
            if always(result[axis], 1) or not (always(own, 1) or own == result[axis] or own == 1):
                if own < 0 or result[axis] != 1:
                    raise Error(f"shapes {', '.join(map(str, map(list, shapes)))} do not broadcast")
                result[axis] = own
    return tuple(result)


class Span(NamedTuple):
    """The indices that a slice takes from an axis."""

    start: int
    length: int
    step: int = 1

    @classmethod
    def of(cls, extent: int, start: int | None, end: int | None, step: int = 1) -> Self:
        """As Python slices. A negative step needs both ends."""
        if step == 0:
            raise ValueError("a slice's step cannot be 0")
        low, high = (0, extent) if step > 0 else (-1, extent - 1)

        def place(index: int) -> int:
            if not is_open(index) and abs(index) >= _LONGEST:
                return high if index > 0 else low
            return max(index + extent, low) if index < 0 else min(index, high)

        first, stop = place(start or 0), high if end is None else place(end)
        reach = stop - first if step > 0 else first - stop
        return cls(first, max((reach - 1) // min(abs(step), _LONGEST) + 1, 0), step)

    def is_all_of(self, extent: int) -> bool:
        return self.step == 1 and alike([self.start, self.length], [0, extent])


class Dimensions:
    """Those of one translation. Extents of one name share a dimension where they are equal."""

    def __init__(self) -> None:
        self.trace = _core.Trace()
        self.count = 0
        self._named: dict[str, tuple[int, int]] = {}

    def extent(self, name: str, value: int) -> tuple[int, int | None]:
        """The extent, and the number of its dimension. An empty axis stays fixed, and has none."""
        first = self._named.get(name)
        if first and _core.example(first[0]) == value:
            return first
        if value <= 0:
            return value, None
        size = self.trace.add_dimension(f"{name}_{self.count}" if first else name, value)
        self.count += 1
        # The comparison keeps this translation from the shapes that one dimension would serve.
        if not first or size == first[0]:
            self._named[name] = size, self.count - 1
        return size, self.count - 1
