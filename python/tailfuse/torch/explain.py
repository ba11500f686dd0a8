"""Collects what the backend reports of one call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tailfuse._options import Options
from tailfuse._report import Report
from tailfuse.torch import advice, names
from tailfuse.torch.origins import current_modules
from tailfuse.torch.recording import current_report
from tailfuse.torch.trial import trial


def explain_model(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    named: Mapping[str, Any],
    options: Mapping[str, Any] | None,
) -> Report:
    report = Report()
    read: list[Any] = pytree.tree_leaves((inputs, named))

    def note_weights(arguments: Sequence[Any]) -> None:
        read.extend(x for x in arguments if isinstance(x, torch.nn.Parameter))

    with trial(model, inputs, named, options, note_weights) as copy:
        root = names.root_module(copy.model)
        tokens = current_report.set(report), current_modules.set(names.Modules(root))
        try:
            copy.prepare()()
        finally:
            current_report.reset(tokens[0])
            current_modules.reset(tokens[1])
    report._advice = advice.for_call(report, root, read, Options.parse(options), [*copy.breaks])
    read.clear()  # Dynamo's caches may keep `note_weights`.
    return report
