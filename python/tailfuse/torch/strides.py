"""The strides that eager PyTorch gives each result on the CPU.

Fake tensors would be slow to ask for each new shape, and are often wrong: these correct them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tailfuse import _core

Sizes = tuple[int, ...]
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Layout(NamedTuple):
    shape: Sizes
    strides: Sizes

    def tensor(self, device: str = "meta", dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=dtype, device=device)

    def example(self) -> "Layout":
        return Layout(*(tuple(map(_core.example, each)) for each in self))


def has_example(x: Any) -> bool:
    """Whether a traced value is an ordinary tensor or number, whose sizes depend on no data."""
    if isinstance(x, torch.Tensor):
        strided = x.layout == torch.strided and not x.is_nested
        return strided and all(map(has_example, (*x.shape, *x.stride())))
    return not isinstance(x, SYMBOLS) or x.node.hint is not None


def example(number: Any) -> Any:
    """The value that a symbol has in the example call. Unlike int(), this adds no guard."""
    return number.node.hint if isinstance(number, SYMBOLS) else number


def example_layout(x: torch.Tensor) -> Layout:
    return Layout(tuple(map(example, x.shape)), tuple(map(example, x.stride())))


def reach(layout: Layout) -> int:
    """The number of elements from the first to the last, gaps included."""
    if 0 in layout.shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(*layout, strict=True))


def order(layout: Layout) -> list[int]:
    """The axes, from inner to outer."""
    shape, strides = layout
    return sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis] > 1, -axis))


def is_dense(layout: Layout) -> bool:
    return 0 not in layout.shape and has(layout, dense(layout.shape, order(layout)))


def preserved(layout: Layout) -> Sizes:
    """Of a copy."""
    return layout.strides if is_dense(layout) else _iterated(layout.shape, [layout])


def dense(shape: Sizes, inner_to_outer: Sequence[int]) -> Sizes:
    strides = [0] * len(shape)
    stride = 1
    for axis in inner_to_outer:
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return tuple(strides)


def in_order(fake: torch.Tensor, inner_to_outer: Sequence[int]) -> torch.Tensor:
    """A traced tensor with dense strides. Unlike `dense`, this adds no guard."""
    symbolic, stride = [1] * fake.dim(), 1
    for axis in inner_to_outer:
        symbolic[axis] = stride
        stride = stride * fake.shape[axis]
    return fake.new_empty_strided(fake.shape, symbolic)


def channels_last_order(rank: int) -> list[int]:
    return [1, *range(rank - 1, 1, -1), 0]


def contiguous(shape: Sizes) -> Sizes:
    return dense(shape, range(len(shape) - 1, -1, -1))


def channels_last(shape: Sizes) -> Sizes:
    return dense(shape, channels_last_order(len(shape)))


def has(layout: Layout, strides: Sizes) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(*layout, strides, strict=True))


def looks_channels_last(layout: Layout) -> bool:
    """What `Tensor::suggest_memory_format` decides; doubtful cases count as contiguous."""
    shape, strides = layout
    if len(shape) not in (4, 5) or strides[1] == 0 or 0 in shape:
        return False
    least = 0
    for axis in channels_last_order(len(shape)):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def same_format(shape: Sizes, like: Layout) -> Sizes:
    return channels_last(shape) if looks_channels_last(like) else contiguous(shape)


def batch_norm(x: Layout) -> Sizes:
    if has(x, contiguous(x.shape)):
        return contiguous(x.shape)
    if len(x.shape) in (4, 5) and has(x, channels_last(x.shape)):
        return channels_last(x.shape)
    return same_format(x.shape, x)


def unbatched_max_pool3d(shape: Sizes, x: Layout) -> Sizes:
    last = (0, 3, 2, 1)
    keeps = has(x, dense(x.shape, last)) and not has(x, contiguous(x.shape))
    return dense(shape, last) if keeps else contiguous(shape)


def pointwise(shape: Sizes, operands: Sequence[Layout]) -> Sizes:
    """What TensorIterator decides: the operands' order of axes, the earlier operand first."""
    rank = len(shape)
    if all(operand.shape == shape for operand in operands):
        for usual in (contiguous(shape), *([channels_last(shape)] if rank == 4 else [])):
            if all(has(operand, usual) for operand in operands):
                return usual
        first = operands[0]
        if is_dense(first) and all(operand == first for operand in operands):
            return first.strides
    return _iterated(shape, operands)


