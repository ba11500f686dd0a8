"""A TensorProto's values, from the model's own bytes or from a file in its folder."""

import math
import os
import re
import stat
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from tailfuse._core import Error
from tailfuse._tensors import is_bfloat16
from tailfuse.onnx import kinds, onnx_package, outline, proto
from tailfuse.onnx.model import Array

# These are read without the onnx package. Each has a field for values that are not raw.
_COMMON = {
    proto.FLOAT: "float_data",
    7: "int64_data",
    11: "double_data",
    **dict.fromkeys((2, 3, 6, 9, proto.FLOAT16, proto.BFLOAT16), "int32_data"),
}
_LARGEST_DENSE = 1 << 29  # Elements, of a sparse tensor.


class Store(NamedTuple):
    """Where the data lies that an outline lacks."""

    file: BinaryIO
    folder: Path | None  # None for a model that was given as bytes.


def _by_onnx(tensor: proto.Tensor, raw_data: bytes | None) -> Array:
    onnx = onnx_package.imported()
    whole = onnx.TensorProto(
        dims=tensor.dims,
        data_type=tensor.data_type,
        raw_data=raw_data,
        float_data=np.frombuffer(tensor.float_data, np.float32),
        double_data=np.frombuffer(tensor.double_data, np.float64),
        int32_data=tensor.int32_data,
        string_data=tensor.string_data,
        uint64_data=[value % 2**64 for value in tensor.uint64_data],
    )
    return np.asarray(onnx.numpy_helper.to_array(whole))


def _from_span(tensor: proto.Tensor, file: BinaryIO, offset: int, length: int) -> Array:
    kind, shape = kinds.dtype(tensor.data_type), tuple(tensor.dims)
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
    if kind.isbuiltin != 1 and not is_bfloat16(kind):
        return _by_onnx(tensor, file.read(size))
    values = np.empty(shape, kind)
    if file.readinto(values.reshape(-1).view(np.uint8)) != size:  # type: ignore[attr-defined]
        raise Error("its file was cut short while it was read")
    return values


def _entries(tensor: proto.Tensor) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _external(tensor: proto.Tensor, store: Store) -> Array:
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


def _inline(tensor: proto.Tensor, shape: tuple[int, ...]) -> Array:
    if tensor.segment is not None:
        raise Error("it is stored in segments, which are not supported")
    if tensor.data_type not in _COMMON:
        return _by_onnx(tensor, tensor.raw_data)
    kind, field = kinds.dtype(tensor.data_type), _COMMON[tensor.data_type]
    if tensor.raw_data is not None:
        return np.frombuffer(tensor.raw_data, kind).reshape(shape)
    values = getattr(tensor, field)
    if kind in kinds.OF_16_BITS:  # Each integer holds one element's bits.
        return np.array(values, np.int32).astype(np.uint16).view(kind).reshape(shape)
    return (np.frombuffer(values, kind) if kind.kind == "f" else np.array(values, kind)).reshape(
        shape
    )


def read(tensor: proto.Tensor, store: Store) -> Array:
    """The array shares no memory with any file."""
    try:
        shape = tuple(tensor.dims)
        if shape and min(shape) < 0:
            raise Error(f"its shape {list(shape)} has a negative extent")
        if tensor.data_location == proto.EXTERNAL:
            return _external(tensor, store)
        return _inline(tensor, shape)
    except Error as error:
        raise Error(f"tensor {tensor.name}: {error}") from error
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise Error(f"tensor {tensor.name} is damaged: {error}") from error


def dense(sparse: proto.SparseTensor, store: Store) -> Array:
    values, indices = read(sparse.values, store), read(sparse.indices, store)
    shape, name = tuple(sparse.dims), sparse.values.name
    if math.prod(shape) > _LARGEST_DENSE:
        raise Error(f"sparse tensor {name} of shape {list(shape)} passes 2^29 elements")
    try:
        array = np.zeros(shape, values.dtype)
        places = np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)
        array.flat[np.ravel_multi_index(places, shape)] = values.reshape(len(indices))
    except (ValueError, TypeError) as error:
        raise Error(f"sparse tensor {name} is damaged: {error}") from error
    return array
