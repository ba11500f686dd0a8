"""A step of training: the forward pass, the loss and the backward pass, without an optimiser."""

import copy
import functools
import gc
from collections.abc import Callable
from typing import Any

import harness
import torch
from tasks import TASKS
from torch import nn

import tailfuse

PEERS = "eager", "inductor"


def _step(name: str, contender: str, model: nn.Module, x: Any, labels: Any) -> Callable[[], None]:
    call = model if contender == "eager" else torch.compile(model, backend=contender)

    def step() -> None:
        model.zero_grad()
        torch.manual_seed(0)
        TASKS[name].loss(call(x), labels).backward()

    return step


def time_steps(name: str) -> tuple[harness.Times, dict[str, float]]:
    """And the error of all gradients together against float64, relative to their norm."""
    model, x, labels = TASKS[name].build()
    models = {contender: copy.deepcopy(model) for contender in (*PEERS, "tailfuse")}
    times = harness.best_turns(
        {key: _step(name, key, own, x, labels) for key, own in models.items()}, 1
    )
    _step(name, "eager", model.double(), x.double() if x.is_floating_point() else x, labels)()

    def gradients(of: nn.Module) -> torch.Tensor:
        return torch.cat([each.grad.flatten() for each in of.parameters() if each.grad is not None])

    exact = gradients(model)
    return times, {
        key: float((gradients(own) - exact).norm() / exact.norm()) for key, own in models.items()
    }


def share_without_no_grad(name: str) -> float:
    model, x, _ = TASKS[name].build()
    torch.compiler.reset()
    call = functools.partial(torch.compile(model.eval(), backend="tailfuse"), x)
    times = harness.best_turns({"with": torch.no_grad()(call), "without": call}, 0.3)
    return times["with"] / times["without"]


def peak_bytes(name: str, contender: str) -> int:
    """By how much three steps raise the resident memory, their gradients included."""
    model, x, labels = TASKS[name].build()
    step = _step(name, contender, model, x, labels)
    step()
    model.zero_grad()
    gc.collect()
    tailfuse.empty_cache()
    return harness.resident_growth(lambda: [step() for _ in range(3)])
