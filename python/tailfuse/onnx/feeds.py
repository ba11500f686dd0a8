"""What a caller passes for a model's input, as an array of the input's type."""

from typing import Any

import numpy as np

from tailfuse import _tensors
from tailfuse._core import Error
from tailfuse.onnx.model import Array, Input, Shape
from tailfuse.onnx.settings import LARGEST_SETTING


def check_shape(port: Input, shape: Shape) -> None:
    if not port.accepts(shape):
        fault = f"has shape {list(shape)} but the model expects {port.shown()}"
        if port.dims is not None and len(port.dims) == len(shape):
            axis = [
                not isinstance(d, str) and d != n for d, n in zip(port.dims, shape, strict=True)
            ].index(True)
            fault += f": axis {axis} must be {port.dims[axis]}"
        raise Error(f"input {port.name} {fault}")


def converted(port: Input, given: Any) -> Array:
    """From a number, a list, or an array of a like type whose values fit."""
    if type(given) is np.ndarray and given.dtype == port.dtype:
        return given
    if hasattr(given, "mask"):
        raise Error(f"input {port.name} is a masked array; fill it first")
    try:
        is_dlpack = hasattr(given, "__dlpack__") and not hasattr(given, "__array__")
        is_dlpack |= str(getattr(given, "dtype", "")) == "torch.bfloat16"  # Its __array__ fails.
        array = _tensors.from_dlpack(given) if is_dlpack else np.asarray(given)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"input {port.name} must be a list or an array on the CPU: {error}") from error
    are_integers = array.dtype.kind in "iu" and port.dtype.kind in "iu"
    like = np.float32 if _tensors.is_float(port.dtype) else port.dtype
    if array.size and not are_integers and not np.can_cast(array.dtype, like, "same_kind"):
        raise Error(f"input {port.name} has dtype {array.dtype} but must be {port.dtype}")
    result = array.astype(port.dtype, copy=False)
    if are_integers and (lost := array[result != array]).size:
        raise Error(f"input {port.name} holds {lost[0]}, which does not fit {port.dtype}")
    return result


def setting(port: Input, given: Any) -> Array:
    array = converted(port, given)
    if array.size > LARGEST_SETTING:
        limit = f"may hold {LARGEST_SETTING} values, not {array.size}"
        raise Error(f"input {port.name} is read while planning, and so {limit}")
    return array


def for_any_part(port: Input, given: Any) -> Any:
    """ONNX Runtime checks sequences, maps and optionals itself."""
    if port.container:
        return given
    if port.is_setting or port.dtype.kind in "iubO":
        array = converted(port, given)
    else:
        array = _tensors.view(given, f"input {port.name}", port.dtype)
    check_shape(port, array.shape)
    return array
