"""The weights and dimensions that ONNX Runtime's `SessionOptions` replace.

That class has no way to read them back. So the library that made the object, which is loaded
already, opens a model without nodes that has the same names, and shows what became of them.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tailfuse.onnx import proto
from tailfuse.onnx.session_options import CPU, refusal, warn

_SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"
_OWN_WEIGHTS = "tailfuse takes the weights from the model"
_EMPTY = "tailfuse.empty"


def _probe(weights: Sequence[str], dimensions: Sequence[str]) -> bytes:
    """It returns each weight, which is empty. Its one input has all the dimensions."""
    names, encode = [*weights, _EMPTY], proto.encode

    def port(name: str, **shape: bytes) -> bytes:
        tensor = encode(proto.TensorType, elem_type=proto.FLOAT, **shape)
        return encode(proto.ValueInfo, name=name, type=encode(proto.Type, tensor_type=tensor))

    dims = [encode(proto.Dimension, dim_value=0)]
    dims += (encode(proto.Dimension, dim_param=name) for name in dimensions)
    graph = encode(
        proto.Graph,
        initializer=[encode(proto.Tensor, name=x, dims=0, data_type=proto.FLOAT) for x in names],
        input=port("tailfuse.input", shape=encode(proto.Shape, dim=dims)),
        output=list(map(port, names)),
    )
    opset = encode(proto.Opset, version=13)
    return encode(proto.Model, ir_version=7, opset_import=opset, graph=graph)


def fixed_extents(
    sess_options: Any, weights: Sequence[str], dimensions: Sequence[str]
) -> dict[str, int]:
    """Those of `dimensions` that the options fix. It is an error if they replace a weight."""
    if _SESSIONS not in sys.modules or not any(
        kind.__module__.startswith("onnxruntime.") for kind in type(sess_options).__mro__
    ):
        return {}
    profiles, sess_options.enable_profiling = sess_options.enable_profiling, False
    try:
        probe = sys.modules[_SESSIONS].InferenceSession(
            _probe(weights, dimensions), sess_options, [CPU], enable_fallback=0
        )
        (port,) = probe.get_inputs()
        shape = [extent if isinstance(extent, int) else 0 for extent in port.shape]
        values = probe.run(None, {port.name: np.empty(shape, np.float32)})
    except Exception as error:  # Its errors have no base class of their own.
        if "external" in str(error).lower():
            raise refusal("add_external_initializers", _OWN_WEIGHTS) from error
        warn(f"any weights or dimensions that the session options replace go unseen: {error}")
        return {}
    finally:
        sess_options.enable_profiling = profiles
    for name, value in zip(weights, values, strict=False):
        if value.size:
            raise refusal(f"add_initializer({name!r})", _OWN_WEIGHTS)
    pairs = zip(dimensions, port.shape[1:], strict=True)
    return {name: extent for name, extent in pairs if isinstance(extent, int)}
