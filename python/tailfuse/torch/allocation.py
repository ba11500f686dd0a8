"""Memory for the results of a region on the CPU."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tailfuse import _core
from tailfuse.torch import dtypes
from tailfuse.torch.builder import Form

_SMALLEST_POOLED = 4 << 20  # In bytes. Below it, PyTorch's allocator keeps its pages warm.
# The pool rounds up to huge pages. So saved values share a buffer, until that wastes little.
_HUGE_PAGE = 2 << 20
_MOST_WASTE = 1 / 24
_SMALLEST_SHARING = 128 << 10
_PAGE = 4096


def _bytes(form: Form) -> int:
    return math.prod(form.layout.shape) * form.dtype.itemsize


def _room(form: Form) -> int:
    return -(-_bytes(form) // _PAGE) * _PAGE


def empty(form: Form) -> torch.Tensor:
    layout, dtype = form
    if _bytes(form) < _SMALLEST_POOLED:
        return torch.empty_strided(*layout, dtype=dtype, device="cpu")
    in_numpy = "float16" if dtype == torch.bfloat16 else dtypes.NAMES[dtype]
    return torch.from_numpy(_core.empty(*layout, in_numpy)).view(dtype)


def _in_one_buffer(forms: Sequence[Form]) -> Iterator[torch.Tensor]:
    sizes = list(map(_room, forms))
    if sum(sizes) < _SMALLEST_POOLED:
        yield from map(empty, forms)
        return
    rest = _core.empty([sum(sizes)], [], "uint8")
    for (layout, dtype), size in zip(forms, sizes, strict=True):
        yield torch.from_numpy(rest[:size]).view(dtype).as_strided(*layout)
        rest = rest[size:]


def results(wanted: Sequence[Any], saved: int) -> list[Any]:
    """A tensor for each form. So many at the end are only for the backward pass."""
    made = list(wanted)
    sharing: list[int] = []
    pending = 0
    for i, x in enumerate(wanted):
        if isinstance(x, Form):
            if i < len(wanted) - saved or _bytes(x) < _SMALLEST_SHARING:
                made[i] = empty(x)
            else:
                sharing.append(i)
                pending += _room(x)
        if sharing and (-pending % _HUGE_PAGE <= _MOST_WASTE * pending or i + 1 == len(wanted)):
            for j, tensor in zip(
                sharing, _in_one_buffer([wanted[j] for j in sharing]), strict=True
            ):
                made[j] = tensor
            sharing, pending = [], 0
    return made
