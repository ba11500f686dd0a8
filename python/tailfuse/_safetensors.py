"""Writing `.safetensors` files, with a mark by which a later command knows them as its own.

The mark is a digest of the tensors and of the file's role. So it does not hold for a file that was
saved again with other values, even if its metadata were kept.
"""

import functools
import hashlib
import json
import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailfuse._core import Error
from tailfuse._tensors import bits, dtype_named

Tensors = Mapping[str, NDArray[Any]]

TYPES = (
    "BF16",
    "F16",
    "F32",
    "F64",
    "I8",
    "I16",
    "I32",
    "I64",
    "U8",
    "U16",
    "U32",
    "U64",
    "BOOL",
)  # Those of NumPy and ml_dtypes.
_HEADER_LENGTH = struct.Struct("<Q")
_METADATA = "__metadata__"
_MARK = "tailfuse"  # src/api/weights_file.cpp counts on the length of its entry.


def _mark(role: str, names: Iterable[str], tensor: Callable[[str], NDArray[Any]]) -> dict[str, str]:
    digest = hashlib.sha256(json.dumps(role).encode())
    for name in sorted(names):
        array = np.asarray(tensor(name), order="C")
        dtype = [] if array.dtype == np.float32 else [array.dtype.name]  # As earlier releases did.
        digest.update(json.dumps([name, array.shape, *dtype]).encode())
        digest.update(bits(array).reshape(-1).data)
    return {_MARK: digest.hexdigest()}


def tensor_of(file: Any, name: str) -> NDArray[Any]:
    """From a file that the library has opened."""
    if file.get_slice(name).get_dtype() == "BF16":
        dtype_named("bfloat16")  # The library asks NumPy for it by that name.
    array: NDArray[Any] = file.get_tensor(name)
    return array


def write(draft: Path, tensors: Tensors, role: str) -> None:
    import safetensors.numpy

    if _METADATA in tensors:
        raise Error(f"a .safetensors file cannot hold a tensor named {_METADATA}")
    # The library writes an array's memory as it lies, whatever its strides.
    row_major = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    try:
        safetensors.numpy.save_file(row_major, draft, _mark(role, tensors, row_major.__getitem__))
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error


def offsets(written: Path) -> dict[str, int]:
    """From the start of the file. The header gives them from its own end."""
    with written.open("rb") as file:
        (length,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
        entries = json.loads(file.read(length))
        del entries[_METADATA]
        return {name: file.tell() + entry["data_offsets"][0] for name, entry in entries.items()}


def is_own(path: Path, role: str, unmarked: Tensors | None) -> bool:
    """Whether it is as `write` left it for this role, or holds just the tensors `unmarked`.

    The first release wrote no mark, so only their contents can vouch for its files.
    """
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            names, mark = list(file.keys()), file.metadata()
            if not mark and unmarked is not None and set(unmarked) == set(names):
                mark = _mark(role, names, unmarked.__getitem__)
            return bool(
                list(mark or ()) == [_MARK]
                and all(file.get_slice(name).get_dtype() in TYPES for name in names)
                and mark == _mark(role, names, functools.partial(tensor_of, file))
            )
    except (safetensors.SafetensorError, OSError):
        return False
