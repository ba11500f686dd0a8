"""Builds an engine graph. Each front end adds what it must know of a value."""

import abc
from collections.abc import Sequence
from typing import Any, Generic, Protocol, TypeVar


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


V = TypeVar("V", bound=Shaped)


class BaseBuilder(abc.ABC, Generic[V]):
    @abc.abstractmethod
    def apply(self, op: str, *operands: V | float | None, **attributes: Any) -> V:
        """Any of the engine's ops. Operands that are None are left out."""

    @abc.abstractmethod
    def map(self, op: str, *operands: V | float) -> V:
        """A pointwise op."""

    def reshape(self, x: V, shape: Sequence[int]) -> V:
        return self.apply("reshape", x, shape=shape)

    def permute(self, x: V, axes: Sequence[int]) -> V:
        return self.apply("permute", x, axes=axes)

    def by_channel(self, values: V, rank: int) -> V:
        """Shaped to broadcast along axis 1."""
        return self.reshape(values, [-1] + [1] * (rank - 2))

    def scale(self, x: V, factor: float) -> V:
        return x if factor == 1 else self.map("mul", x, factor)
