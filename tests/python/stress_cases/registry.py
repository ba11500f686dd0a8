"""The list of cases, and what builds their models."""

import math
import zlib
from collections.abc import Callable
from functools import wraps

import torch
from torch import Tensor, nn

Case = tuple[nn.Module, tuple[Tensor, ...]]
Factory = Callable[[], Case]

CASES: dict[str, Factory] = {}

_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.modules.batchnorm._NormBase)


def case(build: Factory) -> Factory:
    """Register a factory, seeded from its name without disturbing the global generator."""

    @wraps(build)
    def seeded() -> Case:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(zlib.crc32(build.__name__.encode()))
            return build()

    CASES[build.__name__] = seeded
    return seeded


def signed(*shape: int) -> Tensor:
    """Return magnitudes in [0.5, 1.5), half of them negative."""
    count = math.prod(shape)
    signs = 1 - 2 * (torch.randperm(count) % 2)
    return ((torch.rand(count) + 0.5) * signs).reshape(shape)


def module_of(forward: Callable[..., object], **parts: nn.Module | Tensor) -> nn.Module:
    """Build an eval-mode module from `forward(m, *inputs)`, with randomised norm state."""
    # One class per case: a shared forward would hit the recompile limit and run uncompiled.
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(model, name, nn.Parameter(part) if isinstance(part, Tensor) else part)
    for norm in (m for m in model.modules() if isinstance(m, _NORMS)):
        if norm.weight is not None:
            norm.weight.copy_(signed(*norm.weight.shape))
        if getattr(norm, "bias", None) is not None:
            norm.bias.normal_(0.0, 0.5)
        if getattr(norm, "running_mean", None) is not None:
            norm.running_mean.normal_(0.0, 0.5)
            norm.running_var.uniform_(0.3, 2.0)
    return model.eval()
