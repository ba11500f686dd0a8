"""The values that rules work on, and the engine's ops on them."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tailfuse import _core
from tailfuse._core import Error
from tailfuse._tensors import dtype_named
from tailfuse.frontend.builder import BaseBuilder
from tailfuse.frontend.sizes import Dimensions, is_open
from tailfuse.onnx import kinds
from tailfuse.onnx.extents import Extents
from tailfuse.onnx.kinds import DType
from tailfuse.onnx.model import Array, Model, Node, Shape, Unsupported

LARGEST = float(np.finfo(np.float32).max)
MOST_OPERANDS = 1024
MOST_AXES = 8
_EXACT_INTEGERS = 1 << 24
_LARGEST_NUMBER = 1 << 53  # Of an integer type.
_LARGEST_KNOWN = 1 << 29  # Elements: as many as an ONNX file itself can hold.


@dataclass(eq=False, repr=False)
class Tensor:
    """A value that the engine computes. It enters the graph only if an output needs it."""

    id: int  # In the builder's draft, so operands have lower ones.
    op: str
    shape: Shape
    dtype: DType
    operands: Sequence["Tensor | float"] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""  # Of an input or a param.
    array: Array | None = None  # Of a param.
    origin: Node | None = None  # It was made for this one.
    # If only constants and dimensions have gone into it, this fixes those and returns its values.
    known: Callable[[], Array] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Value = Tensor | Array  # An array is known while translating.


class Loop(NamedTuple):
    """A recurrent layer whose number of steps follows a dimension."""

    model: Model  # It takes a stretch of the sequence, and the states.
    operands: Sequence[Tensor]  # The whole sequence, and the first states.
    results: Sequence[Tensor]  # The first state at each step, and the last states.
    is_backward: bool


def number(value: Any) -> float:
    """A float32 by its shortest decimal, so that a graph shows 0.1 where the model has that."""
    plain = np.asarray(value).item()
    if isinstance(plain, int) or (abs(plain) < _EXACT_INTEGERS and plain % 1 == 0):
        return float(plain)
    single = np.float32(plain)
    return float(single if abs(single) == LARGEST else str(single))  # Its decimal is out of range.


def _is_scalar(x: Value | float) -> bool:
    if not isinstance(x, np.ndarray):
        return isinstance(x, float | int)
    if x.size != 1 or x.dtype not in kinds.ANY:
        return False
    return bool(x.dtype != kinds.INT64 or abs(x.item()) <= _LARGEST_NUMBER)


def _type_name(dtype: DType, shape: Sequence[int]) -> str:
    if dtype not in kinds.ANY:
        raise Unsupported(f"a value is {dtype}, which the engine lacks")
    _require_few_axes(shape)
    return kinds.name_of(dtype)


def _require_few_axes(shape: Sequence[int]) -> None:
    if len(shape) > MOST_AXES:
        raise Unsupported(f"a value has rank {len(shape)}, and the engine takes {MOST_AXES}")


def require_modest(shape: Sequence[int]) -> None:
    if math.prod(shape) > _LARGEST_KNOWN:
        raise Error(f"a constant of shape {list(shape)} would pass the limit of 2^29 elements")


class Builder(BaseBuilder[Value]):
    node: Node  # The one being translated.
    on_gpu = False  # Some ops have only plain kernels there, and are spelled with others.
    may_loop = False  # Or else recurrent layers are unrolled.

    def __init__(
        self, opset: int, recognise: Callable[["Builder", Tensor], Tensor] = lambda _, x: x
    ) -> None:
        self.model_opset = opset
        self.inputs: list[Tensor] = []
        self.loops: list[Loop] = []
        self._recognise = recognise
        self.dimensions = Dimensions()
        self.draft = self.dimensions.trace.draft()  # It checks each op and infers its shape.
        self._params: dict[int, Tensor] = {}

    @property
    def opset(self) -> int:
        return self.node.opset or self.model_opset

    def input(self, name: str, shape: Shape, dtype: DType) -> Tensor:
        index = self.draft.input(f"input{len(self.inputs)}", shape, _type_name(dtype, shape))
        self.inputs.append(Tensor(index, "input", shape, dtype, name=name))
        return self.inputs[-1]

    def loop(
        self, model: Model, operands: Sequence[Value], *, is_backward: bool
    ) -> Sequence[Tensor]:
        sequence, *states = held = list(map(self.tensor, operands))
        shapes = [(sequence.shape[0], *states[0].shape), *(state.shape for state in states)]
        name = f"loop{len(self.loops)}"
        results = [
            Tensor(self.draft.input(f"{name}_{i}", shape), "loop", shape, kinds.FLOAT32, held)
            for i, shape in enumerate(shapes)
        ]
        self.loops.append(Loop(model, held, results, is_backward))
        return results

    def tensor(self, value: Value | Extents) -> Tensor:
        """A known value becomes a param, and sizes become data."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, Extents):
            return self._of_sizes(value)
        if (param := self._params.get(id(value))) is None:
            shape, dtype = value.shape, value.dtype
            index = self.draft.param(f"weights{len(self._params)}", shape, _type_name(dtype, shape))
            param = self._params[id(value)] = Tensor(index, "param", shape, dtype, array=value)
        return param

    def _of_sizes(self, sizes: Extents) -> Tensor:
        parts: list[Value] = []
        for are_open, items in itertools.groupby(sizes.items, is_open):
            if are_open:
                parts += (self.arange(1, start) for start in items)
            else:
                parts.append(np.array(list(items), kinds.INT64))
        if len(parts) > MOST_OPERANDS:
            return self.tensor(sizes.fixed())
        joined = self.apply("concat", *parts, axes=[0]) if len(parts) > 1 else parts[0]
        return self.tensor(self.reshape(self.cast(joined, sizes.dtype), sizes.shape))

    def arange(self, count: int, start: int = 0, step: int = 1) -> Tensor:
        if count == 0:
            return self.tensor(np.empty(0, kinds.INT64))
        return self.apply("arange", shape=[count], start=[start], stride=[step])

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype == dtype:
            return x
        if not isinstance(x, Tensor):
            return x.astype(dtype)
        return self.apply("cast", x, dtype=_type_name(dtype, ()))

    def widened(self, x: Value) -> Value:
        """In float32, if it has 16 bits. That costs the engine nothing."""
        return self.cast(x, kinds.FLOAT32) if x.dtype in kinds.OF_16_BITS else x

    def apply(self, op: str, *operands: Value | float | None, **attributes: Any) -> Tensor:
        """An empty result is a param, as it needs no work."""
        held: list[Tensor | float] = []
        ids: list[int | float] = []
        for x in operands:
            if isinstance(x, float):
                held.append(x)
                ids.append(x)
            elif x is not None:
                held.append(tensor := self.tensor(x))
                ids.append(tensor.id)
        _require_few_axes(attributes.get("shape", ()))
        index = self.draft.apply(op, ids, attributes)
        shape, dtype = self.draft.shape(index), dtype_named(self.draft.dtype(index))
        if 0 in shape:
            return self.tensor(np.empty(shape, dtype))
        return self._recognise(
            self, Tensor(index, op, shape, dtype, held, attributes, origin=self.node)
        )

    def map(self, op: str, *operands: Value | float) -> Tensor:
        """A known scalar becomes a number, which rewrites can see into."""
        if not any(map(_is_scalar, operands)):
            return self.apply(op, *operands)
        values = [x for x in operands if not isinstance(x, float | int)]
        anchor = max(values, key=lambda x: (x.ndim, math.inf if isinstance(x, Tensor) else x.size))
        if len({x.dtype for x in values}) > 1:
            return self._of_mixed_types(op, operands, anchor)
        return self.apply(
            op, *[number(x) if _is_scalar(x) and x is not anchor else x for x in operands]
        )

    def _of_mixed_types(self, op: str, operands: Sequence[Value | float], anchor: Value) -> Tensor:
        """A number has no type of its own, so a scalar stays a tensor where its type matters."""
        dtypes = {x.dtype for x in operands[1:] if not isinstance(x, float | int)}
        fits = op == "where" and len(dtypes) == 1 and all(x in kinds.FLOATS for x in dtypes)
        tensors = [anchor, operands[0]]
        if dtypes != {kinds.FLOAT32} and all(map(_is_scalar, operands[1:])):
            tensors += operands[1:]  # A choice between two numbers is float32.

        def given(x: Value | float) -> Value | float:
            is_number = fits and _is_scalar(x) and not any(x is each for each in tensors)
            return number(x) if is_number or isinstance(x, float | int) else x

        return self.apply(op, *map(given, operands))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        if _core.alike(x.shape, shape):
            return x
        if not isinstance(x, Tensor):
            return x.reshape(shape)
        if x.op == "reshape" and isinstance(x.operands[0], Tensor):
            return self.reshape(x.operands[0], shape)
        return super().reshape(x, shape)

    def permute(self, x: Value, axes: Sequence[int]) -> Value:
        if list(axes) == list(range(x.ndim)):
            return x
        if not isinstance(x, Tensor):
            return x.transpose(axes)
        stored = x.operands[0] if x.op == "cast" else None
        if isinstance(stored, Tensor) and stored.array is not None:
            return self.cast(self.tensor(stored.array.transpose(axes)), x.dtype)
        return super().permute(x, axes)

    def by_channel(self, values: Value, rank: int) -> Value:
        return self.reshape(values, [*values.shape, *[1] * (rank - 1 - values.ndim)])
