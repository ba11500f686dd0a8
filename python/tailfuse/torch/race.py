"""Runs a region beside the eager ops that it replaces: to compare the results, and to time both.

A region's graph is functional, so a run changes nothing but the state of the random generators.
"""

import contextlib
import enum
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from tailfuse.torch import gpu
from tailfuse.torch.verdict import Verdict

Contender = Callable[[], Sequence[Any]]

_TOLERANCE = 1e-4
_MOST_RMS = 1.25  # Of a result of 16 bits: its RMS error over eager's,
_MOST_PEAK = 4  # and that of any element over eager's largest.
_COMPARED_AT_ONCE = 1 << 22  # Elements.
_ROUNDS = 3
_BATCH_SECONDS = 2e-3
_MOST_REPEATS = 20


class Timing(enum.IntEnum):
    """Its value is the number of the cost model's tiles that are timed against eager."""

    OFF = 0
    BEST_TILE = 1
    SEVERAL_TILES = 4


def _slices(x: torch.Tensor) -> Iterator[torch.Tensor]:
    if x.numel() <= _COMPARED_AT_ONCE:
        yield x
    else:
        for half in x.chunk(2, max(range(x.dim()), key=x.size)):
            yield from _slices(half)


def difference(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    """The largest, as a share of the tolerance. It needs little memory beside the tensors."""
    largest = []
    for got, expected in zip(ours, theirs, strict=True):
        if not isinstance(got, torch.Tensor) or got.numel() == 0:
            continue
        for x, y in zip(_slices(got), _slices(expected), strict=True):
            if not y.is_floating_point():  # These must be equal.
                largest.append(torch.where((x == y).all(), 0.0, math.inf))
                continue
            ratios = (x - y).abs_().div_(y.abs().add_(1)).nan_to_num_(math.inf, math.inf)
            largest.append(ratios.masked_fill_((x == y) | (x.isnan() & y.isnan()), 0).max())
    return float(torch.stack(largest).max()) / _TOLERANCE if largest else 0.0


def _excess(got: torch.Tensor, expected: torch.Tensor, exact: torch.Tensor) -> float:
    if not exact.is_floating_point():
        return 0.0 if ((got == expected) | (got == exact)).all() else math.inf
    norms, peaks = [], []
    for x, y, z in zip(_slices(got), _slices(expected), _slices(exact), strict=True):
        is_either = (x == y) | (x == z.to(x.dtype)) | (x.isnan() & (y.isnan() | z.isnan()))
        ours = (x - z).abs_()
        ours = ours.where(ours.isfinite(), torch.where(is_either, 0.0, math.inf))
        eagers, size = ((y - z).abs_().nan_to_num_(0, 0), z.abs().nan_to_num_(0, 0))
        rows = torch.stack([ours, eagers, size, size + 1]).reshape(4, -1)
        norms.append(torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64))
        peaks.append(rows.amax(1))

    def share(most: float, ours: float, eagers: float, size: float, more: float) -> float:
        """One rounding is always allowed, though eager may have no error after a cast."""
        return ours / (
            most * max(eagers, torch.finfo(got.dtype).eps / 4 * size) + _TOLERANCE * more
        )

    return max(
        share(_MOST_RMS, *torch.stack(norms).norm(dim=0).tolist()),
        share(_MOST_PEAK, *torch.stack(peaks).amax(0).tolist()),
    )


def excess(ours: Sequence[Any], theirs: Sequence[Any], exact: Sequence[Any]) -> float:
    """Our error as a share of what eager's allows, where that rounds to 16 bits after each op."""
    tensors = (each for each in zip(ours, theirs, exact, strict=True) if torch.is_tensor(each[0]))
    return max((_excess(*each) for each in tensors if each[0].numel()), default=0.0)


@contextlib.contextmanager
def leaving_no_trace(device: torch.device) -> Iterator[None]:
    devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=devices), torch.no_grad():
        yield


def _seconds(contenders: Sequence[Contender], device: torch.device) -> list[float]:
    """Each one's best batch of calls. They take turns, so a change of clock hits all alike."""
    repeats = [
        min(math.ceil(_BATCH_SECONDS / max(gpu.seconds(call, 1, device), 1e-6)), _MOST_REPEATS)
        for call in contenders
    ]
    rounds = [
        list(map(functools.partial(gpu.seconds, device=device), contenders, repeats))
        for _ in range(_ROUNDS)
    ]
    return [min(times) for times in zip(*rounds, strict=True)]


def race(
    eager: Contender,
    ours: Callable[[Verdict], Contender],
    rounding: str,
    timing: Timing,
    device: torch.device,
    in_float32: Contender | None = None,
) -> Verdict:
    """`ours` makes the engine's contender for a verdict's rounding and tile.

    A region with values of 16 bits has `in_float32`, against which both sides are judged.
    """
    with leaving_no_trace(device):
        expected = eager()
    with leaving_no_trace(device):
        exact = in_float32() if in_float32 else None
    tensors = (y for y in expected if isinstance(y, torch.Tensor))
    finite = all(y.sum(dtype=torch.float32).isfinite() for y in tensors)
    field = []
    for rank in range(max(timing, 1)):
        call = ours(Verdict(rounding, rank))
        with leaving_no_trace(device):
            error = (
                difference(call(), expected) if exact is None else excess(call(), expected, exact)
            )
        verdict = Verdict(rounding, rank, error=error, finite=finite)
        if not verdict.disagrees:
            field.append((verdict, call))
        elif rank == 0:
            return replace(verdict, eager_runs=True)
    del expected, exact
    if timing is Timing.OFF:
        return field[0][0]

    with leaving_no_trace(device):
        eager_seconds, *times = _seconds([eager, *(call for _, call in field)], device)
    best = times.index(min(times))
    return replace(
        field[best][0],
        eager_runs=eager_seconds < times[best],
        seconds=times[best],
        eager_seconds=eager_seconds,
    )
