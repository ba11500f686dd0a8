"""Keeps ops whole that tracing would spell with others, to other values, strides or draws."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size

from tailfuse.torch import dtypes, strides
from tailfuse.torch.rules import RULES, WIDE
from tailfuse.torch.rules.resampling import RESIZES

aten = torch.ops.aten
Kernel = Callable[..., Any]


def _interpolate(op: Kernel, x: torch.Tensor, size: Sequence[int] | None, *rest: Any) -> Any:
    """The overload that takes a size or scales. Its C++ form takes no symbolic sizes."""
    *align_corners, scales = rest
    size = upsample_compute_output_size(x.shape, size, scales)
    return op(x, size, *align_corners, *(scales or ()))


def _max_pool1d(x: torch.Tensor, *args: Any, **named: Any) -> Any:
    """Without gradients, the CPU has a kernel of its own, with a contiguous result."""
    y = aten.max_pool1d_with_indices(x, *args, **named)[0]
    return y if y.requires_grad or x.device.type != "cpu" else y.contiguous()


def _dropout(traced: Kernel, x: torch.Tensor, p: float, train: bool) -> Any:
    """Eager draws nothing to drop everything."""
    return x * 0 if train and p == 1 else traced(x, p, train)


def _pad_circular(x: torch.Tensor, pad: Sequence[int]) -> Any:
    """Eager writes each edge in place, for which tracing would copy the whole tensor."""
    pairs = list(zip(pad[::2], pad[1::2], reversed(x.shape), strict=False))
    if x.dim() - len(pairs) not in (1, 2) or not all(
        0 <= a <= n and 0 <= b <= n for a, b, n in pairs
    ):
        return aten._pad_circular.default._op_dk(DispatchKey.CompositeImplicitAutograd, x, pad)
    for i, (before, after, extent) in enumerate(pairs, 1):
        x = torch.cat([x.narrow(-i, extent - before, before), x, x.narrow(-i, 0, after)], -i)
    return x.contiguous()


def _one_hot(traced: Kernel, x: torch.Tensor, num_classes: int = -1) -> Any:
    """As eager does it. Tracing would compare each index with each class."""
    if x.dtype != torch.int64 or num_classes <= 0:
        return traced(x, num_classes)
    return x.new_zeros([*x.shape, num_classes]).scatter(-1, x.unsqueeze(-1), 1)


def _instance_norm(x: torch.Tensor, *rest: Any) -> Any:
    """Eager merges the samples with the channels, for which saved values would need a copy."""
    weight, bias, mean, variance, uses_input, _momentum, eps, _cudnn = rest
    is_plain = uses_input and mean is None and variance is None and x.dtype in dtypes.FLOATS
    is_plain = is_plain and all(each is None or each.dtype == x.dtype for each in (weight, bias))
    if is_plain and x.requires_grad and x.device.type == "cpu" and type(x.shape[1]) is int:
        return torch.group_norm(x.contiguous(), x.shape[1], weight, bias, eps)
    return aten.instance_norm.default._op_dk(DispatchKey.CompositeImplicitAutograd, x, *rest)


def _resized(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    last = strides.has_example(x) and strides.looks_channels_last(strides.example_layout(x))
    chosen = formats[x.dim()] if last else torch.contiguous_format
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=chosen)


def _fake_results() -> dict[Any, Kernel]:
    results: dict[Any, Kernel] = {}
    for name in RESIZES:
        forward, backward = getattr(aten, name).default, getattr(aten, f"{name}_backward").default
        results[forward] = lambda x, size, *_: _resized(x, [*x.shape[:2], *size])
        results[backward] = lambda gradient, _size, shape, *_: _resized(gradient, shape)
    margin = aten.multilabel_margin_loss_forward.default
    results[margin] = torch._decomp.decomposition_table[margin]
    results[aten.multilabel_margin_loss_backward.default] = lambda _, x, *__: x.new_empty(x.shape)
    for op in RULES.keys() - WIDE:
        if torch.Tag.pointwise in op.tags and DispatchKey.Autograd in op.py_kernels:
            results[op] = lambda x, *_: x.neg()
            if (backward := getattr(aten, f"{op._opname}_backward", None)) is not None:
                results[backward.default] = lambda gradient, x, *_: gradient * x
    return results


# Tracing never meets these ops otherwise, so most have no kernel for symbolic sizes.
FAKE_RESULTS = _fake_results()


def _spellings() -> dict[Any, Kernel | None]:
    """What tracing is to call in each op's place. None stands for the op itself."""
    spellings: dict[Any, Kernel | None] = dict.fromkeys(FAKE_RESULTS)
    for packet in (getattr(aten, name) for name in RESIZES):
        spellings[packet.vec] = functools.partial(_interpolate, packet.default)
    spellings[aten.max_pool1d.default] = _max_pool1d
    traced = aten.dropout.default.py_kernels[DispatchKey.CompositeImplicitAutograd]
    spellings[aten.dropout.default] = functools.partial(_dropout, traced)
    spellings[aten.instance_norm.default] = _instance_norm
    spellings[aten._pad_circular.default] = _pad_circular
    if spelled := aten.one_hot.default.py_kernels.get(DispatchKey.CompositeImplicitAutograd):
        spellings[aten.one_hot.default] = functools.partial(_one_hot, spelled)
    return spellings


@contextlib.contextmanager
def kept_whole() -> Iterator[None]:
    """These tables serve tracing alone, and `torch.export` swaps their entries in the same way."""
    spellings = _spellings()
    before = {op: op.py_kernels for op in spellings}
    try:
        for op, kernel in spellings.items():
            op.py_kernels = dict(before[op])
            op.py_kernels.pop(DispatchKey.Autograd, None)
            op.py_kernels.pop(DispatchKey.CompositeImplicitAutograd, None)
            if kernel is not None:
                op.py_kernels[DispatchKey.CompositeImplicitAutograd] = kernel
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernels in before.items():
            op.py_kernels = kernels
            op._dispatch_cache.clear()
