"""An `.onnx` file as a `Model`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from tailfuse import _files
from tailfuse._core import Error
from tailfuse.onnx import simplify, support, tensors
from tailfuse.onnx.model import Body, Input, Model, Node

_LARGEST_FILE = (2 << 30) - 1  # Protobuf's limit.
_OLDEST_OPSET = 6  # The converter's step from 6 to 7 refuses symbolic shapes and most broadcasts.
_OWN_DOMAINS = ("", "ai.onnx")
# These say nothing about a float32 result in inference.
_IDLE_ATTRIBUTES = (
    "broadcast",
    "is_test",
    "momentum",
    "round_mode",
    "saturate",
    "seed",
    "stash_type",
    "storage_order",
)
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
    versions = [each.version for each in proto.opset_import if each.domain in _OWN_DOMAINS]
    if not versions and any(node.domain in _OWN_DOMAINS for node in proto.graph.node):
        if proto.ir_version >= 3:
            raise Error("damaged, cut short, or not an ONNX model: it names no opset")
        versions = [proto.opset_import.add(version=1).version]  # As before opsets had names.
    newest = onnx.defs.onnx_opset_version()
    if (opset := max(versions, default=newest)) > newest:
        raise Error(f"it has opset {opset}, but onnx knows {newest}: pip install --upgrade onnx")
    return int(opset)


def _upgraded(proto: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    try:
        if proto.functions:
            proto = onnx.inliner.inline_local_functions(proto)
        if opset < _OLDEST_OPSET:
            proto = onnx.version_converter.convert_version(proto, _OLDEST_OPSET)
    except _ONNX_FAILURES as error:
        raise Error(f"onnx cannot convert it from opset {opset}: {error}") from error
    return proto


def _dtype(element_type: int) -> np.dtype[Any]:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(element_type)
    except KeyError:  # A sequence, a map or an optional.
        return np.dtype(object)


def _attribute(attribute: onnx.AttributeProto, folder: Path) -> Any:
    match attribute.type:
        case attribute.TENSOR:
            return tensors.read(attribute.t, folder)
        case attribute.GRAPH:
            return _body(attribute.g, folder)
        case attribute.STRING:
            return attribute.s.decode(errors="replace")
        case attribute.INT:
            return _dtype(attribute.i) if attribute.name == "to" else attribute.i
        case attribute.FLOAT | attribute.INTS | attribute.FLOATS:
            return onnx.helper.get_attribute_value(attribute)
    return None  # No supported op takes the other kinds.


def _node(node: onnx.NodeProto, folder: Path) -> Node:
    return Node(
        op=str(node.op_type) if node.domain in _OWN_DOMAINS else f"{node.domain}.{node.op_type}",
        name=str(node.name or next(iter(node.output), "")),
        inputs=list(map(str, node.input)),
        outputs=list(map(str, node.output)),
        attributes={
            str(each.name): _attribute(each, folder)
            for each in node.attribute
            if each.name not in _IDLE_ATTRIBUTES
        },
    )


def _body(graph: onnx.GraphProto, folder: Path) -> Body:
    if graph.sparse_initializer:
        raise Error("sparse initialisers are not supported")
    return Body(
        nodes=[_node(node, folder) for node in graph.node],
        constants={str(each.name): tensors.read(each, folder) for each in graph.initializer},
        outputs=[str(each.name) for each in graph.output],
    )


def _input(info: onnx.ValueInfoProto) -> Input:
    tensor = info.type.tensor_type
    dims = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else str(dim.dim_param).strip("?") or f"{info.name}_{axis}"
        for axis, dim in enumerate(tensor.shape.dim)
    ]
    return Input(
        str(info.name), _dtype(tensor.elem_type), dims if tensor.HasField("shape") else None
    )


def _read(path: Path) -> Model:
    proto = _parse(path)
    opset = _opset(proto)
    graph = _upgraded(proto, opset).graph
    body = _body(graph, path.parent)
    inputs = [_input(each) for each in graph.input if each.name not in body.constants]
    model = Model(_files.shown(path), max(opset, _OLDEST_OPSET), inputs, simplify.pruned(body))
    types = [each.type.tensor_type.elem_type or onnx.TensorProto.FLOAT for each in graph.output]
    return simplify.folded(support.checked(model, list(map(_dtype, types))))


def read_model(path: Path) -> Model:
    try:
        return _read(path)
    except Error as error:
        raise Error(f"{_files.shown(path)}: {error}") from error
