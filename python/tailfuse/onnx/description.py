"""A model's inputs, outputs and metadata, as ONNX Runtime reports them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tailfuse.onnx import inference
from tailfuse.onnx.messages import pb
from tailfuse.onnx.model import Model

Dims = list[int | str | None]

_NO_VERSION = 2**63 - 1
_FIRST_IR_WITH_DEFAULTS = 4  # Before it, every initialiser had to be listed as an input.


class NodeArg:
    """An input or an output, with its `name`, `type` and `shape`."""

    def __init__(self, name: str, element_type: int, dims: Callable[[], Dims | None]) -> None:
        self.name = name
        self.type = f"tensor({pb.TensorProto.DataType.Name(element_type).lower()})"
        self._dims = dims

    @property
    def shape(self) -> Dims:
        """An extent without a name is None. It is empty if the rank is open."""
        return self._dims() or []

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _dims(info: pb.ValueInfoProto, extents: Mapping[str, int]) -> Dims | None:
    if not info.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else extents.get(dim.dim_param, dim.dim_param or None)
        for dim in info.type.tensor_type.shape.dim
    ]


def _merged(declared: Dims | None, inferred: Dims | None) -> Dims | None:
    """Where the two contradict each other, only what they agree on is left."""
    if declared is None or inferred is None:
        return inferred if declared is None else declared
    if len(declared) != len(inferred):
        return None
    pairs = list(zip(declared, inferred, strict=True))
    if any(
        isinstance(own, int) and isinstance(found, int) and own != found for own, found in pairs
    ):
        return [own if own == found else None for own, found in pairs]
    return [found if own is None or isinstance(found, int) else own for own, found in pairs]


class Description:
    def __init__(self, model: Model) -> None:
        self.extents: dict[str, int] = {}  # Of the named dimensions that a session fixes.
        self._model = model
        self._inferred: list[pb.ValueInfoProto] | None = None
        proto = pb.ModelProto.FromString(model.outline)
        self._graph = graph = proto.graph
        self.weights = [each.name for each in graph.initializer]
        weights = set(self.weights)
        listed = [
            NodeArg(x.name, x.type.tensor_type.elem_type, functools.partial(_dims, x, self.extents))
            for x in graph.input
        ]
        self.inputs = [x for x in listed if x.name not in weights]
        has_defaults = proto.ir_version >= _FIRST_IR_WITH_DEFAULTS
        self.overridable = [x for x in listed if x.name in weights and has_defaults]
        self.outputs = [
            NodeArg(x.name, pb.TensorProto.FLOAT, functools.partial(self._output_dims, i))
            for i, x in enumerate(graph.output)
        ]
        self.metadata = ModelMetadata(
            producer_name=proto.producer_name,
            graph_name=graph.name,
            domain=proto.domain,
            description=proto.doc_string,
            graph_description=graph.doc_string,
            version=proto.model_version if proto.HasField("model_version") else _NO_VERSION,
            custom_metadata_map={entry.key: entry.value for entry in proto.metadata_props},
        )

    def _output_dims(self, index: int) -> Dims | None:
        """Inference waits until a shape is asked for, as it must import the whole onnx package."""
        declared = _dims(self._graph.output[index], self.extents)
        if declared is not None and all(isinstance(extent, int) for extent in declared):
            return declared
        if self._inferred is None:
            self._inferred = inference.outputs(self._model, self.extents)
        return _merged(declared, _dims(self._inferred[index], self.extents))
