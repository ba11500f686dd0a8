"""Builds an engine graph while keeping track of the strides that eager would give each value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tailfuse import _core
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


@dataclass(frozen=True)
class Mask:
    """Ones and zeros that PyTorch draws before each call. They follow the call's other inputs."""

    value: Value
    keep: float  # The chance of a one.


Operand = Value | float


class Builder:
    def __init__(self, *, on_gpu: bool = False) -> None:
        self.on_gpu = on_gpu  # Eager picks some strides differently there.
        self.graph = _core.Graph()
        self.masks: list[Mask] = []
        self.sources: list[Layout] = []

    def source(self, layout: Layout, *, frozen: bool = False) -> Value:
        declare = self.graph.param if frozen else self.graph.input
        self.sources.append(layout)
        return Value(declare(f"in{len(self.sources) - 1}", layout.shape), layout)

    def draw_mask(self, like: Layout, keep: float) -> Mask:
        self.masks.append(Mask(self.source(Layout(like.shape, strides.preserved(like))), keep))
        return self.masks[-1]

    def apply(self, op: str, *operands: Operand | None, **attributes: Any) -> Value:
        """Add an op with a contiguous result, leaving out operands that are None."""
        ids = [self._id(operand) for operand in operands if operand is not None]
        named = _core.Attributes()
        for name, value in attributes.items():
            setattr(named, name, value)
        try:
            result = self.graph.apply(op, ids, named)
        except _core.Error as error:
            raise Unsupported(str(error)) from error
        shape = tuple(self.graph.shape(result))
        return Value(result, Layout(shape, strides.contiguous(shape)))

    def map(self, op: str, *operands: Operand) -> Value:
        result = self.apply(op, *operands)
        # PyTorch's arithmetic wraps a number in a tensor. Its activations do not.
        wraps = op in ("add", "sub", "mul", "div")
        layouts = [
            x.layout if isinstance(x, Value) else Layout((), ())
            for x in operands
            if wraps or isinstance(x, Value)
        ]
        return result.with_strides(strides.pointwise(result.shape, layouts))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.apply("reshape", x, shape=shape)

    def _id(self, operand: Operand) -> int:
        if isinstance(operand, Value):
            return operand.id
        if not isinstance(operand, int | float):
            raise Unsupported(f"it has an operand of type {type(operand).__name__}")
        return self.graph.constant(float(operand))
