"""A model that is cut at its recurrent layers, so that one translation serves any number of steps.

The engine has no loop. Such a layer is a model of its own, which is unrolled over a few steps and
called for each stretch of the sequence.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tailfuse import _core
from tailfuse._compiled import Bound, Compiled
from tailfuse.onnx.model import Array

_STRETCHES = (6, 1)  # Steps. A longer one saves few calls, and takes long to translate.


class Runner(Protocol):
    def run(self, given: Sequence[Any], out: Any, stream: int | None) -> Any: ...
    def explain(self) -> str: ...


class Repeated(NamedTuple):
    """A `Loop`. Its operands are positions among the values that a call has so far."""

    stepper: Runner
    operands: Sequence[int]
    is_backward: bool

    def shapes(self, known: Sequence[Sequence[int]]) -> list[Sequence[int]]:
        sequence, *states = (known[i] for i in self.operands)
        return [(sequence[0], *states[0]), *states]

    def run(self, values: Sequence[Array]) -> list[Array]:
        sequence, *states = (values[i] for i in self.operands)
        total, done = len(sequence), 0
        outputs = _core.empty((total, *states[0].shape), ())
        for length in _STRETCHES:
            while done + length <= total:
                start = total - done - length if self.is_backward else done
                steps, following = slice(start, start + length), list(map(np.empty_like, states))
                self.stepper.run([sequence[steps], *states], [outputs[steps], *following], None)
                states, done = following, done + length
        return [outputs, *states]


class Pieces:
    """Each piece takes all values so far: the inputs, and what earlier pieces and loops made."""

    def __init__(self, pieces: Sequence[Compiled], loops: Sequence[Sequence[Repeated]]) -> None:
        self._first = list(zip(pieces[:-1], loops, strict=True))
        self._last = pieces[-1]

    def bind(self, *given: Sequence[int]) -> list[Bound]:
        shapes, bounds = list(given), []
        for piece, loops in self._first:
            bounds.append(piece.bind(*shapes))
            shapes += bounds[-1].shapes
            for loop in loops:
                shapes += loop.shapes(shapes)
        return [*bounds, self._last.bind(*shapes)]

    def run(self, given: Sequence[Any], out: Any, stream: int | None, bounds: list[Bound]) -> Any:
        if not self._first:
            return self._last.run(given, out, stream, bounds[0])
        values = list(given)
        for (piece, loops), bound in zip(self._first, bounds, strict=False):
            values += piece.run(values, None, stream, bound)
            for loop in loops:
                values += loop.run(values)
        return self._last.run(values, out, stream, bounds[-1])

    def explain(self, bounds: list[Bound]) -> str:
        parts = []
        for (_, loops), bound in zip(self._first, bounds, strict=False):
            parts.append(bound.program.explain())
            parts += (
                f"a loop, whose last stretch runs as follows\n{x.stepper.explain()}" for x in loops
            )
        return "".join([*parts, bounds[-1].program.explain()])
