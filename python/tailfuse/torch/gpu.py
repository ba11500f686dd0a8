"""Programs on PyTorch's CUDA tensors, with its stream, its allocator and its TF32 flags."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tailfuse import _core
from tailfuse._cuda import View
from tailfuse.torch.strides import Layout

_LEAST_CAPABILITY = 80


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def why_unusable(device: torch.device) -> str | None:
    try:
        found = _core.cuda_device(device.index or 0)
        _core.cuda_compiler()
    except _core.Error as error:
        return str(error)
    return f"{found.name} is older than sm_80" if found.capability < _LEAST_CAPABILITY else None


def tf32_flags() -> tuple[bool, bool]:
    """Whether eager may round the operands of convolutions, and of linear layers."""
    backends: Any = torch.backends
    linear = backends.cuda.matmul.fp32_precision == "tf32"
    if not backends.cudnn.enabled:  # Convolutions are then matrix products.
        return linear, linear
    return backends.cudnn.conv.fp32_precision == "tf32", linear


def current_stream(device: torch.device) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def empty(layout: Layout, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(*layout, dtype=torch.float32, device=device)


def allocator(device: torch.device) -> Callable[[int], tuple[object, int]]:
    def allocate(size: int) -> tuple[object, int]:
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        return memory, memory.data_ptr()

    return allocate


def _views(tensors: Sequence[torch.Tensor]) -> list[View]:
    return [(x.data_ptr(), x.shape, x.stride()) for x in tensors]


def checked_view(tensor: torch.Tensor, what: str) -> View:
    if tensor.dtype != torch.float32:
        raise _core.Error(f"{what} has dtype {tensor.dtype} but must be float32")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise _core.Error(f"{what} must be a plain, dense tensor")
    return _views([tensor])[0]


def run(
    program: _core.Program,
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    weights: _core.WeightCache | None,
) -> None:
    device = outputs[0].device
    stream = current_stream(device)
    _core.run_cuda(program, _views(inputs), _views(outputs), stream, allocator(device), weights)


def explain(
    program: _core.Program, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> str:
    device = _core.cuda_device(outputs[0].device.index or 0)
    return _core.explain_cuda(program, _views(inputs), _views(outputs), device)
