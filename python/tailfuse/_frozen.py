"""What is kept for a model's weights under `freeze`, and how a change in them is noticed."""

import contextlib
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from tailfuse import _core, _cuda, _tensors
from tailfuse._tensors import Array, is_lazy, is_torch

_Stretch = tuple[int, int]  # An address, and a count of bytes.

_SAMPLES = 4  # Of a weight whose writes nothing counts. Each costs a call one cache miss or two.
_SAMPLE_ELEMENTS = 16

_copies: weakref.WeakValueDictionary[object, Array] = weakref.WeakValueDictionary()


def _shared_copy(array: Array) -> Array:
    """One aligned copy serves every region and program that reads these values."""
    values = _tensors.without_repeats(array)
    key = values.ctypes.data, values.shape, values.strides, values.dtype
    bits = f"i{values.itemsize}"
    copy = _copies.get(key)
    if copy is None or not np.array_equal(copy.view(bits), values.view(bits)):
        copy = _copies[key] = values.copy("K")
    return np.broadcast_to(copy, array.shape)


def _samples(address: int, array: Array, steps: Sequence[int]) -> Iterator[_Stretch]:
    """Along the diagonal. `steps` count bytes."""
    shape, size = array.shape, array.itemsize
    for sample in range(_SAMPLES):
        index = [(extent - 1) * sample // (_SAMPLES - 1) for extent in shape]
        count = 1
        if size in steps:
            axis = max(range(len(shape)), key=lambda a: (steps[a] == size, shape[a]))
            count = min(_SAMPLE_ELEMENTS, shape[axis])
            index[axis] = min(index[axis], shape[axis] - count)
        yield address + sum(map(operator.mul, index, steps)), size * count


def _watched(weight: Any, array: Array, *, is_copied: bool) -> Iterable[_Stretch]:
    """The values that each call compares, where no count of writes would show a change."""
    if isinstance(weight, np.ndarray):
        address, steps, is_counted = array.ctypes.data, list(array.strides), False
    elif is_torch(weight) and not weight._is_zerotensor():
        address, steps = weight.data_ptr(), [array.itemsize * step for step in weight.stride()]
        is_counted = not (weight.is_inference() or weight.is_shared())  # With other processes.
    else:
        return ()
    if is_copied and array.ndim == 1:
        # Training moves a norm's statistics without counting the write. The engine compares
        # vectors for that reason, but here it would see only the copy.
        if steps[0] == array.itemsize:
            return [(address, array.nbytes)]
        return [(address + i * steps[0], array.itemsize) for i in range(array.size)]
    return () if is_counted else dict.fromkeys(_samples(address, array, steps))


def _place(weight: Any) -> object:
    if is_torch(weight):
        version = None if weight.is_inference() else weight._version
        return weight.data_ptr(), weight.shape, weight.stride(), weight.is_neg(), version
    if isinstance(weight, np.ndarray):
        return _core.places([weight])
    return None if _cuda.is_cuda(weight) else _core.places([_tensors.view(weight, "a param", None)])


class Kept:
    """For some weights as they are now. It keeps neither them nor their memory alive."""

    def __init__(self, weights: Sequence[Any], *, on_cpu: bool) -> None:
        self.cache = _core.WeightCache()
        self.copies: dict[int, Any] = {}  # To be read in place of the weights at these positions.
        storages = [x.untyped_storage() for x in weights if is_torch(x)]
        self.storages = list(map(weakref.ref, storages))
        self._are_arrays = all(isinstance(x, np.ndarray) for x in weights)
        self._stamped = self._stamp(weights)
        watched: list[_Stretch] = []
        for i, weight in enumerate(weights):
            if not on_cpu:
                if is_lazy(weight):
                    self.copies[i] = _tensors.resolved(weight)
                continue
            array = _tensors.view(weight, "a param", None)
            if not array.flags.aligned:
                self.copies[i] = _shared_copy(array)
            elif is_lazy(weight):
                self.copies[i] = array
            if array.size:
                watched += _watched(weight, array, is_copied=i in self.copies)
        self._watch = _core.Watch(watched) if watched else None

    def pin(self) -> list[Any] | None:
        """The memory of PyTorch's weights, to be held while it is read. None if any is gone."""
        storages = list(map(operator.call, self.storages))
        return None if None in storages else storages

    def is_current(self, weights: Sequence[Any]) -> bool:
        if self._watch is None:
            return self._stamp(weights) == self._stamped
        pinned = self.storages and self.pin()
        return pinned is not None and self._stamp(weights) == self._stamped and self._watch.holds()

    def has_same_values(self) -> bool:
        """As far as it can tell without the weights' stamp."""
        pinned = self.pin()
        return pinned is not None and (self._watch is None or self._watch.holds())

    def _stamp(self, weights: Sequence[Any]) -> object:
        """Each weight's address, layout and count of writes."""
        return _core.places(weights) if self._are_arrays else list(map(_place, weights))


_Kept = TypeVar("_Kept", bound=Kept)


class FrozenWeights(Generic[_Kept]):
    """One entry for each set of weight objects, dropped as soon as any of them or its memory is.

    Addresses would not do as keys: new weights often land where freed ones were.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[int, ...], tuple[_Kept, list[object]]] = {}

    def kept_for(self, weights: Sequence[object], make: Callable[[], _Kept]) -> _Kept:
        key = tuple(map(id, weights))
        if (entry := self._entries.get(key)) is not None and entry[0].is_current(weights):
            return entry[0]
        del entry  # So that the old copies are freed before the new are made.
        self._entries.pop(key, None)
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := owner()) is not None:
                alive._entries.pop(key, None)

        kept = make()
        # It stays out, and is made on each call, if the end of a weight is past or cannot be seen.
        if (storages := kept.pin()) is not None:
            with contextlib.suppress(TypeError):
                self._entries[key] = kept, [weakref.ref(x, forget) for x in (*weights, *storages)]
        return kept
