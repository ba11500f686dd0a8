"""Calls that change an input which shares memory with another.

A traced graph holds for the overlaps of its example alone, and Dynamo does not guard them.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from tailfuse.torch import strides
from tailfuse.torch.recording import record_fallbacks
from tailfuse.torch.strides import Layout

_FALLBACK = [("the whole graph", "it changes an input that overlaps another")]


class _Overlap(NamedTuple):
    changed: int  # The positions of the two inputs.
    other: int
    offsets: tuple[int, int] | None  # None if they are of different storages.


def _span(x: torch.Tensor) -> range:
    length = strides.reach(Layout(x.shape, x.stride())) * x.element_size()
    return range(x.data_ptr(), x.data_ptr() + length)


def _has_memory(x: Any) -> bool:
    return type(x) in (torch.Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_meta


def _neighbours(args: Sequence[Any], positions: Sequence[int]) -> Iterator[list[int]]:
    """Groups of inputs whose storages share addresses. Most calls have none."""
    storages = [(args[i].untyped_storage(), i) for i in positions]
    group: list[int] = []
    end = 0
    for start, length, i in sorted((each.data_ptr(), each.nbytes(), i) for each, i in storages):
        if start >= end:
            if len(group) > 1:
                yield group
            group = []
        group.append(i)
        end = max(end, start + length)
    yield group


def _overlaps(args: Sequence[Any], positions: Sequence[int], changed: set[int]) -> set[_Overlap]:
    found = set()
    for group in _neighbours(args, positions):
        for i, j in itertools.product(changed.intersection(group), group):
            x, y = args[i], args[j]
            if i != j and (a := _span(x)) and (b := _span(y)) and (a[0] in b or b[0] in a):
                shared = x.untyped_storage() is y.untyped_storage()
                offsets = int(x.storage_offset()), int(y.storage_offset())
                found.add(_Overlap(i, j, offsets if shared else None))
    return found


def changed_inputs(count: int) -> list[int]:
    """The positions of those that the graph being compiled may change."""
    traced = torch._guards.TracingContext.get().fw_metadata
    if traced is not None and not any(each.mutates_data for each in traced.input_info):
        return []
    if traced is None or len(traced.input_info) != count:  # Tracing has merged or split some.
        return list(range(count))
    return [i for i, each in enumerate(traced.input_info) if each.mutates_data]


def checked(
    compiled: Callable[..., Any],
    eager: Callable[..., Any],
    example: Sequence[Any],
    changed: Sequence[int],
    *,
    strict: bool,
) -> Callable[..., Any]:
    if not changed or len(example) < 2:
        return compiled
    positions = [i for i, x in enumerate(example) if _has_memory(x)]
    written = set(changed)
    # Tracing sees no overlap between storages, such as two that wrap one NumPy array.
    traced = {each for each in _overlaps(example, positions, written) if each.offsets}

    def call(*args: Any) -> Any:
        if _overlaps(args, positions, written) == traced:
            return compiled(*args)
        record_fallbacks(_FALLBACK, strict=strict)
        return eager(*args)

    return call
