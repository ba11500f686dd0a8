"""What onnx's shape inference finds for a model's outputs."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from tailfuse._core import Error
from tailfuse.onnx import kinds, onnx_package, proto
from tailfuse.onnx.model import Model
from tailfuse.onnx.settings import LARGEST_SETTING

_MADE_UP = re.compile(r"unk__\d+")  # Inference's names for the extents that it does not know.


def _dims(infos: Iterable[Any]) -> list[Any]:
    return [dim for info in infos for dim in info.type.tensor_type.shape.dim]


def _fold(graph: Any, model: Model) -> None:
    """Inference cannot compute pads or shapes from constants, but reading the model has."""
    for node in graph.node:
        known = model.body.constants.get(node.output[0]) if len(node.output) == 1 else None
        if known is not None and known.size <= LARGEST_SETTING:
            onnx = onnx_package.imported()
            value = onnx.numpy_helper.from_array(known)
            node.CopyFrom(onnx.helper.make_node("Constant", [], node.output[:], value=value))


def _outputs(model: Model, extents: Mapping[str, int] | None) -> list[Any]:
    onnx = onnx_package.imported()
    try:
        whole = onnx.ModelProto.FromString(model.outline)
    except onnx_package.failures() as error:  # In a part that reading it has skipped.
        raise Error(f"{model.source}: {proto.DAMAGED}") from error
    graph = whole.graph
    declared = _dims((*graph.input, *graph.value_info))
    names = {dim.dim_param for dim in declared}
    for dim in declared:
        if dim.dim_value < 0:
            dim.Clear()
        elif extents and dim.dim_param in extents:
            dim.dim_value = extents[dim.dim_param]
    for info, port in zip(graph.output, model.output_ports, strict=True):
        if not port.container:
            info.type.tensor_type.ClearField("shape")
            info.type.tensor_type.elem_type = kinds.number(port.dtype)
    _fold(graph, model)
    try:
        graph = onnx.shape_inference.infer_shapes(whole).graph
    except onnx_package.failures():
        return list(graph.output)
    for dim in _dims(graph.output):
        if dim.dim_param not in names and _MADE_UP.fullmatch(dim.dim_param):
            dim.Clear()
    given = {info.name: info for info in graph.input}
    return [given.get(info.name, info) for info in graph.output]


def outputs(model: Model, extents: Mapping[str, int] | None = None) -> list[proto.ValueInfo]:
    """Without regard to their declared shapes. `extents` fixes named dimensions of the inputs."""
    return [proto.ValueInfo.decode(info.SerializeToString()) for info in _outputs(model, extents)]
