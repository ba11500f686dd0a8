"""Tensors in `.npy` and `.safetensors` files."""

import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from tailfuse import _files, _safetensors
from tailfuse._core import Error
from tailfuse._tensors import dtype_named, is_bfloat16, is_float
from tailfuse.cli import overwriting
from tailfuse.onnx.model import Input

Array = NDArray[Any]
_ROLE = "results"


def is_safetensors(path: Path) -> bool:
    """Tell the two formats apart by the file's name; refuse any other."""
    if path.suffix.lower() not in (".npy", ".safetensors"):
        raise Error(f"{path}: a tensor file must end in .npy or .safetensors")
    return path.suffix.lower() == ".safetensors"


def shown(dtype: np.dtype[Any] | str, shape: Sequence[int | str]) -> str:
    """As in a graph."""
    own = dtype_named(dtype) if isinstance(dtype, str) else dtype
    name = (
        f"{own.kind}{8 * own.itemsize}" if own.kind in "fiu" else own.name.replace("bfloat", "bf")
    )
    return f"{name}[{', '.join(map(str, shape))}]"


def can_hold(array: Array) -> bool:
    return is_bfloat16(array.dtype) or (array.dtype.isbuiltin == 1 and array.dtype.kind in "fiub")


def converted(array: Array, port: Input, place: object) -> Array:
    """To the input's type, from any like one in which the values fit."""
    if not is_float(port.dtype):
        from tailfuse.onnx import feeds

        try:
            return np.require(feeds.converted(port, array), requirements="A")
        except Error as error:
            raise Error(f"{place}: {error}") from error
    if array.dtype == "V2" and is_bfloat16(port.dtype):  # As np.save writes that type.
        array = array.view(port.dtype)
    if not is_float(array.dtype):
        raise Error(f"{place}: holds {array.dtype}, not floating-point numbers")
    with np.errstate(all="ignore"):
        result: Array = np.require(array, port.dtype, "A")
        if result.dtype != array.dtype and (np.isinf(result) & np.isfinite(array)).any():
            raise Error(f"{place}: holds numbers too large for {port.dtype}")
    return result


def read_npy(path: Path) -> Array:
    try:
        # Mapping checks the header against the file's size, and never unpickles.
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, OverflowError, SyntaxError, TokenError, TypeError) as error:
        raise Error(
            f"{path}: damaged, cut short, or not a .npy file of numbers ({error})"
        ) from error
    return np.asarray(array)


def read_safetensors(path: Path, wanted: Collection[str]) -> dict[str, Array]:
    """Read the wanted tensors that the file holds. It must hold at least one."""
    path.open("rb").close()  # For the usual error if it is missing.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            held = list(file.keys())
            found = {}
            for name in (name for name in held if name in wanted):
                if (dtype := file.get_slice(name).get_dtype()) not in _safetensors.TYPES:
                    known = "BF16, F16, F32, F64, an integer type or BOOL"
                    raise Error(f"{path}: {name} holds {dtype}, not {known}")
                found[name] = _safetensors.tensor_of(file, name)
    except safetensors.SafetensorError as error:
        raise Error(f"{path}: damaged, cut short, or not a .safetensors file ({error})") from error
    if not found:
        raise Error(f"{path}: holds {held[:8]}, but the graph takes {', '.join(wanted)}")
    return found


def write(path: Path, tensors: Mapping[str, Array], *, force: bool) -> None:
    """Replace `path` in one step, so that a failure leaves what was there."""
    if is_safetensors(path) and not force:
        is_own = functools.partial(_safetensors.is_own, role=_ROLE, unmarked=tensors)
        overwriting.require_own(path, is_own, "as `tailfuse run` left it", overwriting.FORCE)
    for name, array in () if is_safetensors(path) else tensors.items():
        if is_bfloat16(array.dtype):
            raise Error(f"{path}: output {name} is bfloat16, which needs a .safetensors file")
    with _files.replacing(path) as draft:
        if is_safetensors(path):
            _safetensors.write(draft, tensors, _ROLE)
        else:
            (array,) = (np.asarray(each, order="C") for each in tensors.values())
            with draft.open("wb") as file:
                # np.save writes through a C stream, and misses a failure in its last flush.
                header = np.lib.format.header_data_from_array_1_0(array)
                np.lib.format.write_array_header_1_0(file, header)
                file.write(array.reshape(-1).data)
