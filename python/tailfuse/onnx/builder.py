"""The values that rules work on, and the engine's ops on them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tailfuse import _core
from tailfuse._core import Error
from tailfuse.frontend.builder import BaseBuilder
from tailfuse.frontend.sizes import Dimensions
from tailfuse.onnx.model import Array, Model, Node, Shape

LARGEST = float(np.finfo(np.float32).max)
_EXACT_INTEGERS = 1 << 24
_LARGEST_KNOWN = 1 << 29  # Elements: as many as an ONNX file itself can hold.


@dataclass(eq=False, repr=False)
class Tensor:
    """A value that the engine computes. It enters the graph only if an output needs it."""

    id: int  # In the builder's draft, so operands have lower ones.
    op: str
    shape: Shape
    operands: Sequence["Tensor | float"] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""  # Of an input or a param.
    array: Array | None = None  # Of a param.
    origin: str = ""  # The name of the node that it was made for.
    erf_of: "Tensor | None" = None  # The engine has no erf, but GELU is spelled with one.
    # If only constants and dimensions have gone into it, this fixes those and returns its values.
    known: Callable[[], Array] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[np.float32]:
        return np.dtype(np.float32)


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
    if abs(plain) < _EXACT_INTEGERS and plain % 1 == 0:
        return float(plain)
    single = np.float32(plain)
    return float(single if abs(single) == LARGEST else str(single))  # Its decimal is out of range.


def _is_scalar(x: Value | float) -> bool:
    if isinstance(x, Tensor):
        return False
    return isinstance(x, float | int) or (x.size == 1 and x.dtype == np.float32)


def require_modest(shape: Sequence[int]) -> None:
    if math.prod(shape) > _LARGEST_KNOWN:
        raise Error(f"a constant of shape {list(shape)} would pass the limit of 2^29 elements")


class Builder(BaseBuilder[Value]):
    node: Node  # The one being translated.
    takes_any_type = False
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

    def input(self, name: str, shape: Shape) -> Tensor:
        index = self.draft.input(f"input{len(self.inputs)}", shape)
        self.inputs.append(Tensor(index, "input", shape, name=name))
        return self.inputs[-1]

    def loop(
        self, model: Model, operands: Sequence[Value], *, is_backward: bool
    ) -> Sequence[Tensor]:
        sequence, *states = held = list(map(self.tensor, operands))
        shapes = [(sequence.shape[0], *states[0].shape), *(state.shape for state in states)]
        results = [
            Tensor(self.draft.input(f"loop{len(self.loops)}_{i}", shape), "loop", shape, held)
            for i, shape in enumerate(shapes)
        ]
        self.loops.append(Loop(model, held, results, is_backward))
        return results

    def tensor(self, value: Value) -> Tensor:
        """A known value becomes a param."""
        if isinstance(value, Tensor):
            return value
        if value.dtype != np.float32 and not self.takes_any_type:
            raise Error(f"the engine computes in float32, but a value is {value.dtype}")
        if (param := self._params.get(id(value))) is None:
            index = self.draft.param(f"weights{len(self._params)}", value.shape)
            param = self._params[id(value)] = Tensor(index, "param", value.shape, array=value)
        return param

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
        index = self.draft.apply(op, ids, attributes)
        shape = self.draft.shape(index)
        if 0 in shape:
            return self.tensor(np.empty(shape, np.float32))
        made = Tensor(index, op, shape, held, attributes, origin=self.node.name)
        return self._recognise(self, made)

    def map(self, op: str, *operands: Value | float) -> Tensor:
        """A known scalar becomes a number, which rewrites can see into."""
        if not any(map(_is_scalar, operands)):
            return self.apply(op, *operands)
        values = [x for x in operands if not isinstance(x, float | int)]
        anchor = max(values, key=lambda x: (x.ndim, math.inf if isinstance(x, Tensor) else x.size))
        return self.apply(
            op, *[number(x) if _is_scalar(x) and x is not anchor else x for x in operands]
        )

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
        return super().permute(x, axes) if isinstance(x, Tensor) else x.transpose(axes)

    def by_channel(self, values: Value, rank: int) -> Value:
        return self.reshape(values, [*values.shape, *[1] * (rank - 1 - values.ndim)])
