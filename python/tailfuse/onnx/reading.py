"""An `.onnx` file, or its bytes, as a `Model`."""

import io
import os
import stat
from pathlib import Path
from typing import BinaryIO

from tailfuse import _foreign, _paths
from tailfuse._core import Error
from tailfuse.onnx import onnx_package, outline, proto, scopes, simplify, support, tensors
from tailfuse.onnx.model import Input, Model

_LARGEST_FILE = (2 << 30) - 1  # Protobuf's limit.
_OLDEST_OPSET = 6  # The converter's step from 6 to 7 refuses symbolic shapes and most broadcasts.
_LFS_POINTER = b"version https://git-lfs"


def _size(file: BinaryIO) -> int:
    if (size := file.seek(0, os.SEEK_END)) > _LARGEST_FILE:
        raise Error("an ONNX file holds less than 2 GiB; larger weights go in external data")
    file.seek(0)
    if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
        raise Error("it is a Git LFS pointer, not the model: run `git lfs pull`")
    return size


def _parse(data: bytes) -> proto.Model:
    if not (model := proto.Model.decode(data)).graph.output:
        raise Error(f"{proto.DAMAGED}: it has no outputs")
    return model


def _opset(model: proto.Model) -> int:
    if (opset := scopes.own_opset(model.opset_import)) is not None:
        return opset
    if not any(node.domain in scopes.OWN_DOMAINS for node in model.graph.node):
        return int(onnx_package.imported().defs.onnx_opset_version())
    if model.ir_version >= 3:
        raise Error(f"{proto.DAMAGED}: it names no opset")
    return 1  # As before opsets had names.


def _upgraded(file: BinaryIO, opset: int) -> proto.Model:
    """The converter takes the whole model, with its weights."""
    onnx = onnx_package.imported()
    file.seek(0)
    try:
        old = onnx.ModelProto.FromString(file.read())
        if scopes.own_opset(old.opset_import) is None:
            old.opset_import.add(version=opset)
        upgraded = onnx.version_converter.convert_version(old, _OLDEST_OPSET)
    except onnx_package.failures() as error:
        raise Error(f"onnx cannot convert it from opset {opset}: {error}") from error
    return _parse(upgraded.SerializeToString())


def port(info: proto.ValueInfo) -> Input:
    """An input or an output, as the model declares it."""
    tensor = info.type.tensor_type
    dims = [
        dim.dim_value if dim.dim_value >= 0 else dim.dim_param.strip("?") or f"{info.name}_{axis}"
        for axis, dim in enumerate(tensor.shape.dim if tensor.shape else ())
    ]
    return Input(info.name, tensors.dtype(tensor.elem_type), dims if tensor.shape else None)


def _unfolded(store: tensors.Store, source: str) -> Model:
    data = outline.read(store.file, _size(store.file))
    parsed = _parse(data)
    graph, opset = parsed.graph, _opset(parsed)
    if opset < _OLDEST_OPSET:
        graph, opset = _upgraded(store.file, opset).graph, _OLDEST_OPSET
    body = scopes.read(graph, parsed.functions, opset, store)
    inputs = [port(each) for each in graph.input if each.name not in body.constants]
    output_dims = [port(each).dims for each in graph.output]
    model = Model(source, opset, inputs, simplify.pruned(body), output_dims, data)
    types = [each.type.tensor_type.elem_type or proto.FLOAT for each in graph.output]
    return support.checked(model, list(map(tensors.dtype, types)))


def _read(file: BinaryIO, folder: Path | None, source: str) -> Model:
    try:
        return simplify.folded(_unfolded(tensors.Store(file, folder), source))
    except Error as error:
        raise Error(f"{source}: {_foreign.described(file) or error}") from error


def read_model(path: Path) -> Model:
    with path.open("rb") as file:
        is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        seekable = file if is_regular else io.BytesIO(file.read(_LARGEST_FILE + 1))
        return _read(seekable, path.parent, _paths.shown(path))


def read_bytes(data: bytes, folder: Path | None = None) -> Model:
    """`folder` holds any external data."""
    return _read(io.BytesIO(data), folder, "<bytes>")
