"""What onnx's shape inference finds for a model's outputs."""

import re
from collections.abc import Iterable, Mapping

from tailfuse.onnx import messages
from tailfuse.onnx.messages import pb
from tailfuse.onnx.model import Model
from tailfuse.onnx.support import LARGEST_SETTING

_MADE_UP = re.compile(r"unk__\d+")  # Inference's names for the extents that it does not know.


def _dims(infos: Iterable[pb.ValueInfoProto]) -> list[pb.TensorShapeProto.Dimension]:
    return [dim for info in infos for dim in info.type.tensor_type.shape.dim]


def _fold(graph: pb.GraphProto, model: Model) -> None:
    """Inference cannot compute pads or shapes from constants, but reading the model has."""
    for node in graph.node:
        known = model.body.constants.get(node.output[0]) if len(node.output) == 1 else None
        if known is not None and known.size <= LARGEST_SETTING:
            onnx = messages.package()
            value = onnx.numpy_helper.from_array(known)
            node.CopyFrom(onnx.helper.make_node("Constant", [], node.output[:], value=value))


def outputs(model: Model, extents: Mapping[str, int] | None = None) -> list[pb.ValueInfoProto]:
    """Without regard to their declared shapes. `extents` fixes named dimensions of the inputs."""
    proto = pb.ModelProto.FromString(model.outline)
    graph = proto.graph
    declared = _dims((*graph.input, *graph.value_info))
    names = {dim.dim_param for dim in declared}
    for dim in declared:
        if dim.dim_value < 0:
            dim.Clear()
        elif extents and dim.dim_param in extents:
            dim.dim_value = extents[dim.dim_param]
    for info in graph.output:
        info.type.tensor_type.ClearField("shape")
        info.type.tensor_type.elem_type = pb.TensorProto.FLOAT
    _fold(graph, model)
    try:
        graph = messages.package().shape_inference.infer_shapes(proto).graph
    except messages.failures():
        return list(graph.output)
    for dim in _dims(graph.output):
        if dim.dim_param not in names and _MADE_UP.fullmatch(dim.dim_param):
            dim.Clear()
    given = {info.name: info for info in graph.input}
    return [given.get(info.name, info) for info in graph.output]
