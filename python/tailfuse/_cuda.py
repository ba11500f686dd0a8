"""Graphs on CUDA tensors of any framework, through DLPack."""

import functools
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from tailfuse import _core, _graphs
from tailfuse._core import Error
from tailfuse._tensors import FLOAT32, Array, bits, dtype_named, is_lazy, is_torch, resolved

View = tuple[int, Sequence[int], Sequence[int]]

_DLPACK_CUDA = 2
_DLPACK_CUDA_MANAGED = 13
_DLPACK_DEFAULT_STREAM = 1  # What the driver also calls 0.
_DLPACK_NO_STREAM = -1

# NVIDIA's pip packages put NVRTC where the system's loader does not look.
_core.add_cuda_compiler_folders(
    [
        os.path.join(entry, "nvidia", package, "lib")
        for entry in sys.path
        if isinstance(entry, str) and os.path.isabs(entry)
        for package in ("cu13", "cuda_nvrtc")
    ]
)


class CudaArray:
    """A row-major result on a GPU, which any framework's `from_dlpack` can share."""

    def __init__(
        self, shape: Sequence[int], device: int = 0, stream: int = 0, dtype: np.dtype[Any] = FLOAT32
    ) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self._device = device
        self._stream = stream or _DLPACK_DEFAULT_STREAM
        self._buffer = _core.CudaBuffer(device, dtype.itemsize * math.prod(shape), self._stream)

    @classmethod
    def from_numpy(cls, array: Array) -> Self:
        """Floats of more than 16 bits become float32."""
        is_wide = array.dtype.kind == "f" and array.itemsize > 2
        copy = cls(array.shape, dtype=FLOAT32 if is_wide else array.dtype)
        copy._buffer.write(bits(np.ascontiguousarray(array, copy.dtype)))
        return copy

    def numpy(self) -> Array:
        """Wait for the values, and copy them to the host."""
        array = np.empty(self.shape, self.dtype)
        self._buffer.read(bits(array))
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: object = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a CudaArray is shared only as it is; numpy() makes a copy")
        if (stream or _DLPACK_DEFAULT_STREAM) not in (self._stream, _DLPACK_NO_STREAM):
            self._buffer.synchronize()
        return self._buffer.export(self.shape, self.dtype.name, self._device)


def is_cuda(tensor: Any) -> bool:
    try:
        return tensor.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED)
    except (AttributeError, BufferError, RuntimeError, ValueError):
        return False


def torch_stream(device: Any) -> int:
    """PyTorch's current one. The public form takes several times as long."""
    return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(device.index))


def torch_allocator(device: Any) -> Callable[[int], tuple[object, int]]:
    torch = sys.modules["torch"]

    def allocate(size: int) -> tuple[object, int]:
        memory = torch.empty_strided((size,), (1,), dtype=torch.uint8, device=device)
        return memory, memory.data_ptr()

    return allocate


@functools.cache
def _name(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to work it out."""
    return dtype.name


def _torch_view(tensor: Any, what: str, dtype: str | None) -> View:
    torch = sys.modules["torch"]
    if dtype and tensor.dtype != getattr(torch, dtype):
        raise Error(f"{what} has dtype {tensor.dtype} but must be {dtype}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise Error(f"{what} must be a plain, dense tensor")
    return tensor.data_ptr(), tensor.shape, tensor.stride()


class Call:
    """One call, on its first input's device. If that input is PyTorch's, so is the rest."""

    def __init__(self, first: Any, what: str, stream: int | None) -> None:
        if not is_cuda(first):
            raise Error(f"a stream was given, but {what} is not a CUDA tensor")
        if stream is not None and (type(stream) is not int or not 0 <= stream < 1 << 64):
            raise Error(f"stream must be a CUDA stream's handle as an int, not {stream!r}")
        self._device = int(first.__dlpack_device__()[1])
        self._stream = stream or 0
        self._torch_device = None
        self._copies: list[Any] = []  # To live until the work is enqueued.
        if stream is None and is_torch(first):
            self._torch_device = first.device
            self._stream = torch_stream(first.device)

    def view(self, tensor: Any, what: str, dtype: np.dtype[Any] | None) -> View:
        """With no `dtype`, it may have any."""
        name = None if dtype is None else _name(dtype)
        if not is_cuda(tensor):
            raise Error(f"{what} is not a CUDA tensor, but the first input is")
        if is_lazy(tensor):
            if self._torch_device is None:  # PyTorch would free a copy in another stream's order.
                raise Error(f"{what} is a negated view or a zero tensor; copy it for this stream")
            self._copies.append(tensor := resolved(tensor))
        if self._torch_device is not None and is_torch(tensor):
            # Its DLPack export minds the current device.
            return _torch_view(tensor, what, name)
        try:
            plain = tensor.detach() if is_torch(tensor) else tensor
            capsule = plain.__dlpack__(stream=self._stream or _DLPACK_DEFAULT_STREAM)
            view = _core.view_of_capsule(capsule, name)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise Error(f"{what} cannot be read as a CUDA tensor: {error}") from error
        if view is None:
            raise Error(f"{what} has dtype {getattr(tensor, 'dtype', '?')} but must be {dtype}")
        return view

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        if self._torch_device is None:
            return CudaArray(shape, self._device, self._stream, dtype_named(dtype))
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self._torch_device)

    def run(
        self,
        program: _core.Program,
        inputs: Sequence[View],
        outputs: Sequence[View],
        weights: _core.WeightCache | None,
    ) -> None:
        allocate = None if self._torch_device is None else torch_allocator(self._torch_device)
        _core.run_cuda(program, inputs, outputs, self._stream, allocate, weights)


def explain(program: _core.Program, graph: _core.Graph) -> str:
    """For row-major tensors on the first GPU, or on an H100 if there is none."""
    try:
        device = _core.cuda_device(0)
    except Error:
        device = _core.CudaDevice()
    inputs = [(0, node.shape, ()) for node in graph.sources()]
    outputs = [(0, node.shape, ()) for node in _graphs.outputs(graph)]
    return f"device: {device.name}\n{_core.explain_cuda(program, inputs, outputs, device)}"
