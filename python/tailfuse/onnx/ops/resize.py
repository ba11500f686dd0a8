"""Resize and Upsample, an axis at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tailfuse._core import Error
from tailfuse.frontend import recipes
from tailfuse.frontend.sizes import is_open
from tailfuse.onnx import sampling, upsampling, views
from tailfuse.onnx.builder import Builder, Value, require_modest
from tailfuse.onnx.model import Array
from tailfuse.onnx.ops.table import require_one_of, rule

_MOST_EXACT = 1 << 22  # Below this, float32 tells positions apart to a quarter.
# With these, an axis that grows by a whole factor is sampled alike around each of its elements.
_SHORT = 5  # The taps of its middle element stay inside it.
_PERIODIC = ("asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(eq=False, repr=False)
class _Axis:
    """How one axis of the input is resized."""

    extent: int
    outputs: int
    scale: float
    roi: tuple[float, float] = (0.0, 1.0)

    def stand_in(self, transformation: str) -> "_Axis | None":
        """A short axis that is sampled alike, if this one is open and grows by a whole factor."""
        if not is_open(self.extent) or transformation not in _PERIODIC or self.scale % 1:
            return None
        factor = int(self.scale)
        if factor > sampling.MOST_PHASES or self.outputs != self.extent * factor:
            return None
        return _Axis(_SHORT, _SHORT * factor, factor)

    def positions(self, transformation: str) -> Any:
        """Where each output lies in the input."""
        require_modest([self.outputs, 8])
        i, last = np.arange(self.outputs, dtype=np.float64), self.extent - 1
        along = i / (self.outputs - 1) if self.outputs > 1 else None
        centres = (i + 0.5) / self.scale - 0.5
        match transformation:
            case "half_pixel":
                return centres
            case "half_pixel_symmetric":
                return centres + (self.extent - self.outputs / self.scale) / 2
            case "pytorch_half_pixel":
                return i if along is None else centres
            case "tf_half_pixel_for_nn":
                return centres + 0.5
            case "asymmetric":
                return i / self.scale
            case "align_corners":
                return i if along is None else along * last
            case "tf_crop_and_resize":
                start, end = self.roi
                return (start + (end - start) * (i + 0.5 if along is None else along)) * last
        raise Error(f"coordinate_transformation_mode {transformation!r} is unknown")


class _Filter(NamedTuple):
    cubic: float | None  # Its coefficient, or None for a linear one.
    antialias: bool
    exclude_outside: bool

    def taps(self, axis: _Axis, positions: Array) -> tuple[Array, Array]:
        narrowing = min(axis.scale, 1) if self.antialias else 1
        reach = math.ceil((1 if self.cubic is None else 2) / narrowing)
        require_modest([len(positions), 2 * reach])
        indices = np.floor(positions).astype(np.int64)[:, None] + np.arange(1 - reach, 1 + reach)
        d = np.abs(indices - positions[:, None]) * narrowing
        if (a := self.cubic) is None:
            weights = np.maximum(1 - d, 0)
        else:
            near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
            weights = np.select([d <= 1, d < 2], [near, far])
        if self.exclude_outside:
            weights[(indices < 0) | (indices >= axis.extent)] = 0
        return indices.clip(0, axis.extent - 1), weights / weights.sum(axis=1, keepdims=True)


def _scaled(extent: int, scale: float) -> int:
    if is_open(extent) and scale.is_integer() and (scale == 1 or extent * int(scale) < _MOST_EXACT):
        return extent * int(scale)
    step = round(1 / scale)
    is_its_inverse = step > 1 and np.float32(1 / step) == scale and step * scale >= 1
    if is_open(extent) and is_its_inverse and extent < _MOST_EXACT:
        return extent // step
    return int(np.float32(extent * scale))


def _ratio(extent: int, outputs: int) -> float:
    return (recipes.repeats(extent, outputs) or outputs / extent) if extent else math.nan


def _wanted(extents: list[int], scales: Any, sizes: Any) -> tuple[list[int], list[float]]:
    """The outputs, and the scales if they were given."""
    outputs, scales = views.ints(sizes), [] if scales is None else np.ravel(scales).tolist()
    if sorted((len(outputs), len(scales))) != [0, len(extents)]:
        raise Error(f"it needs either scales or sizes, with {len(extents)} entries")
    if any(n < 0 for n in outputs) or not all(0 < each < math.inf for each in scales):
        raise Error(f"its scales must be positive and its sizes not negative: {outputs or scales}")
    return outputs or list(map(_scaled, extents, scales)), scales  # In float32, 10 * 0.7 is 7.


def _axes(extents: list[int], outputs: list[int], scales: list[float], policy: str) -> list[_Axis]:
    if not scales:
        require_one_of("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
        scales = list(map(_ratio, extents, outputs))
        if policy != "stretch":
            ratios = [scale for scale in scales if not math.isnan(scale)] or [1]
            scales = [(min if policy == "not_larger" else max)(ratios)] * len(extents)
            outputs = [int(scales[0] * n + 0.5) for n in extents]
    return list(map(_Axis, extents, outputs, scales))


def _nearest(b: Builder, x: Value, sources: dict[int, Array], factors: dict[int, int]) -> Value:
    """One upsample takes the axes that round as it does, as those with factors do."""
    shape = [n * factors.get(axis, 1) for axis, n in enumerate(x.shape)]
    for axis, indices in sources.items():
        shape[axis] = len(indices)
        if not indices.size or not recipes.is_upsampling(indices, int(x.shape[axis])):
            x = sampling.sample(b, x, axis, indices[:, None])
    changed = [axis for axis in range(x.ndim) if shape[axis] != x.shape[axis]]
    if not changed:
        return x
    return recipes.gather(b, "upsample", x, x.ndim - changed[0], shape=shape[changed[0] :])


@rule("Resize", known=["roi", "scales", "sizes"], sizes=["sizes"])
def resize(
    b: Builder,
    x: Value,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    require_one_of("mode", mode, "nearest", "linear", "cubic")
    require_one_of("nearest_mode", nearest_mode, *_ROUNDINGS)
    transformation, early = coordinate_transformation_mode, b.opset < 11
    if early:  # The scales were the second input.
        scales, transformation = roi, "asymmetric"
    chosen = views.resolve_all(views.ints(axes) or None, x.ndim)
    extents, policy = [x.shape[axis] for axis in chosen], keep_aspect_ratio_policy
    outputs, scales = _wanted(extents, scales, sizes)
    by_axis, y = dict(zip(chosen, outputs, strict=True)), None
    is_usual = mode == "linear" or (mode, cubic_coeff_a, exclude_outside) == ("cubic", -0.75, 0)
    is_floor = (mode, nearest_mode, transformation) == ("nearest", "floor", "asymmetric")
    if policy == "stretch" and is_usual and not antialias:
        given = dict(zip(chosen, scales, strict=False))
        y = upsampling.as_pytorch(b, x, by_axis, given, f"upsample_{mode}", transformation)
    elif policy == "stretch" and is_floor and all(map(float.is_integer, scales)):
        y = upsampling.rounded_down(b, x, by_axis)
    if y is not None:
        return y
    resized = dict(zip(chosen, _axes(extents, outputs, scales, policy), strict=True))
    shape = [resized[i].outputs if i in resized else n for i, n in enumerate(x.shape)]
    if 0 in shape:
        return np.empty(shape, x.dtype)
    if 0 in x.shape:
        raise Error(f"shape {list(x.shape)} has no elements to fill {shape} from")
    interpolation = _Filter(
        cubic_coeff_a if mode == "cubic" else None, bool(antialias), bool(exclude_outside)
    )
    dtype, x = x.dtype, x if mode == "nearest" else b.widened(x)  # As its taps' weights are.
    sources, factors, before, after = {}, {}, [0] * x.ndim, [0] * x.ndim

    def nearest(axis: _Axis, positions: Array) -> Array:
        rounding = ("ceil" if axis.scale < 1 else "floor") if early else nearest_mode
        # The scale is a float32, and 6 / 1.2 must not round down to 4.
        indices = _ROUNDINGS[rounding](positions.astype(np.float32).astype(np.float64))
        return indices.astype(np.int64).clip(0, axis.extent - 1)

    # The last axis first: its strided writes cost least while the tensor is still small.
    for i, (index, axis) in sorted(enumerate(resized.items()), key=lambda each: -each[1][0]):
        if transformation == "tf_crop_and_resize" and roi is not None and roi.size:
            axis.roi = float(roi[i]), float(roi[i + len(resized)])
        if (axis.scale, axis.roi, axis.outputs) == (1, (0, 1), axis.extent):
            continue
        if short := axis.stand_in(transformation):
            at, factor = short.positions(transformation), int(axis.scale)
            if mode == "nearest" and recipes.is_upsampling(nearest(short, at), _SHORT):
                factors[index] = factor
                continue
            if mode != "nearest" and not exclude_outside:
                taps, weights = interpolation.taps(short, at.reshape(_SHORT, -1)[_SHORT // 2])
                x = sampling.enlarge(b, x, index, taps - _SHORT // 2, weights)
                continue
        axis.extent, axis.outputs = int(axis.extent), int(axis.outputs)
        positions = axis.positions(transformation)
        if transformation == "tf_crop_and_resize":
            inside = (positions >= 0) & (positions <= axis.extent - 1)
            positions, before[index] = positions[inside], int(inside.argmax())
            after[index] = axis.outputs - before[index] - len(positions)
        if mode != "nearest":
            x = sampling.sample(b, x, index, *interpolation.taps(axis, positions))
            continue
        sources[index] = nearest(axis, positions)
    x = b.cast(_nearest(b, x, sources, factors), dtype)
    return views.pad(b, x, before, after, fill=extrapolation_value)


@rule("Upsample", known=["scales"])
def upsample(b: Builder, x: Value, scales: Any, *, mode: str = "nearest") -> Value:
    if b.opset >= 11:
        raise Error("Resize took its place in opset 10")
    return resize(b, x, scales, mode=mode)
