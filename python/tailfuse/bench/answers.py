"""What the reference gives for one set of inputs, and how far a result is from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailfuse.bench import check
from tailfuse.bench.launcher import Failure
from tailfuse.bench.protocol import CHECKS

_CHUNK = 1 << 16
_MOST_WHOLE_BYTES = 256 << 20
_Pair = tuple[NDArray[Any], NDArray[Any]]


@dataclass
class Errors:
    ratio: float = 0.0  # As a share of the tolerance.
    absolute: float = 0.0
    relative: float = 0.0  # Where the reference is not 0.
    checked: int = 0
    matched: int = 0

    def add(self, got: NDArray[Any], expected: NDArray[Any]) -> None:
        actual: Any = got.astype(np.float64)
        exact: Any = expected.astype(np.float64)
        self.ratio = max(self.ratio, ratio := check.error_ratio(actual, exact))
        with np.errstate(all="ignore"):
            same = (actual == exact) | (np.isnan(actual) & np.isnan(exact))
            gaps = np.where(same, 0, np.abs(actual - exact))
            gaps[np.isnan(gaps)] = np.inf
            sizes = np.nan_to_num(np.abs(exact))
            self.absolute = max(self.absolute, float(gaps.max(initial=0)))
            self.relative = max(
                self.relative, float((gaps / sizes).max(initial=0, where=sizes > 0))
            )
        self.checked += len(exact)
        within = gaps <= check.TOLERANCE * (1 + sizes)
        self.matched += len(exact) if ratio <= 1 else int(within.sum())


def leaves(results: Any) -> list[Any]:
    if isinstance(results, dict):
        results = list(results.values())
    if isinstance(results, tuple | list):
        return [leaf for item in results for leaf in leaves(item)]
    return [] if results is None else [results]


def _form(tensor: Any) -> tuple[list[int], str]:
    dtype = getattr(tensor, "dtype", type(tensor).__name__)
    return list(getattr(tensor, "shape", ())), str(dtype).removeprefix("torch.")


def _on_host(tensor: Any) -> NDArray[Any]:
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        tensor = tensor.float() if _form(tensor)[1] == "bfloat16" else tensor
    return np.asarray(tensor)


@dataclass
class Answer:
    forms: list[tuple[list[int], str]]

    def judge(self, results: Any, errors: Errors) -> None:
        """Add to `errors`, or raise if the result cannot even be compared."""
        outputs = leaves(results)
        for i, status in enumerate(("incorrect_shape", "incorrect_dtype")):
            got, expected = [_form(y)[i] for y in outputs], [form[i] for form in self.forms]
            if got != expected:
                shown = (", ".join(map(str, each)) or "nothing" for each in (got, expected))
                raise Failure(status, "it returns {}, where the reference has {}".format(*shown))
        for pair in self._pairs(list(map(_on_host, outputs))):
            errors.add(*pair)

    def _pairs(self, outputs: Sequence[NDArray[Any]]) -> Iterator[_Pair]:
        raise NotImplementedError


@dataclass
class Sampled(Answer):
    """Some elements, from the float64 reference."""

    positions: list[list[int]]
    values: list[float]

    def _pairs(self, outputs: Sequence[NDArray[Any]]) -> Iterator[_Pair]:
        yield np.array(check.pick(outputs, self.positions)), np.array(self.values)


@dataclass
class Stored(Answer):
    """Eager PyTorch's own result, in a file.

    Of a very large one it keeps every fifth element, from another start for each of the five sets
    of inputs, so that every position is checked on one of them.
    """

    path: Path
    start: int
    step: int

    @classmethod
    def of(cls, results: Any, folder: Path, trial: int) -> "Stored":
        outputs = leaves(results)
        arrays = list(map(_on_host, outputs))
        step = 1 if sum(array.nbytes for array in arrays) <= _MOST_WHOLE_BYTES else CHECKS
        answer = cls(list(map(_form, outputs)), folder / f"answer-{trial}", trial % step, step)
        with answer.path.open("wb") as file:
            for chunk in answer._chunks(arrays):
                file.write(chunk.tobytes())
        return answer

    def _chunks(self, outputs: Sequence[NDArray[Any]]) -> Iterator[NDArray[Any]]:
        span = _CHUNK * self.step
        for array in outputs:
            flat: Any = array.reshape(-1) if array.flags.c_contiguous else array.flat
            for first in range(self.start, array.size, span):
                yield flat[first : first + span : self.step]

    def _pairs(self, outputs: Sequence[NDArray[Any]]) -> Iterator[_Pair]:
        with self.path.open("rb") as file:
            for chunk in self._chunks(outputs):
                yield chunk, np.frombuffer(file.read(chunk.nbytes), chunk.dtype)
