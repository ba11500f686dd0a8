"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass

from tailfuse._core import Error
from tailfuse.frontend.sizes import is_open
from tailfuse.onnx.model import Unsupported
from tailfuse.onnx.ops.table import require_one_of

Ints = Sequence[int] | None


@dataclass(eq=False, repr=False)
class Axis:
    """A window along one axis of the input, with the padding at either end."""

    extent: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def room(self) -> int:
        return self.before + self.extent + self.after - self.span

    @property
    def has_fixed_padding(self) -> bool:
        return not is_open(self.before) and not is_open(self.after)

    def share(self, total: int, auto_pad: str) -> None:
        """The odd one goes after for SAME_UPPER, and otherwise before."""
        self.before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        self.after = total - self.before

    def outputs(self, ceil_mode: bool = False) -> int:
        if not ceil_mode:
            return self.room // self.stride + 1
        # One window is dropped if it starts past the input.
        over = self.room + self.stride - self.before - self.extent
        if over <= self.stride:
            return (self.room + self.stride - 1 - max(over, 0)) // self.stride + 1
        return (self.room + self.stride - 1) // self.stride


def output_extents(axes: Sequence[Axis], ceil_mode: bool = False) -> list[int]:
    """A window that is longer than its axis by one stride has no outputs.

    Runtimes disagree on any other that is too long, so that is refused unless the axis is empty.
    """
    if any(a.extent and a.outputs(ceil_mode) < 1 and a.room != -a.stride for a in axes):
        raise Error(f"the window {[a.taps for a in axes]} does not fit {[a.extent for a in axes]}")
    return [max(axis.outputs(ceil_mode), 0) for axis in axes]


def spatial_axes(
    shape: Sequence[int],
    kernel: Sequence[int],
    auto_pad: str,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
) -> list[Axis]:
    """With the padding that `auto_pad` means for a sliding window."""
    rank = len(kernel)
    if rank > 3 and len(shape) == rank + 2:
        raise Unsupported(f"its kernel has {rank} axes, and the engine takes 3")
    if not rank or len(shape) != rank + 2:
        raise Error(
            f"a kernel of shape {list(kernel)} does not suit an input of shape {list(shape)}"
        )
    auto_pad = auto_pad or "NOTSET"
    require_one_of("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0, 0] * rank
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
        raise Error(f"strides, dilations or pads have the wrong length for {rank} spatial axes")
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise Error("kernel extents, strides and dilations must be positive, and pads not negative")
    axes = list(map(Axis, shape[2:], kernel, strides, dilations, pads[:rank], pads[rank:]))
    for axis in axes:
        if auto_pad != "NOTSET":
            total = (axis.extent - 1) // axis.stride * axis.stride + axis.span - axis.extent
            total = total if axis.span >= axis.stride else max(total, 0)
            axis.share(0 if auto_pad == "VALID" else total, auto_pad)
    return axes
