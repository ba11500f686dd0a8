"""A TensorProto's values, from the model's own bytes or from a file in its folder."""

import math
import os
import re
import stat
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tailfuse._core import Error
from tailfuse.onnx import messages, outline
from tailfuse.onnx.messages import pb
from tailfuse.onnx.model import Array

# These are read without the onnx package. Each has a field for values that are not raw.
_COMMON: dict[int, tuple[np.dtype[Any], str]] = {
    pb.TensorProto.FLOAT: (np.dtype(np.float32), "float_data"),
    pb.TensorProto.DOUBLE: (np.dtype(np.float64), "double_data"),
    pb.TensorProto.INT64: (np.dtype(np.int64), "int64_data"),
    pb.TensorProto.INT32: (np.dtype(np.int32), "int32_data"),
    pb.TensorProto.BOOL: (np.dtype(bool), "int32_data"),
}


class Store(NamedTuple):
    """Where the data lies that an outline lacks."""

    file: BinaryIO
    folder: Path | None  # None for a model that was given as bytes.


def dtype(element_type: int) -> np.dtype[Any]:
    if element_type in _COMMON:
        return _COMMON[element_type][0]
    try:
        found: np.dtype[Any] = messages.package().helper.tensor_dtype_to_np_dtype(element_type)
    except KeyError:  # A sequence, a map or an optional.
        return np.dtype(object)
    return found


def _from_span(tensor: pb.TensorProto, file: BinaryIO, offset: int, length: int) -> Array:
    kind, shape = dtype(tensor.data_type), tuple(tensor.dims)
    if kind.hasobject:
        raise Error(f"its type {tensor.data_type} has no raw form")
    packed = kind.isbuiltin != 1 and re.match(r"(?:u?int|float)([246])(?:_|$)", kind.name)
    count = math.prod(shape)
    size = -(-count * int(packed[1]) // 8) if packed else count * kind.itemsize
    if length not in (-1, size):
        raise Error(f"its data has {length} bytes, but its shape takes {size}")
    end = file.seek(0, os.SEEK_END)
    if not 0 <= offset <= end - size:
        name = repr(_entries(tensor).get("location", "the model"))
        raise Error(f"its data is bytes {offset} to {offset + size} of {name}, which has {end}")
    file.seek(offset)
    if kind.isbuiltin != 1:
        whole = pb.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=file.read(size))
        return np.asarray(messages.package().numpy_helper.to_array(whole))
    values = np.empty(shape, kind)
    if file.readinto(values) != size:  # type: ignore[attr-defined]
        raise Error("its file was cut short while it was read")
    return values


def _entries(tensor: pb.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _external(tensor: pb.TensorProto, store: Store) -> Array:
    entries = _entries(tensor)
    if outline.SPAN in entries:
        return _from_span(tensor, store.file, *map(int, entries[outline.SPAN].split()))
    location = entries.get("location", "")
    if store.folder is None:
        fault = f"its data is in the file {location!r}, but a model's bytes have no folder"
        raise Error(f"{fault}: load the model by its path")
    path = Path(os.path.realpath(store.folder / location))
    if os.path.isabs(location) or not path.is_relative_to(os.path.realpath(store.folder)):
        raise Error(f"its data in {location!r} is not named by a path within the model's folder")
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", -1))
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise Error(f"its data in {location!r} is not a regular file")
        with path.open("rb") as file:
            return _from_span(tensor, file, offset, length)
    except OSError as error:
        raise Error(f"its data in {location!r} cannot be read: {error.strerror}") from error


def _inline(tensor: pb.TensorProto, shape: tuple[int, ...]) -> Array:
    if tensor.data_type not in _COMMON or tensor.HasField("segment"):
        return np.asarray(messages.package().numpy_helper.to_array(tensor))
    kind, field = _COMMON[tensor.data_type]
    if tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, kind).reshape(shape)
    return np.array(getattr(tensor, field)[:], kind).reshape(shape)


def read(tensor: pb.TensorProto, store: Store) -> Array:
    """The array shares no memory with any file."""
    try:
        shape = tuple(tensor.dims[:])
        if shape and min(shape) < 0:
            raise Error(f"its shape {list(shape)} has a negative extent")
        if tensor.data_location == pb.TensorProto.EXTERNAL:
            return _external(tensor, store)
        return _inline(tensor, shape)
    except Error as error:
        raise Error(f"tensor {tensor.name}: {error}") from error
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise Error(f"tensor {tensor.name} is damaged: {error}") from error
