"""Arithmetic on the engine's values, written as it is on paper."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tailfuse.torch.builder import Builder, Value
from tailfuse.torch.rules.table import Rule


def _operator(op: str, *, swaps: bool = False) -> Callable[..., "Term"]:
    return lambda x, y: x.map(op, *((y, x) if swaps else (x, y)))


@dataclass(frozen=True)
class Term:
    """Any of the engine's maps is a method, as in `x.sigmoid()`."""

    b: Builder
    value: Value

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swaps=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swaps=True)

    def __getattr__(self, op: str) -> Callable[..., "Term"]:
        if op.startswith("_"):
            raise AttributeError(op)
        return lambda *others: self.map(op, self, *others)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    def map(self, op: str, *operands: Any) -> "Term":
        return Term(self.b, self.b.map(op, *map(_plain, operands)))

    def apply(self, op: str, *others: Any, **attributes: Any) -> "Term":
        return Term(self.b, self.b.apply(op, self.value, *map(_plain, others), **attributes))

    def by(self, rule: Rule, *others: Any, **named: Any) -> "Term":
        return Term(self.b, rule(self.b, self.value, *map(_plain, others), **named))

    def pick(self, x: Any, otherwise: Any) -> "Term":
        return Term(self.b, self.b.where(self.value, _plain(x), _plain(otherwise)))

    def reshape(self, shape: Sequence[int]) -> "Term":
        return self.apply("reshape", shape=shape)

    def reduce(self, op: str, axes: Sequence[int]) -> "Term":
        """It keeps the axes, of which there may be none."""
        return self.apply(op, axes=axes, keepdim=True) if axes else self

    def to(self, dtype: torch.dtype) -> "Term":
        return self.by(Builder.cast, dtype)


def _plain(x: Any) -> Any:
    return x.value if isinstance(x, Term) else x


def in_terms(formula: Callable[..., Any]) -> Rule:
    """A rule whose floats are all float32. Its results get their types from tracing."""

    def rule(b: Builder, *given: Any, **named: Any) -> Any:
        def term(x: Any) -> Any:
            if not isinstance(x, Value):
                return x
            return Term(b, b.cast(x, torch.float32) if x.dtype.is_floating_point else x)

        given, named = pytree.tree_map(term, (given, named))
        return pytree.tree_map(_plain, formula(*given, **named))

    return rule
