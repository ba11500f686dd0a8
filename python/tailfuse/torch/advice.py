"""What a user could change to make one call faster, the largest gain first."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from tailfuse._options import Options
from tailfuse._report import Report, counted

_OTHER_FLOAT = re.compile(r"it uses torch\.(float\w+), not float32")


def _dtype(report: Report) -> Iterator[str]:
    found = Counter(match[1] for _, why in report._fallbacks if (match := _OTHER_FLOAT.search(why)))
    for dtype, count in found.most_common(1):
        remedy = "call .float() on the model and its inputs"
        yield f"{remedy}, as {dtype} leaves {counted(count, 'op')} to PyTorch"


def _differs_in_training(module: nn.Module) -> bool:
    if isinstance(module, _BatchNorm):
        return module.track_running_stats
    if isinstance(module, _DropoutNd):
        return module.p > 0
    rate = getattr(module, "dropout", None)  # Attention and recurrent layers keep a number.
    return isinstance(module, nn.RReLU) or (isinstance(rate, float) and rate > 0)


def _mode(model: nn.Module) -> Iterator[str]:
    paths = [path for path, x in model.named_modules() if x.training and _differs_in_training(x)]
    if paths:
        which = (paths[0] or "the model") + f" and {len(paths) - 1} more" * (len(paths) > 1)
        verb = "are" if paths[1:] else "is"
        yield f"for inference, call model.eval(), as {which} {verb} in training mode"


def _breaks(breaks: Sequence[str]) -> Iterator[str]:
    if len(breaks) == 1:
        yield f"nothing fuses across a graph break, so avoid the one at {breaks[0]}"
    elif breaks:
        yield f"nothing fuses across a graph break, so avoid all {len(breaks)}, first {breaks[0]}"


def for_call(
    report: Report,
    model: nn.Module | None,
    arguments: Sequence[Any],
    options: Options,
    breaks: Sequence[str],
) -> list[str]:
    """It reads the caller's gradient mode. `arguments` are those of the graphs."""
    advice = [*_dtype(report), *(() if model is None else _mode(model)), *_breaks(breaks)]
    has_layers = any(origin.contractions for origin in report._region_origins.values())
    if has_layers and not options.freeze and any(isinstance(x, nn.Parameter) for x in arguments):
        remedy = 'if the weights stay as they are, pass options={"freeze": True}'
        advice.append(f"{remedy} to fold and pack them once, and not on each call")
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments):
        remedy = "for inference, call it under torch.no_grad(), as this report did"
        advice.append(f"{remedy}; with gradients on, it keeps values for a backward pass")
    return advice
