"""Any framework's tensors as memory that the engine can read: aligned, and holding the values."""

import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from tailfuse import _core
from tailfuse._core import Error
from tailfuse._locks import importing

Array = np.ndarray[Any, np.dtype[Any]]  # Without the import of numpy.typing.

FLOAT32 = np.dtype(np.float32)


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    """NumPy has bfloat16 only through ml_dtypes, whose import other types should not wait for."""
    if name == "bfloat16":
        with importing:
            import ml_dtypes  # noqa: F401  # It tells NumPy the name.
    return np.dtype(name)


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def bits(array: Array) -> Array:
    """For what takes a buffer, which an array of bfloat16 does not give."""
    return array.view(f"u{array.itemsize}")


def empty(shape: Sequence[int], dtype: str) -> Array:
    """Row-major, from the engine's pool."""
    if dtype == "bfloat16":
        return _core.empty(shape, (), "float16").view(dtype_named(dtype))
    return _core.empty(shape, (), dtype)


def is_torch(tensor: Any) -> bool:
    return "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor)


def is_lazy(tensor: Any) -> bool:
    """PyTorch has negated views and zero tensors, and DLPack says nothing of either."""
    return is_torch(tensor) and (tensor.is_neg() or tensor._is_zerotensor())


def resolved(tensor: Any) -> Any:
    """A lazy tensor's values in memory, on its device and with its strides."""
    torch = sys.modules["torch"]
    shape, strides = tensor.shape, tensor.stride()
    reach = sum((extent - 1) * step for extent, step in zip(shape, strides, strict=True))
    span = reach + 1 if tensor.numel() else 0
    if tensor._is_zerotensor():
        memory = torch.zeros(span, dtype=tensor.dtype, device=tensor.device)
    else:
        memory = tensor.detach().as_strided((span,), (1,)).resolve_neg()
    return memory.as_strided(shape, strides)


def from_dlpack(tensor: Any) -> Array:
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError):
        with contextlib.suppress(TypeError):
            return _core.bfloat16_bits(tensor).view(dtype_named("bfloat16"))
        raise


def view(tensor: Any, what: str, dtype: np.dtype[Any] | None = FLOAT32) -> Array:
    """The tensor as a NumPy array, which is a copy only if the tensor is lazy.

    With no `dtype`, it may have any.
    """
    # Importing that module would take a fifth of the time to the first result.
    if isinstance(tensor, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise Error(f"{what} is a masked array; fill it first")
    array: Any
    if isinstance(tensor, np.ndarray | np.generic):
        array = np.asarray(tensor)
    elif hasattr(tensor, "__dlpack__"):
        try:
            plain = resolved(tensor) if is_lazy(tensor) else tensor
            array = from_dlpack(plain.detach() if hasattr(plain, "detach") else plain)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            kind = "a tensor" if dtype is None else f"a tensor of {dtype}"
            own = f" (it has {tensor.dtype})" if hasattr(tensor, "dtype") else ""
            raise Error(f"{what} cannot be read as {kind} on the CPU{own}: {error}") from error
        if array.size and is_torch(plain) and not plain.data_ptr():  # NumPy would make some up.
            raise Error(f"{what} has no memory: its storage was resized to 0")
    else:
        raise Error(f"{what} must be a NumPy array or a DLPack tensor, not {type(tensor).__name__}")
    if dtype is not None and array.dtype != dtype:
        raise Error(f"{what} has dtype {array.dtype} but must be {dtype}")
    return cast(Array, array)


def without_repeats(array: Array) -> Array:
    """Each axis of stride 0 is cut to one element."""
    return array[(*(slice(None if step else 1) for step in array.strides), ...)]


def readable(tensor: Any, what: str, dtype: np.dtype[Any] = FLOAT32) -> Array:
    """Weights that are mapped from a file may lie at any address, and are then copied."""
    if type(tensor) is np.ndarray and tensor.dtype is dtype and tensor.flags.aligned:
        return tensor  # The checks of `view` would take most of a small call's time.
    array = view(tensor, what, dtype)
    if array.flags.aligned:
        return array
    return np.broadcast_to(without_repeats(array).copy("K"), array.shape)


def writable(tensor: Any, what: str, dtype: np.dtype[Any] = FLOAT32) -> Array:
    array = (
        tensor
        if type(tensor) is np.ndarray and tensor.dtype is dtype
        else view(tensor, what, dtype)
    )
    if not array.flags.aligned:
        raise Error(f"{what} is not aligned to {dtype.itemsize} bytes")
    if not array.flags.writeable:
        raise Error(f"{what} is read-only")
    return array


def begin_write(tensor: Any, what: str) -> None:
    """Autograd and `freeze` both go by PyTorch's count of the writes to a tensor."""
    if type(tensor) is not np.ndarray and is_torch(tensor):
        if is_lazy(tensor):
            raise Error(f"{what} is a negated view or a zero tensor, which cannot be written")
        sys.modules["torch"].autograd.graph.increment_version(tensor)
