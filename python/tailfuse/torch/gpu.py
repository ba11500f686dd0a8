"""Programs on PyTorch's CUDA tensors, with its stream, its allocator and its TF32 flags."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tailfuse import _core, _cuda
from tailfuse.torch.strides import Layout

_LEAST_CAPABILITY = 80
# The engine's kernels for these are no match for PyTorch's.
_CPU_ONLY = {
    *("matmul", "attention", "upsample_linear", "upsample_cubic", "prod", "cumsum", "cumprod"),
    *("argmax", "argmin", "index_put", "weight_gradient", "max_pool_gradient"),
}

current_stream = _cuda.torch_stream
allocator = _cuda.torch_allocator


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


def why_no_kernel(op: str) -> str | None:
    return f"on a GPU, {op} is left to PyTorch" if op in _CPU_ONLY else None


# A warm call asks for the flags, and their public forms take several times as long.


def rounds_linear() -> bool:
    """Whether eager may round the operands of a linear layer."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def rounds_convolutions() -> bool:
    if not torch._C._get_cudnn_enabled():  # They are then matrix products.
        return rounds_linear()
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


def tf32_flag_of(contraction: object) -> Callable[[], bool]:
    is_convolution = contraction is torch.ops.aten.convolution.default
    return rounds_convolutions if is_convolution else rounds_linear


def guard_for(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Dynamo's own test, in C++, of whether other tensors have the same kinds and layouts."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = guards(
        *tensors,
        dynamic_dims_sizes=[list(x.shape) for x in tensors],
        dynamic_dims_strides=[list(x.stride()) for x in tensors],
    ).check
    return check


def is_capturing() -> bool:
    return bool(torch.cuda.is_current_stream_capturing())


def free_bytes(device: torch.device) -> int:
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def seconds(call: Callable[[], object], repeats: int, device: torch.device) -> float:
    """Of one call among `repeats` in a row: the host's time or the GPU's, whichever is longer."""
    stream = torch.cuda.current_stream(device)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream.synchronize()
    start.record(stream)
    for _ in range(repeats):
        call()
    end.record(stream)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / repeats


def environment(device: torch.device) -> tuple[object, ...]:
    """What decides which kernels run, on either side."""
    cudnn = torch.backends.cudnn
    card = _core.cuda_device(device.index or 0)
    versions = torch.__version__, torch.version.cuda, cudnn.version(), _core.cuda_compiler()
    flags = cudnn.enabled, cudnn.benchmark, cudnn.deterministic
    core = os.environ.get("TAILFUSE_CUDA_CORE")
    return card.name, card.multiprocessors, *versions, _core.cuda_source_hash(), *flags, core


def empty(layout: Layout, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(*layout, dtype=dtype, device=device)


def launch(
    call: _core.CudaCall,
    tensors: Sequence[torch.Tensor],
    allocate: Callable[[int], tuple[object, int]],
    weights: _core.WeightCache | None,
) -> None:
    """`tensors` are the inputs, then the outputs."""
    call.run(
        list(map(torch.Tensor.data_ptr, tensors)),
        current_stream(tensors[-1].device),
        allocate,
        weights,
    )
