"""The table of rules, and how they enter it."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from tailfuse.torch.builder import Value

aten = torch.ops.aten
Rule = Callable[..., Any]
Results = tuple[Value | Callable[[], Value] | None, ...]
AnyRule = TypeVar("AnyRule", bound=Rule)

RULES: dict[Any, Rule] = {}
# Ops that only rename memory. A region repeats them inside itself, and never writes their result.
VIEWS: set[Any] = set()
# Ops that make a tensor from numbers alone. A region repeats them too.
FILLS: set[Any] = set()
# Ops that give a copy of their first operand, with a part of it replaced.
STORES: set[Any] = set()
# Ops whose rules do not know eager's strides. Tracing finds those, and the result is given them.
LOOSE: set[Any] = set()
# Ops whose rules give float32 for any floats. The results are cast to their traced types.
WIDE: set[Any] = set()


def rule(*targets: Any) -> Callable[[AnyRule], AnyRule]:
    def register(given: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(targets, given))
        return given

    return register


def each(shared: Rule, ops: dict[Any, Any]) -> None:
    """Register `shared` for each target, with that target's entry as its first argument."""
    RULES.update({target: partial(shared, op) for target, op in ops.items()})


def loose(*targets: Any) -> Callable[[AnyRule], AnyRule]:
    """Register a rule that leaves its result's strides to tracing."""
    LOOSE.update(targets)
    return rule(*targets)


def each_loose(shared: Rule, ops: dict[Any, Any]) -> None:
    LOOSE.update(ops)
    each(shared, ops)
