"""What the reference gives for one set of inputs, and how far a result is from it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailfuse.bench import check, float_types
from tailfuse.bench.launcher import Failure
from tailfuse.bench.protocol import CHECKS

_CHUNK = 1 << 16
_MOST_WHOLE_BYTES = 256 << 20
_FLOAT32_ROUNDING = 2.0**-24
_Pair = tuple[NDArray[Any], NDArray[Any], int]  # Values, the reference's, and which output's.


@dataclass
class _Squares:
    """Sums over the elements of one output whose error is finite."""

    error: float = 0.0
    size: float = 0.0
    count: int = 0
    lost: int = 0  # The others, as where float16 overflows.

    def over(self, eager: "_Squares") -> float:
        """The ratio of the RMS errors. Eager's counts as at least one rounding to float32."""
        if self.lost > eager.lost:
            return math.inf
        if not self.error or not eager.count:
            return 0.0
        allowed = max(eager.error, eager.size * _FLOAT32_ROUNDING**2) / eager.count
        return math.sqrt(self.error / self.count / allowed) if allowed else math.inf


@dataclass
class Errors:
    ratio: float = 0.0  # As a share of the tolerance.
    absolute: float = 0.0
    relative: float = 0.0  # Where the reference is not 0.
    checked: int = 0
    matched: int = 0
    squares: dict[int, _Squares] = field(default_factory=dict)  # By output.

    def add(self, got: NDArray[Any], expected: NDArray[Any], output: int = 0) -> None:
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
            sums, finite = self.squares.setdefault(output, _Squares()), np.isfinite(gaps)
            sums.error += float(np.square(gaps).sum(where=finite))
            sums.size += float(np.square(exact).sum(where=finite & np.isfinite(exact)))
        sums.count += int(finite.sum())
        sums.lost += int((~finite).sum())
        self.checked += len(exact)
        within = gaps <= check.TOLERANCE * (1 + sizes)
        self.matched += len(exact) if ratio <= 1 else int(within.sum())

    def hold_to(self, eager: "Errors") -> float:
        """Take eager's RMS error for the tolerance, and return the worst output's ratio to it."""
        worst = max((own.over(eager.squares[i]) for i, own in self.squares.items()), default=0.0)
        self.ratio = worst / check.MOST_RMS_RATIO
        return worst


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

    def judge(self, results: Any, errors: Errors, *, widened: bool = False) -> None:
        """Add to `errors`, or raise if the result cannot even be compared.

        A `widened` result has float32 in the place of 16 bits.
        """
        outputs = leaves(results)
        forms = [
            (shape, "float32" if widened and dtype in float_types.NARROW else dtype)
            for shape, dtype in self.forms
        ]
        for i, status in enumerate(("incorrect_shape", "incorrect_dtype")):
            got, expected = [_form(y)[i] for y in outputs], [form[i] for form in forms]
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

    def compare(self, other: "Sampled", errors: Errors) -> None:
        """With other values at the same positions."""
        for pair in self._by_output(other.values):
            errors.add(*pair)

    def _pairs(self, outputs: Sequence[NDArray[Any]]) -> Iterator[_Pair]:
        return self._by_output(check.pick(outputs, self.positions))

    def _by_output(self, picked: Sequence[float]) -> Iterator[_Pair]:
        ends = itertools.accumulate(map(len, self.positions), initial=0)
        for i, (start, end) in enumerate(itertools.pairwise(ends)):
            yield np.array(picked[start:end]), np.array(self.values[start:end]), i


@dataclass
class Stored(Answer):
    """Eager PyTorch's own result, in a file.

    Of a very large one it keeps every fifth element, from another start for each of the five sets
    of inputs, so that every position is checked on one of them.
    """

    path: Path
    start: int
    step: int
    dtypes: list[np.dtype[Any]]  # In the file.

    @classmethod
    def of(cls, results: Any, folder: Path, trial: int, like: Any = None) -> "Stored":
        """`like` has the types that a contender must return, if those are not the results'."""
        arrays = list(map(_on_host, leaves(results)))
        forms = list(map(_form, leaves(results if like is None else like)))
        step = 1 if sum(array.nbytes for array in arrays) <= _MOST_WHOLE_BYTES else CHECKS
        answer = cls(
            forms, folder / f"answer-{trial}", trial % step, step, [x.dtype for x in arrays]
        )
        with answer.path.open("wb") as file:
            for _, chunk in answer._chunks(arrays):
                file.write(chunk.tobytes())
        return answer

    def _chunks(self, outputs: Sequence[NDArray[Any]]) -> Iterator[tuple[int, NDArray[Any]]]:
        span = _CHUNK * self.step
        for i, array in enumerate(outputs):
            flat: Any = array.reshape(-1) if array.flags.c_contiguous else array.flat
            for first in range(self.start, array.size, span):
                yield i, flat[first : first + span : self.step]

    def _pairs(self, outputs: Sequence[NDArray[Any]]) -> Iterator[_Pair]:
        with self.path.open("rb") as file:
            for i, chunk in self._chunks(outputs):
                dtype = self.dtypes[i]
                yield chunk, np.frombuffer(file.read(chunk.size * dtype.itemsize), dtype), i