def _iterated(shape: Sizes, operands: Sequence[Layout]) -> Sizes:
    rank = len(shape)
    spread = []  # Each operand's strides, with 0 where it is broadcast.
    for own, strides in operands:
        lead = rank - len(own)
        kept = [stride if own[i] == shape[lead + i] else 0 for i, stride in enumerate(strides)]
        spread.append([0] * lead + kept)

    def belongs_outside(a: int, b: int) -> bool | None:
        for strides in spread:
            if strides[a] == 0 or strides[b] == 0:
                continue
            if strides[a] != strides[b]:
                return strides[a] > strides[b]
            if shape[a] > shape[b]:
                return True
        return None

    axes = list(range(rank - 1, -1, -1))
    for start in range(1, rank):
        moving = start
        for other in range(start - 1, -1, -1):
            verdict = belongs_outside(axes[other], axes[moving])
            if verdict:
                axes[other], axes[moving] = axes[moving], axes[other]
                moving = other
            elif verdict is not None:
                break
    return dense(shape, axes)


def viewed(x: Layout, shape: Sizes) -> Sizes:
    """Of `reshape`: a view's where one is possible, and otherwise a contiguous copy's."""
    if 0 in x.shape:
        return x.strides if x.shape == shape else contiguous(shape)
    if not x.shape:
        return contiguous(shape)
    found, axis = [0] * len(shape), len(shape) - 1
    step, run, taken = x.strides[-1], 1, 1
    for own in reversed(range(len(x.shape))):
        run *= x.shape[own]
        if own and (x.strides[own - 1] == run * step or x.shape[own - 1] == 1):
            continue
        # An evenly spaced run of elements ends here, and must be whole axes of the view.
        while axis >= 0 and (taken != run or shape[axis] == 1):
            found[axis] = taken * step
            taken *= shape[axis]
            axis -= 1
        if taken != run:
            return contiguous(shape)
        step, run, taken = x.strides[own - 1], 1, 1
    return tuple(found)


def _as_2d(layout: Layout) -> Layout:
    (a, b, width), (along_a, along_b, along_width) = layout
    return Layout((a, b, 1, width), (along_a, along_b, width * along_width, along_width))


def _made_contiguous(x: Layout) -> Layout:
    """An axis of one element keeps its stride if there is nothing to copy."""
    usual = contiguous(x.shape)
    return x if has(x, usual) else Layout(x.shape, usual)


def convolution(
    shape: Sizes, x: Layout, weight: Layout, *geometry: Any, dtype: torch.dtype = torch.float32
) -> Sizes:
    """`geometry` is what `aten.convolution` takes after the bias."""
    if len(shape) == 3:  # PyTorch runs it as 2-D, on a contiguous input.
        last = any(looks_channels_last(_as_2d(each)) for each in (_made_contiguous(x), weight))
        return dense(shape, (1, 2, 0)) if last else contiguous(shape)
    if not looks_channels_last(x) and not looks_channels_last(weight):
        return contiguous(shape)
    # It depends on the library that PyTorch would pick. The pages of these are never touched. At
    # other sizes than the example's, the traced order of axes holds in any case.
    tensors = x.example().tensor("cpu", dtype), weight.example().tensor("cpu", dtype)
    library = torch._C._select_conv_backend(*tensors, None, *geometry)
    chosen = torch._C._conv_determine_backend_memory_format(*tensors, library)
    return contiguous(shape) if chosen == torch.contiguous_format else channels_last(shape)


def cudnn_convolution(shape: Sizes, x: Layout, weight: Layout) -> Sizes:
    if len(shape) == 3:
        return convolution(shape, x, weight)
    last = looks_channels_last(x) or looks_channels_last(weight)
    return channels_last(shape) if last else contiguous(shape)
