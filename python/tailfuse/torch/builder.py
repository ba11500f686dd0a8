"""Builds an engine graph while keeping track of the strides that eager would give each value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tailfuse import _core
from tailfuse.frontend.builder import BaseBuilder
from tailfuse.frontend.sizes import Dimensions, is_open
from tailfuse.torch import dtypes, gpu, strides
from tailfuse.torch.strides import Layout, Sizes

_EXACT_INTEGERS = 1 << 53  # The engine takes a number as a float64.

_COMPARISONS = "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"
# The pointwise ops that keep integers as they are. The others make floats of them.
_ON_INTEGERS = {
    *("copy", "minimum", "maximum", "clamp", "neg", "abs", "sign", "relu", "add", "sub", "mul"),
    *("pow", "floor_divide", "trunc_divide", "remainder", "fmod", "shift_left", "shift_right"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"),
    *_COMPARISONS,
}
# These may fail on a call's values.
_LOOKS_UP = "embedding", "index_select", "gather", "index", "index_put"
_DIVIDES = "floor_divide", "trunc_divide", "remainder", "fmod"
_ON_BOOLS = {"add": "bitwise_or", "mul": "bitwise_and", "sign": "copy"}


class Unsupported(Exception):
    """The engine cannot run an op with these arguments. The message says why."""


class Form(NamedTuple):
    """All of a tensor but its values."""

    layout: Layout
    dtype: torch.dtype


@dataclass(frozen=True)
class Value:
    id: int
    layout: Layout
    dtype: torch.dtype

    @property
    def shape(self) -> Sizes:
        return self.layout.shape

    @property
    def form(self) -> Form:
        return Form(self.layout, self.dtype)

    def with_strides(self, new: Sequence[int]) -> "Value":
        return Value(self.id, Layout(self.shape, tuple(new)), self.dtype)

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


def type_name(dtype: torch.dtype) -> str:
    if dtype not in dtypes.NAMES:
        is_whole = not (dtype.is_floating_point or dtype.is_complex)
        wanted = "int64, int32 or uint8" if is_whole else "float32, bfloat16 or float16"
        raise Unsupported(f"it uses {dtype}, not {wanted}")
    return dtypes.NAMES[dtype]


def _is_finer(x: Operand, dtype: torch.dtype) -> bool:
    """Whether it is a scalar that eager does not round to that type before it multiplies by it."""
    return x.dtype.is_floating_point and x.dtype != dtype if isinstance(x, Value) else is_open(x)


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
        self.demands: dict[int, str] = {}  # What each op of `require` asks.

    def source(self, form: Form, *, frozen: bool = False) -> Value:
        declare = self.draft.param if frozen else self.draft.input
        self.sources.append(form.layout)
        name = f"in{len(self.sources) - 1}"
        return Value(declare(name, form.layout.shape, type_name(form.dtype)), *form)

    def draw_mask(self, like: Value, keep: float) -> Mask:
        form = Form(Layout(like.shape, strides.preserved(like.layout)), like.dtype)
        self.masks.append(Mask(self.source(form), keep))
        return self.masks[-1]

    def apply(self, op: str, *operands: Operand | None, **attributes: Any) -> Value:
        """The result is contiguous."""
        given = [_operand(x) for x in operands if x is not None]
        try:
            result = self.draft.apply(op, given, attributes)
        except _core.Error as error:
            raise Unsupported(str(error)) from error
        shape, dtype = self.draft.shape(result), dtypes.BY_NAME[self.draft.dtype(result)]
        if self.on_gpu and (why := gpu.why_no_kernel(op)):
            raise Unsupported(why)
        if op in _LOOKS_UP or (op in _DIVIDES and not dtype.is_floating_point):
            self.draft.name(result, f"{op}_{result}")  # See `failures.py`.
        self.applied.append(result)
        return Value(result, Layout(shape, strides.contiguous(shape)), dtype)

    def map(self, op: str, *operands: Operand) -> Value:
        """With PyTorch's promotion of types."""
        dtype = dtypes.common(operands)
        dtype = dtype if op in _ON_INTEGERS else dtypes.floating(dtype)
        widens = dtype in dtypes.NARROW and op not in _COMPARISONS
        widens = widens and any(_is_finer(x, dtype) for x in operands)
        typed = [self.typed(x, torch.float32 if widens else dtype) for x in operands]
        if not any(isinstance(x, Value) for x in typed):
            typed[0] = self.tensor(typed[0], dtype)
        y = self.apply(_ON_BOOLS.get(op, op) if dtype == torch.bool else op, *typed)
        y = self.cast(y, dtype) if widens else y
        # PyTorch's arithmetic wraps a number in a tensor. Its activations do not.
        wraps = op in ("add", "sub", "mul", "div")
        return as_one_op(y, *[x for x in typed if wraps or isinstance(x, Value)])

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype == dtype:
            return x
        y = self.apply("cast", x, dtype=type_name(dtype))
        return y.with_strides(strides.preserved(x.layout))

    def cast_like(self, results: Any, traced: Any) -> Any:
        if isinstance(results, tuple):
            return tuple(map(self.cast_like, results, traced))
        return None if results is None or traced is None else self.cast(results, traced.dtype)

    def agreeing(self, *operands: Value | None) -> list[Any]:
        """The floats of an op that takes mixed types, in one type. Widening them is free."""
        if len({x.dtype for x in operands if x is not None}) == 1:
            return list(operands)
        return [x and self.cast(x, torch.float32) for x in operands]

    def typed(self, x: Operand, dtype: torch.dtype) -> Operand:
        """As an operand of that type. An open size becomes data, so that it stays open."""
        if isinstance(x, Value):
            return self.cast(x, dtype)
        if is_open(x):
            return self.cast(self.reshape(self.arange(1, x), []), dtype)
        _operand(x)
        if dtype.is_floating_point or dtype == torch.bool:
            return float(x if dtype.is_floating_point else bool(x))
        if not abs(x) <= _EXACT_INTEGERS:
            raise Unsupported(f"it has the number {x}, which is past 2^53")
        return float(int(x))

    def tensor(self, x: Operand, dtype: torch.dtype, shape: Sequence[int] = ()) -> Value:
        """As a tensor of that type. Given a shape, it is broadcast to that."""
        if not isinstance(typed := self.typed(x, dtype), Value):
            return self.apply("full", shape=shape, fill=typed, dtype=type_name(dtype))
        return self.broadcast(typed, shape) if shape else typed

    def arange(self, count: int, start: float = 0, step: float = 1) -> Value:
        return self.apply("arange", shape=[count], start=[start], stride=[step])

    def broadcast(self, x: Value, shape: Sequence[int]) -> Value:
        if len(x.shape) < len(shape):
            x = self.reshape(x, [*[1] * (len(shape) - len(x.shape)), *x.shape])
        return x if _core.alike(x.shape, shape) else self.apply("broadcast", x, shape=shape)

    def where(self, condition: Value, x: Operand, y: Operand) -> Value:
        dtype = dtypes.common([x, y])
        x, y = self.typed(x, dtype), self.typed(y, dtype)
        if dtype != torch.float32 and not isinstance(y, Value):
            x = self.tensor(x, dtype)
        return self.apply("where", self.cast(condition, torch.bool), x, y)

    def require(self, holds: Value, demand: str, dtype: torch.dtype) -> Value:
        """A zero, whose computing fails with that message unless all elements are true."""
        failed = self.apply("bitwise_not", self.apply("min", holds) if holds.shape else holds)
        zeros = self.tensor(0, dtype, [1])
        zero = self.apply("index", zeros, self.cast(failed, torch.int64), axes=[0])
        self.demands[zero.id] = demand
        return zero
