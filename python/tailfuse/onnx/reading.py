"""An `.onnx` file as a `Model`."""

import os
from pathlib import Path

import onnx
import onnx.version_converter
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from tailfuse import _files
from tailfuse._core import Error
from tailfuse.onnx import scopes, simplify, support, tensors
from tailfuse.onnx.model import Input, Model

_LARGEST_FILE = (2 << 30) - 1  # Protobuf's limit.
_OLDEST_OPSET = 6  # The converter's step from 6 to 7 refuses symbolic shapes and most broadcasts.
# What onnx's C++ raises for a model that it cannot follow.
_ONNX_FAILURES = (
    RuntimeError,
    ValueError,
    IndexError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    onnx.version_converter.ConvertError,
)


def _parse(path: Path) -> onnx.ModelProto:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size > _LARGEST_FILE:
            raise Error("an ONNX file holds less than 2 GiB; larger weights go in external data")
        data = file.read(_LARGEST_FILE)
    if data.startswith(b"version https://git-lfs"):
        raise Error("it is a Git LFS pointer, not the model: run `git lfs pull`")
    try:
        proto = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise Error("damaged, cut short, or not an ONNX model") from error
    if not proto.graph.output:
        raise Error("damaged, cut short, or not an ONNX model: it has no outputs")
    return proto


def _opset(proto: onnx.ModelProto) -> int:
    if (opset := scopes.own_opset(proto.opset_import)) is not None:
        return opset
    if not any(node.domain in scopes.OWN_DOMAINS for node in proto.graph.node):
        return int(onnx.defs.onnx_opset_version())
    if proto.ir_version >= 3:
        raise Error("damaged, cut short, or not an ONNX model: it names no opset")
    return int(proto.opset_import.add(version=1).version)  # As before opsets had names.


def _upgraded(proto: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if opset >= _OLDEST_OPSET:
        return proto
    try:
        return onnx.version_converter.convert_version(proto, _OLDEST_OPSET)
    except _ONNX_FAILURES as error:
        raise Error(f"onnx cannot convert it from opset {opset}: {error}") from error


def _input(info: onnx.ValueInfoProto) -> Input:
    tensor = info.type.tensor_type
    dims = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else str(dim.dim_param).strip("?") or f"{info.name}_{axis}"
        for axis, dim in enumerate(tensor.shape.dim)
    ]
    return Input(
        str(info.name), tensors.dtype(tensor.elem_type), dims if tensor.HasField("shape") else None
    )


def _read(path: Path) -> Model:
    proto = _parse(path)
    opset = _opset(proto)
    graph, opset = _upgraded(proto, opset).graph, max(opset, _OLDEST_OPSET)
    body = scopes.read(graph, proto.functions, opset, path.parent)
    inputs = [_input(each) for each in graph.input if each.name not in body.constants]
    model = Model(_files.shown(path), opset, inputs, simplify.pruned(body))
    types = [each.type.tensor_type.elem_type or onnx.TensorProto.FLOAT for each in graph.output]
    return simplify.folded(support.checked(model, list(map(tensors.dtype, types))))


def read_model(path: Path) -> Model:
    try:
        return _read(path)
    except Error as error:
        raise Error(f"{_files.shown(path)}: {error}") from error
