"""A TensorProto's values, from the model's own bytes or from a file in its folder."""

import math
import os
import re
import stat
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tailfuse._core import Error
from tailfuse.onnx.model import Array


def dtype(element_type: int) -> np.dtype[Any]:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(element_type)
    except KeyError:  # A sequence, a map or an optional.
        return np.dtype(object)


def _external(tensor: onnx.TensorProto, folder: Path) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    path = Path(os.path.realpath(folder / location))
    if os.path.isabs(location) or not path.is_relative_to(os.path.realpath(folder)):
        raise Error(f"its data in {location!r} is not named by a path within the model's folder")
    kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    packed = re.match(r"(?:u?int|float)([246])(?:_|$)", kind.name)  # Several to a byte.
    count, offset = math.prod(tensor.dims), int(entries.get("offset", 0))
    size = -(-count * int(packed[1]) // 8) if packed else count * kind.itemsize
    if int(entries.get("length", size)) != size:
        raise Error(f"its data has {entries['length']} bytes, but its shape takes {size}")
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise Error(f"its data in {location!r} is not a regular file")
        if not 0 <= offset <= status.st_size - size:
            span = f"bytes {offset} to {offset + size}"
            raise Error(f"its data is {span} of {location!r}, which has {status.st_size}")
        if kind.isbuiltin == 1:
            values = np.fromfile(path, kind.newbyteorder("<"), count, offset=offset)
            return values.reshape(tuple(tensor.dims))
        data = np.fromfile(path, np.uint8, size, offset=offset).tobytes()
        whole = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        return onnx.numpy_helper.to_array(whole)
    except OSError as error:
        raise Error(f"its data in {location!r} cannot be read: {error.strerror}") from error


def read(tensor: onnx.TensorProto, folder: Path) -> Array:
    try:
        if any(extent < 0 for extent in tensor.dims):
            raise Error(f"its shape {list(tensor.dims)} has a negative extent")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return _external(tensor, folder)
        return onnx.numpy_helper.to_array(tensor)
    except Error as error:
        raise Error(f"tensor {tensor.name}: {error}") from error
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise Error(f"tensor {tensor.name} is damaged: {error}") from error
