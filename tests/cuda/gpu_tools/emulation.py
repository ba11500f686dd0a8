"""Puts the emulator in the place of CUDA's driver and compiler."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

from gpu_tools import ROOT
from tailfuse import Error, _core, _cuda

if TYPE_CHECKING:
    import torch

# Capability, and the shared memory of a block.
GPUS = {"sm_90": (90, 227 << 10), "sm_80": (80, 163 << 10)}


def library_path() -> Path:
    built = ROOT / "build/release/tests/cuda/libtailfuse_emulator.so"
    return Path(os.environ.get("TAILFUSE_EMULATOR", built))


def environment() -> dict[str, str]:
    """A process must have these before it first uses CUDA."""
    return dict.fromkeys(("TAILFUSE_CUDA_DRIVER", "TAILFUSE_NVRTC"), str(library_path()))


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(library_path()))
    loaded.tailfuse_emulator_new_context.restype = ctypes.c_void_p
    return loaded


@contextlib.contextmanager
def gpu(name: str = "sm_90", multiprocessors: int = 4) -> Iterator[None]:
    """A GPU with a context of its own, in which no kernel has been loaded or checked yet."""
    capability, shared_bytes = GPUS[name]
    library().tailfuse_emulator_configure(capability, multiprocessors, shared_bytes, 0)
    context = ctypes.c_void_p(library().tailfuse_emulator_new_context(0))
    library().cuCtxPushCurrent_v2(context)
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(ctypes.byref(context))


def launches(entry: str) -> int:
    return int(library().tailfuse_emulator_launches(entry.encode()))


def _adopt(tensor: "torch.Tensor") -> ctypes.c_void_p:
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    address = ctypes.c_void_p(tensor.data_ptr())
    library().tailfuse_emulator_adopt(address, ctypes.c_size_t((reach + 1) * tensor.element_size()))
    return address


@contextlib.contextmanager
def adopted(tensors: Sequence["torch.Tensor"]) -> Iterator[None]:
    """The tensors pass for the GPU's, and what is enqueued meanwhile has run by the end."""
    addresses = [_adopt(x) for x in tensors if x.numel() > 0]
    try:
        yield
    finally:
        faulted = library().cuStreamSynchronize(None) != 0
        for address in addresses:
            library().cuMemFree_v2(address)
    if faulted:
        raise Error("a kernel faulted in the emulator")


@contextlib.contextmanager
def cpu_tensors_as_cuda(rule: str = "even") -> Iterator[None]:
    """Send the backend's CPU tensors down its CUDA path, as PyTorch itself has no GPU to offer.

    Eager then rounds by `rule` wherever CUDA's flags allow TF32. Every race is a tie, which
    the engine wins.
    """
    import torch

    from gpu_tools import models
    from tailfuse.torch import gpu as backend

    real_launch, real_allocator = backend.launch, backend.allocator
    lasting: list[torch.Tensor] = []  # Frozen weights outlive their call.

    def allocator(device: torch.device) -> Callable[[int], tuple[object, int]]:
        def allocate(size: int) -> tuple[object, int]:
            memory: Any
            memory, address = real_allocator(device)(size)
            _adopt(memory.fill_(255))
            lasting.append(memory)
            return memory, address

        return allocate

    def launch(call: _core.CudaCall, tensors: Sequence[torch.Tensor], *rest: Any) -> None:
        with adopted(tensors):
            real_launch(call, tensors, *rest)

    patches: dict[str, Any] = {
        "is_gpu": lambda _: True,
        "current_stream": lambda _: 0,
        "is_capturing": lambda: False,
        "free_bytes": lambda _: 80 << 30,
        "launch": launch,
        "allocator": allocator,
        "seconds": lambda *_, **__: 1.0,
    }
    loaded = mock.patch.multiple(_cuda, torch_stream=lambda _: 0, torch_allocator=allocator)
    with mock.patch.multiple(backend, **patches), loaded, models.eager_with_tf32(rule):
        try:
            yield
        finally:
            for memory in lasting:
                library().cuMemFree_v2(ctypes.c_void_p(memory.data_ptr()))
