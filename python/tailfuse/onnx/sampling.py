"""Reading any positions along an axis, for Gather and Resize, with slices alone.

Output i is the sum over taps t of weights[i, t] * x[indices[i, t]]. A *run* is a stretch of outputs
whose indices advance evenly, so each tap is one slice. Scaling by p / q repeats its steps every p
outputs, so the outputs are first dealt into as many phases as makes the fewest runs.
"""

import functools

import numpy as np

from tailfuse.frontend.sizes import Span
from tailfuse.onnx import views
from tailfuse.onnx.builder import Builder, Value
from tailfuse.onnx.model import Array

MOST_PHASES = 32


def _runs(indices: Array) -> list[slice]:
    steps = np.diff(indices, axis=0)
    # Step j leads from output j to j + 1. Each of these is the first of a new size.
    changes = np.flatnonzero((steps[1:] != steps[:-1]).any(axis=1)) + 1
    runs, start = [], 0
    for change in changes.tolist():
        if change > start:
            runs.append(slice(start, change + 1))
            start = change + 1
    return [*runs, slice(start, len(indices))]


def _run(b: Builder, x: Value, axis: int, indices: Array, weights: Array) -> Value:
    terms = []
    for taps, factors in zip(indices.T, weights.T, strict=True):
        if not factors.any():
            continue
        first, last = int(taps[0]), int(taps[-1])
        step = int(taps[1]) - first if first != last else 1
        term = views.select(b, x, {axis: Span(first, (last - first) // step + 1, step)})
        if (factors == factors[0]).all():
            terms.append(b.scale(term, float(factors[0])))
        else:
            terms.append(b.map("mul", term, factors.reshape(-1, *[1] * (x.ndim - axis - 1))))
    total = functools.reduce(functools.partial(b.map, "add"), terms)
    return views.broadcast(b, total, [*x.shape[:axis], len(indices), *x.shape[axis + 1 :]])


def _interleaved(b: Builder, phases: list[Value], axis: int) -> Value:
    if len(phases) == 1:
        return phases[0]
    shape = phases[0].shape
    before, extent, after = shape[:axis], shape[axis], shape[axis + 1 :]
    columns = [b.reshape(each, [*before, extent, 1, *after]) for each in phases]
    return b.reshape(views.concat(b, columns, axis + 1), [*before, extent * len(phases), *after])


def sample(b: Builder, x: Value, axis: int, indices: Array, weights: Array | None = None) -> Value:
    """`indices` and `weights` are [outputs, taps]. Without weights, each is 1."""
    count = len(indices)
    if count == 0:
        return views.select(b, x, {axis: Span(0, 0)})
    factors = np.ones(indices.shape, np.float32) if weights is None else weights.astype(np.float32)
    periods = [p for p in range(1, MOST_PHASES + 1) if count % p == 0]
    period = min(periods, key=lambda p: sum(len(_runs(indices[i::p])) for i in range(p)))
    phases = []
    for phase in range(period):
        own, own_factors = indices[phase::period], factors[phase::period]
        parts = [_run(b, x, axis, own[run], own_factors[run]) for run in _runs(own)]
        phases.append(views.concat(b, parts, axis))
    return _interleaved(b, phases, axis)


def enlarge(b: Builder, x: Value, axis: int, offsets: Array, weights: Array) -> Value:
    """By a whole factor, at any extent. Both are [phases, taps], and the edges repeat."""
    used = offsets[weights != 0]
    low, high = max(-int(used.min()), 0), max(int(used.max()), 0)
    rest, extent = [0] * (x.ndim - axis - 1), x.shape[axis]
    padded = views.pad(b, x, [low, *rest], [high, *rest], "edge")
    phases = []
    for taps, factors in zip(offsets.tolist(), weights.astype(np.float32).tolist(), strict=True):
        terms = [
            b.scale(views.select(b, padded, {axis: Span(low + tap, extent)}), factor)
            for tap, factor in zip(taps, factors, strict=True)
            if factor
        ]
        phases.append(functools.reduce(functools.partial(b.map, "add"), terms))
    return _interleaved(b, phases, axis)
