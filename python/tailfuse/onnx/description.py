"""A model's inputs, outputs and metadata, as ONNX Runtime reports them."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tailfuse._locks import importing
from tailfuse.onnx import kinds, proto
from tailfuse.onnx.model import Model

Dims = list[int | str | None]

_NO_VERSION = 2**63 - 1
_FIRST_IR_WITH_DEFAULTS = 4  # Before it, every initialiser had to be listed as an input.


class NodeArg:
    """An input or an output, with its `name`, `type` and `shape`."""

    def __init__(self, name: str, kind: kinds.Kind | None, dims: Callable[[], Dims | None]) -> None:
        self.name = name
        self._kind = kinds.FLOAT32 if kind is None else kind
        self._dims = dims

    @property
    def type(self) -> str:
        return kinds.spelled(self._kind)

    @property
    def shape(self) -> Dims:
        """An extent without a name is None. It is empty if the rank is open."""
        return self._dims() or []

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _dims(info: proto.ValueInfo, extents: Mapping[str, int]) -> Dims | None:
    if (shape := info.type.tensor_type.shape) is None:
        return None
    return [
        dim.dim_value if dim.dim_value >= 0 else extents.get(dim.dim_param, dim.dim_param or None)
        for dim in shape.dim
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
        self._inferred: list[proto.ValueInfo] | None = None
        head = proto.ModelHead.decode(model.outline)
        self._graph = graph = head.graph
        self.weights = [each.name for each in graph.initializer]
        weights = set(self.weights)
        listed = [
            NodeArg(x.name, kinds.of(x.type), functools.partial(_dims, x, self.extents))
            for x in graph.input
        ]
        self.inputs = [x for x in listed if x.name not in weights]
        has_defaults = head.ir_version >= _FIRST_IR_WITH_DEFAULTS
        self.overridable = [x for x in listed if x.name in weights and has_defaults]
        self.outputs = [
            NodeArg(x.name, model.output_kinds[i], functools.partial(self._output_dims, i))
            for i, x in enumerate(graph.output)
        ]
        self.metadata = ModelMetadata(
            producer_name=head.producer_name,
            graph_name=graph.name,
            domain=head.domain,
            description=head.doc_string,
            graph_description=graph.doc_string,
            version=_NO_VERSION if head.model_version is None else head.model_version,
            custom_metadata_map={entry.key: entry.value for entry in head.metadata_props},
        )

    def _output_dims(self, index: int) -> Dims | None:
        """Inference waits until a shape is asked for, as it must import the whole onnx package."""
        declared = _dims(self._graph.output[index], self.extents)
        if declared is not None and all(isinstance(extent, int) for extent in declared):
            return declared
        if self._inferred is None:
            with importing:
                from tailfuse.onnx import inference

            self._inferred = inference.outputs(self._model, self.extents)
        return _merged(declared, _dims(self._inferred[index], self.extents))
