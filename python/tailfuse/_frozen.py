"""What is kept for a model's weights under `freeze`."""

import weakref
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

_Kept = TypeVar("_Kept")


class FrozenWeights(Generic[_Kept]):
    """One entry for each set of weight objects, dropped as soon as any of them is.

    Addresses would not do as keys: new weights often land where freed ones were.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[int, ...], tuple[_Kept, list[object]]] = {}

    def kept_for(self, weights: Sequence[object], make: Callable[[], _Kept]) -> _Kept:
        key = tuple(map(id, weights))
        if (entry := self._entries.get(key)) is not None:
            return entry[0]
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := owner()) is not None:
                alive._entries.pop(key, None)

        kept = make()
        try:
            self._entries[key] = kept, [weakref.ref(weight, forget) for weight in weights]
        except TypeError:
            return kept  # Weights whose end cannot be seen are packed on each call.
        return kept
