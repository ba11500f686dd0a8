"""Where compiled code tells `explain` what it does, and where `strict` is enforced."""

from collections.abc import Sequence
from contextvars import ContextVar

from tailfuse._core import Error
from tailfuse._report import Report

current_report: ContextVar[Report | None] = ContextVar("tailfuse_report", default=None)


def record_fallbacks(fallbacks: Sequence[tuple[str, str]], *, strict: bool = False) -> None:
    if strict and fallbacks:
        listed = "; ".join(f"{op}: {why}" for op, why in dict.fromkeys(fallbacks))
        raise Error(f"strict is set, and these ops would fall back to PyTorch: {listed}")
    if (report := current_report.get()) is not None:
        report._fallbacks += fallbacks
