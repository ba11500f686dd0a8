"""Ops that only rename memory."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

from tailfuse.torch.builder import Builder, Value
from tailfuse.torch.rules.table import VIEWS, AnyRule, aten, each, rule


def _view(*targets: Any) -> Callable[[AnyRule], AnyRule]:
    VIEWS.update(targets)
    return rule(*targets)


def reshaped(target: Any, b: Builder, x: Value, *args: Any) -> Value:
    seen = target(x.layout.tensor(), *args)
    return b.reshape(x, seen.shape).with_strides(seen.stride())


_RESHAPES = {
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default), torch.Tensor.reshape),
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), torch.squeeze),
    aten.unsqueeze.default: torch.unsqueeze,
}
each(reshaped, _RESHAPES)
VIEWS.update(_RESHAPES)


@_view(aten.alias.default, aten.detach.default)
def _alias(b: Builder, x: Value) -> Value:
    return x


@_view(aten.permute.default)
def _permute(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    return b.permute(x, dims).with_strides([x.layout.strides[dim] for dim in dims])


@_view(aten.transpose.int, aten.t.default)
def transpose(b: Builder, x: Value, dim0: int = 0, dim1: int = -1) -> Value:
    dims = list(range(len(x.shape)))
    if dims:
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return _permute(b, x, dims)


@_view(aten.expand.default)
def expand(b: Builder, x: Value, size: Sequence[int], implicit: bool = False) -> Value:
    seen = x.layout.tensor().expand(size)
    aligned = b.reshape(x, (1,) * (len(size) - len(x.shape)) + x.shape)
    return b.apply("broadcast", aligned, shape=seen.shape).with_strides(seen.stride())


@_view(aten.slice.Tensor)
def cut(
    b: Builder,
    x: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    taken = range(x.shape[dim])[start:end:step]
    first, shape, stride = [0] * len(x.shape), list(x.shape), [1] * len(x.shape)
    first[dim], shape[dim], stride[dim] = taken.start, len(taken), step
    y = b.apply("slice", x, start=first, shape=shape, stride=stride)
    return y.with_strides([a * b for a, b in zip(x.layout.strides, stride, strict=True)])


@_view(aten.select.int)
def _select(b: Builder, x: Value, dim: int, index: int) -> Value:
    first = range(x.shape[dim])[index]
    return reshaped(torch.squeeze, b, cut(b, x, dim, first, first + 1), dim)


@_view(aten.unbind.int)
def _unbind(b: Builder, x: Value, dim: int = 0) -> list[Value]:
    return [_select(b, x, dim, index) for index in range(x.shape[dim])]


@_view(aten.split.Tensor, aten.split_with_sizes.default)
def _split(b: Builder, x: Value, sizes: int | list[int], dim: int = 0) -> list[Value]:
    ends = list(accumulate(part.shape[dim] for part in x.layout.tensor().split(sizes, dim)))
    return [cut(b, x, dim, start, end) for start, end in pairwise([0, *ends])]
