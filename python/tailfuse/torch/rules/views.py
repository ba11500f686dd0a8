"""Ops that only rename memory."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from tailfuse.frontend.sizes import Span
from tailfuse.torch import strides
from tailfuse.torch.builder import Builder, Value
from tailfuse.torch.rules.table import VIEWS, AnyRule, aten, rule


def _view(*targets: Any) -> Callable[[AnyRule], AnyRule]:
    VIEWS.update(targets)
    return rule(*targets)


@_view(aten.view.default, aten._unsafe_view.default)
def reshape(b: Builder, x: Value, shape: Sequence[int]) -> Value:
    y = b.reshape(x, shape)
    return y.with_strides(strides.viewed(x.layout, y.shape))


@_view(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(b: Builder, x: Value, dim: int | Sequence[int] | None = None) -> Value:
    rank = len(x.shape)
    named = range(rank) if dim is None else [dim] if isinstance(dim, int) else dim
    dropped = {axis % rank for axis in named if rank and x.shape[axis] == 1}
    kept = [axis for axis in range(rank) if axis not in dropped]
    y = b.reshape(x, [x.shape[axis] for axis in kept])
    return y.with_strides([x.layout.strides[axis] for axis in kept])


@_view(aten.unsqueeze.default)
def unsqueeze(b: Builder, x: Value, dim: int) -> Value:
    shape, steps = map(list, x.layout)
    dim %= len(shape) + 1
    steps.insert(dim, shape[dim] * steps[dim] if dim < len(shape) else 1)
    shape.insert(dim, 1)
    return b.reshape(x, shape).with_strides(steps)


@_view(aten.alias.default, aten.detach.default)
def _alias(b: Builder, x: Value) -> Value:
    return x


@_view(aten.permute.default)
def permute(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    return b.permute(x, dims).with_strides([x.layout.strides[dim] for dim in dims])


@_view(aten.transpose.int, aten.t.default)
def transpose(b: Builder, x: Value, dim0: int = 0, dim1: int = -1) -> Value:
    dims = list(range(len(x.shape)))
    if dims:
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return permute(b, x, dims)


@_view(aten.expand.default)
def expand(b: Builder, x: Value, size: Sequence[int], implicit: bool = False) -> Value:
    while len(x.shape) < len(size):
        x = unsqueeze(b, x, 0)
    shape = [own if n == -1 else n for own, n in zip(x.shape, size, strict=True)]
    steps = [step if own == n else 0 for own, step, n in zip(*x.layout, shape, strict=True)]
    return b.apply("broadcast", x, shape=shape).with_strides(steps)


@_view(aten.slice.Tensor)
def cut(
    b: Builder,
    x: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    taken = Span.of(x.shape[dim], start, end, step)
    first, shape, stride = [0] * len(x.shape), list(x.shape), [1] * len(x.shape)
    first[dim], shape[dim], stride[dim] = taken
    y = b.apply("slice", x, start=first, shape=shape, stride=stride)
    return y.with_strides([a * b for a, b in zip(x.layout.strides, stride, strict=True)])


@_view(aten.select.int)
def select(b: Builder, x: Value, dim: int, index: int) -> Value:
    first = index + x.shape[dim] if index < 0 else index
    return _squeeze(b, cut(b, x, dim, first, first + 1), dim)


@_view(aten.unbind.int)
def _unbind(b: Builder, x: Value, dim: int = 0) -> list[Value]:
    return [select(b, x, dim, index) for index in range(x.shape[dim])]


@_view(aten.split.Tensor, aten.split_with_sizes.default)
def split(b: Builder, x: Value, sizes: int | list[int], dim: int = 0) -> list[Value]:
    if not isinstance(sizes, Sequence):
        sizes = [sizes] * (-(-x.shape[dim] // sizes) if x.shape[dim] else 1)
    return [cut(b, x, dim, start, end) for start, end in pairwise(accumulate(sizes, initial=0))]
