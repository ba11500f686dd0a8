"""Builds an engine graph while keeping track of the strides that eager would give each value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tailfuse import _core
from tailfuse.frontend.builder import BaseBuilder
from tailfuse.frontend.sizes import Dimensions
from tailfuse.torch import strides
from tailfuse.torch.strides import Layout, Sizes


class Unsupported(Exception):
    """The engine cannot run an op with these arguments. The message says why."""


@dataclass(frozen=True)
class Value:
    id: int
    layout: Layout

    @property
    def shape(self) -> Sizes:
        return self.layout.shape

    def with_strides(self, new: Sequence[int]) -> "Value":
        return Value(self.id, Layout(self.shape, tuple(new)))

    def contiguous(self) -> "Value":
        return self.with_strides(strides.contiguous(self.shape))


@dataclass(frozen=True)
class Mask:
    """Ones and zeros that PyTorch draws before each call. They follow the call's other inputs."""

    value: Value
    keep: float  # The chance of a one.


Operand = Value | float


def _operand(x: Operand) -> int | float:
    if not isinstance(x, Value | int | float | _core.Size):
        raise Unsupported(f"it has an operand of type {type(x).__name__}")
    return x.id if isinstance(x, Value) else float(x)


def as_one_op(y: Value, *operands: Operand) -> Value:
    """Give a result the strides of eager's single pass over these operands."""
    layouts = [x.layout if isinstance(x, Value) else Layout((), ()) for x in operands]
    return y.with_strides(strides.pointwise(y.shape, layouts))


class Builder(BaseBuilder[Value]):
    def __init__(self, *, on_gpu: bool = False) -> None:
        self.on_gpu = on_gpu  # Eager picks some strides differently there.
        self.dimensions = Dimensions()
        self.draft = self.dimensions.trace.draft()
        self.masks: list[Mask] = []
        self.sources: list[Layout] = []
        self.applied: list[int] = []  # The id of each op.

    def source(self, layout: Layout, *, frozen: bool = False) -> Value:
        declare = self.draft.param if frozen else self.draft.input
        self.sources.append(layout)
        return Value(declare(f"in{len(self.sources) - 1}", layout.shape), layout)

    def draw_mask(self, like: Layout, keep: float) -> Mask:
        self.masks.append(Mask(self.source(Layout(like.shape, strides.preserved(like))), keep))
        return self.masks[-1]

    def apply(self, op: str, *operands: Operand | None, **attributes: Any) -> Value:
        """The result is contiguous."""
        given = [_operand(x) for x in operands if x is not None]
        try:
            result = self.draft.apply(op, given, attributes)
        except _core.Error as error:
            raise Unsupported(str(error)) from error
        self.applied.append(result)
        shape = self.draft.shape(result)
        return Value(result, Layout(shape, strides.contiguous(shape)))

    def map(self, op: str, *operands: Operand) -> Value:
        # PyTorch's arithmetic wraps a number in a tensor. Its activations do not.
        wraps = op in ("add", "sub", "mul", "div")
        tensors = [x for x in operands if wraps or isinstance(x, Value)]
        return as_one_op(self.apply(op, *operands), *tensors)
