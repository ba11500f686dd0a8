"""Packed weights under `freeze`."""

import weakref
from collections.abc import Sequence

from tailfuse import _core


class FrozenWeights:
    """One cache for each set of weight objects, dropped as soon as any of them is.

    Addresses would not do as keys: new weights often land where freed ones were.
    """

    def __init__(self) -> None:
        self._caches: dict[tuple[int, ...], tuple[_core.WeightCache, list[object]]] = {}

    def cache_for(self, weights: Sequence[object]) -> _core.WeightCache:
        key = tuple(map(id, weights))
        if (entry := self._caches.get(key)) is not None:
            return entry[0]
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := owner()) is not None:
                alive._caches.pop(key, None)

        cache = _core.WeightCache()
        try:
            self._caches[key] = cache, [weakref.ref(weight, forget) for weight in weights]
        except TypeError:
            return cache  # Weights whose end cannot be seen are packed on each call.
        return cache
