"""How a region's tensors cross to the engine on the CPU."""

import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from tailfuse import _core, _tensors
from tailfuse.torch import dtypes
from tailfuse.torch.translate import Plan


def _is_readable(x: torch.Tensor, reader: _core.Program | None, source: int) -> bool:
    """Where it lies."""
    address = x.data_ptr()  # A zero tensor's is 0.
    is_placed = not address % x.itemsize or (reader and reader.reads_unaligned(source))
    return bool(address and is_placed) and not x.is_neg()


def inputs(values: Sequence[Any], pinned: list[Any], reader: _core.Program | None) -> list[Any]:
    """Adds their storages to `pinned`, as a capsule holds only the tensor.

    Given the program of which they are all the sources, its unaligned weights need no copy.
    """
    made: list[Any] = []
    for x in values:
        if isinstance(x, torch.Tensor):
            pinned.append(x.untyped_storage())
            if _is_readable(x, reader, len(made)):
                made.append(to_dlpack(x))
            elif x.data_ptr() and x.is_contiguous():  # A model may have dozens of unaligned biases.
                made.append(to_dlpack(x.clone()))
            else:
                dtype = _tensors.dtype_named(dtypes.NAMES[x.dtype])
                made.append(_tensors.readable(x, "a tensor", dtype))
    return made


def outputs(results: Sequence[Any]) -> list[Any]:
    return [to_dlpack(x) for x in results if isinstance(x, torch.Tensor)]


class Borrowed:
    """Parameters that have crossed once. The engine reads their present values in each call."""

    def __init__(self, args: Sequence[Any], positions: Sequence[int], plan: Plan) -> None:
        sources = list(itertools.accumulate(isinstance(x, torch.Tensor) for x in args))
        self.held = _core.HeldInputs()
        self._storages = []
        others = set(range(len(args)))
        for i in positions:
            x = args[i].detach()  # No other thread can give this new memory.
            if _is_readable(x, plan.chosen, sources[i] - 1):
                self.held.borrow(sources[i] - 1, to_dlpack(x))
                self._storages.append(weakref.ref(x.untyped_storage()))
                others.remove(i)
        self.others = sorted(others)

    def pin(self) -> list[Any] | None:
        storages = list(map(operator.call, self._storages))
        return None if None in storages else storages


class Lender:
    """It borrows parameters that two calls in a row have had at the same addresses."""

    def __init__(self) -> None:
        self._latest: tuple[object, Borrowed | None] = None, None

    def lend(
        self, args: Sequence[Any], positions: Sequence[int], plan: Plan, pinned: list[Any]
    ) -> Borrowed | None:
        """A plan's graph stands for the layouts. It adds the storages to `pinned`."""
        stamp = plan.graph, list(map(torch.Tensor.data_ptr, map(args.__getitem__, positions)))
        before, borrowed = self._latest
        if stamp == before:
            borrowed = borrowed or Borrowed(args, positions, plan)
            if (storages := borrowed.pin()) is not None:
                pinned += storages
                self._latest = stamp, borrowed
                return borrowed
        self._latest = stamp, None
        return None
