"""Collects what the backend reports of one call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tailfuse._report import Report
from tailfuse.torch.recording import current_report
from tailfuse.torch.trial import trial


def explain_model(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    named: Mapping[str, Any],
    options: Mapping[str, Any] | None,
) -> Report:
    report = Report()
    token = current_report.set(report)
    try:
        with trial(model, inputs, named, options) as copy:
            copy.prepare()()
    finally:
        current_report.reset(token)
    return report
