"""The options of the PyTorch backend and of `load`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any, Self

from tailfuse import _core
from tailfuse._core import Error

MOST_THREADS = 1024  # The core's limit.
FALLBACK = "onnxruntime"


def _is_thread_count(value: Any) -> bool:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    return is_whole and 1 <= int(value) <= MOST_THREADS


@dataclass(frozen=True)
class Options:
    """Verdicts and shared weights are found by their `repr`."""

    precision: str | None = None  # Unset, it follows PyTorch's flags, or else is "fp32".
    rounding: str | None = None  # Unset, it is what eager is seen to do, or else "even".
    rewrites: Mapping[str, bool] = field(default_factory=dict)
    freeze: bool = False
    strict: bool = False
    threads: int | None = None  # Unset, it is OpenMP's default.
    fallback: str | None = field(default=None, repr=False)  # It changes no plan.

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> Self:
        if not isinstance(given, Mapping | None):
            raise Error(f"options must be a dict, not {given!r}")
        known = [each.name for each in fields(cls)]
        for name in given or {}:
            if name not in known:
                raise Error(f"unknown option {name!r}; the options are {', '.join(known)}")
        options = cls(**{name: value for name, value in (given or {}).items() if value is not None})
        options._check()
        return options

    @classmethod
    def parse_for_pytorch(cls, given: Mapping[str, Any] | None) -> Self:
        options = cls.parse(given)
        if options.threads is not None:
            remedy = "under PyTorch, set the count with torch.set_num_threads"
            raise Error(f"option threads is for tailfuse.load; {remedy}")
        if options.fallback is not None:
            raise Error("option fallback is for ONNX models; under PyTorch, ops fall back to eager")
        return options

    def compile(
        self, graph: _core.Graph, *, freeze: bool, tuning: _core.CudaTuning | None = None
    ) -> _core.Program:
        precision = "fp32" if self.precision is None else self.precision
        tuning = tuning or _core.CudaTuning()
        rounding = "even" if self.rounding is None else self.rounding
        return _core.compile(graph, precision, dict(self.rewrites), freeze, rounding, tuning)

    def compile_on_cpu(
        self, graph: _core.Graph, freeze: bool, is_backward: bool, saved: int
    ) -> _core.Program:
        """With the graph's part in training, if it has one."""
        precision, rewrites = self.precision or "fp32", dict(self.rewrites)
        return _core.compile_for_training(graph, precision, rewrites, freeze, is_backward, saved)

    def _check(self) -> None:
        for name in ("freeze", "strict"):
            if not isinstance(getattr(self, name), bool):
                raise Error(f"option {name} must be True or False, not {getattr(self, name)!r}")
        if self.threads is not None and not _is_thread_count(self.threads):
            allowed = f"a whole number from 1 to {MOST_THREADS}"
            raise Error(f"option threads must be {allowed}, not {self.threads!r}")
        if self.fallback is not None and not (
            isinstance(self.fallback, str) and self.fallback == FALLBACK
        ):
            raise Error(f"option fallback must be {FALLBACK!r}, not {self.fallback!r}")
        if not isinstance(self.precision, str | None):
            raise Error(
                f"option precision must be 'fp32', 'tf32' or 'bf16', not {self.precision!r}"
            )
        if not isinstance(self.rounding, str | None):
            raise Error(f"option rounding must be a rule's name, not {self.rounding!r}")
        if not isinstance(self.rewrites, Mapping) or not all(
            isinstance(name, str) and isinstance(on, bool) for name, on in self.rewrites.items()
        ):
            raise Error(f"option rewrites must map names to True or False, not {self.rewrites!r}")
        # The core knows the valid values. Ask it now, rather than at some later call.
        trivial = _core.Graph()
        trivial.output(trivial.input("x", []))
        self.compile(trivial, freeze=False)
