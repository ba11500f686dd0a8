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
) -> Verdict:
    """`ours` makes the engine's contender for a verdict's rounding and tile."""
    with leaving_no_trace(device):
        expected = eager()
    finite = all(y.sum().isfinite() for y in expected if isinstance(y, torch.Tensor))
    field = []
    for rank in range(max(timing, 1)):
        call = ours(Verdict(rounding, rank))
        with leaving_no_trace(device):
            verdict = Verdict(rounding, rank, error=difference(call(), expected), finite=finite)
        if not verdict.disagrees:
            field.append((verdict, call))
        elif rank == 0:
            return replace(verdict, eager_runs=True)
    del expected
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
