"""Ops that read the elements which a tensor of indices names."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tailfuse.torch.builder import Builder, Unsupported, Value
from tailfuse.torch.rules.table import aten, loose


class Indexed(NamedTuple):
    """The operands of x[..., ids, ...], with the indexed axes side by side."""

    x: Value
    ids: list[Value]
    first: int  # The first of those axes.
    order: list[int] | None  # Of the axes, if some had to be moved.

    @classmethod
    def of(cls, b: Builder, x: Value, indices: Sequence[Value | None]) -> "Indexed":
        axes = [axis for axis, each in enumerate(indices) if each is not None]
        ids = [each for each in indices if each is not None]
        if any(each.dtype in (torch.bool, torch.uint8) for each in ids):
            raise Unsupported("it picks by a mask, so a size depends on the data")
        if len({each.dtype for each in ids}) > 1:
            ids = [b.cast(each, torch.int64) for each in ids]
        if axes[-1] - axes[0] < len(axes):
            return cls(x, ids, axes[0], None)
        order = axes + [axis for axis in range(len(x.shape)) if axis not in axes]
        return cls(b.permute(x, order), ids, 0, order)


@loose(aten.embedding.default)
def _embedding(b: Builder, table: Value, ids: Value, *_for_gradients: Any, **_: Any) -> Value:
    return b.apply("embedding", table, ids)


@loose(aten.index_select.default)
def _index_select(b: Builder, x: Value, dim: int, ids: Value) -> Value:
    return b.apply("index_select", x, ids if ids.shape else b.reshape(ids, [1]), axes=[dim])


@loose(aten.gather.default)
def _gather(b: Builder, x: Value, dim: int, ids: Value, sparse_grad: bool = False) -> Value:
    return b.apply("gather", x, ids, axes=[dim])


@loose(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(b: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    x, ids, first, _ = Indexed.of(b, x, indices)
    return b.apply("index", x, *ids, axes=[first])
