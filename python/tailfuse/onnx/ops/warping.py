"""Reading a picture at coordinates that are data."""

import functools
import itertools
import math
from typing import NamedTuple

from tailfuse._core import Error
from tailfuse.onnx import kinds, views
from tailfuse.onnx.builder import Builder, Value
from tailfuse.onnx.ops.table import require_one_of, rule

_CUBIC = -0.75  # The slope of Keys's kernel at 1.


class _Tap(NamedTuple):
    place: Value  # Always within the axis.
    is_inside: Value
    weight: Value | float


def _cubic_weight(b: Builder, distance: Value, *, is_near: bool) -> Value:
    a = _CUBIC
    first, *middle, last = (a + 2, -a - 3, 0, 1) if is_near else (a, -5 * a, 8 * a, -4 * a)
    total = b.scale(distance, first)
    for coefficient in middle:
        total = b.map("mul", b.map("add", total, coefficient), distance)
    return b.map("add", total, last)


def _neighbours(b: Builder, at: Value, mode: str) -> list[tuple[Value, Value | float]]:
    """Whole coordinates and their weights."""
    if mode == "nearest":
        return [(b.map("round", at), 1.0)]
    below = b.map("floor", at)
    past = b.map("sub", at, below)
    short = b.map("sub", 1, past)
    if mode == "linear":
        return [(below, short), (b.map("add", below, 1), past)]
    distances = b.map("add", past, 1), past, short, b.map("add", short, 1)
    return [
        (b.map("add", below, step), _cubic_weight(b, distance, is_near=step in (0, 1)))
        for step, distance in enumerate(distances, -1)
    ]


def _taps(
    b: Builder, coordinate: Value, extent: int, mode: str, padding: str, *, aligns: bool
) -> list[_Tap]:
    size, last = (b.cast(views.size_as_data(b, n), kinds.FLOAT32) for n in (extent, extent - 1))

    def clamped(x: Value) -> Value:
        return b.map("minimum", b.map("maximum", x, 0), last)

    at: Value = b.map("mul", b.map("add", coordinate, 1), last if aligns else size)
    at = b.scale(at if aligns else b.map("sub", at, 1), 0.5)
    if padding == "border" and mode != "cubic":  # So that an infinite one has finite weights.
        at = clamped(at)
    taps = []
    for whole, weight in _neighbours(b, at, mode):
        place = clamped(whole) if padding == "border" else whole
        if padding == "reflection":
            period = b.map("maximum", b.scale(last if aligns else size, 2), 1)
            place = b.map("remainder", whole, period)
            back = b.map("sub", period, place if aligns else b.map("add", place, 1))
            place = b.map("minimum", place, back)
        is_inside = b.map("equal", clamped(place), place)
        taps.append(
            _Tap(b.cast(b.map("where", is_inside, place, 0), kinds.INT64), is_inside, weight)
        )
    return taps


@rule("GridSample", widens=True)
def grid_sample(
    b: Builder,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    """A coordinate that is NaN gives 0."""
    mode = mode.removeprefix("bi")  # As opset 16 has them.
    require_one_of("mode", mode, "nearest", "linear", "cubic")
    require_one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    rank = x.ndim - 2
    if rank < 1 or grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        raise Error(f"a grid of shape {list(grid.shape)} does not suit shape {list(x.shape)}")
    # Each plane is one row, and so are the points: a lookup is fastest if one index changes.
    points = b.reshape(grid, [grid.shape[0], 1, math.prod(grid.shape[1:-1]), rank])
    planes = b.reshape(x, [*x.shape[:2], math.prod(x.shape[2:])])
    own = views.positions(b, x.shape[0], 2), views.positions(b, x.shape[1], 1)
    axes = [
        _taps(b, coordinate, extent, mode, padding_mode, aligns=bool(align_corners))
        for coordinate, extent in zip(views.columns(b, points)[::-1], x.shape[2:], strict=True)
    ]
    terms: list[Value] = []
    for first, *others in itertools.product(*axes):
        place, is_inside, weight = first
        for tap, extent in zip(others, x.shape[3:], strict=True):
            place = b.map("add", b.map("mul", place, views.size_as_data(b, extent)), tap.place)
            is_inside = b.map("bitwise_and", is_inside, tap.is_inside)
            weight = weight if mode == "nearest" else b.map("mul", weight, tap.weight)
        term = b.map("mul", b.apply("index", planes, *own, place, axes=[0]), weight)
        terms.append(b.map("where", is_inside, term, 0))
    total = functools.reduce(functools.partial(b.map, "add"), terms)
    return b.reshape(total, [*x.shape[:2], *grid.shape[1:-1]])
