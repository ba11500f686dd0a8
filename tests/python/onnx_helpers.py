"""Small ONNX models from text, and ONNX Runtime as their judge."""

import warnings
from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import torch

from tailfuse.bench import problems

NARROW = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def every_value(dtype):
    """Of a type of 16 bits."""
    return np.arange(1 << 16, dtype=np.uint16).view(dtype)


def near_ties(dtype):
    """In float32: the type's values, the midpoints between them, and their neighbours."""
    with np.errstate(all="ignore"):
        values = every_value(dtype).astype(np.float64)
        gaps = np.diff(values)
        ties = np.float32([*(values[:-1] + gaps / 2), *(values[1:] + gaps / 2), *values])
        return np.concatenate([ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])


def same_bits(got, expected):
    """But any NaN will do for another."""
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return False
    bits = f"u{got.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = np.isnan(got) & np.isnan(expected)
    return bool(((got.view(bits) == expected.view(bits)) | both_nan).all())


def rms_error(got, exact):
    assert got.shape == exact.shape
    return np.sqrt(np.mean((got.astype(np.float64) - exact) ** 2))


def in_float16(model, blocked=None):
    """Its bytes, from ONNX Runtime's converter. The ports and the blocked ops stay float32."""
    from onnxruntime.transformers import float16, onnx_model

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        made = float16.convert_float_to_float16(model, keep_io_types=True, op_block_list=blocked)
    onnx_model.OnnxModel(made).topological_sort()
    return made.SerializeToString()


def model_from(text, opset=18, **constants):
    """`text` is a graph in ONNX's own syntax, from its inputs on, and then any functions."""
    head = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{head} net {text}")
    for name, values in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    return model


def function(text, opset=18):
    """The text of a function, which a model calls as `local.NAME`."""
    return f'<domain: "local", opset_import: ["": {opset}, "local": 1]> {text}'


def save(path, text, opset=18, **constants):
    onnx.save(model_from(text, opset, **constants), path)
    return path


def all_in_onnxruntime(path, *inputs):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def in_onnxruntime(path, *inputs):
    return all_in_onnxruntime(path, *inputs)[0]


def assert_within_ulps(got, exact, ulps, note=""):
    """Of its own type, beside float32's tolerance. One rounding costs half an ulp."""
    relative = ulps * float(ml_dtypes.finfo(got.dtype).eps) + 1e-4
    wide = got.astype(np.float64), exact.astype(np.float64)
    np.testing.assert_allclose(*wide, relative, 1e-4, err_msg=note, strict=True)


def assert_same(got, expected, note=""):
    """For all outputs. Floats are within the tolerance, and other types are equal.

    Where 16 bits are expected, they come from a peer that has rounded too.
    """
    for ours, theirs in zip(got if isinstance(got, tuple | list) else [got], expected, strict=True):
        if theirs.dtype in NARROW:
            assert ours.dtype == theirs.dtype, note
            assert_within_ulps(ours, theirs, 2, note)
        elif theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4, err_msg=note, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, note, strict=True)


def assert_near(got, expected, note=""):
    expected = np.asarray(expected)
    assert (got.dtype, got.shape) == (np.float32, expected.shape), note
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, err_msg=note)


def ops_of(path, **dims):
    """What the engine is given, counted."""
    nodes = problems.network(str(path), dims=dims).graph.nodes()
    return Counter(node.op for node in nodes if node.operands)


def export(module, example, path, *, dynamo, axes=(), opset=None):
    """With these axes of the one input left symbolic."""
    if dynamo:
        dynamic = {"dynamic_shapes": [dict.fromkeys(axes, torch.export.Dim.DYNAMIC)]}
    else:
        dynamic = {"dynamic_axes": {"x": {axis: f"axis{axis}" for axis in axes}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            (example,),
            path,
            input_names=["x"],
            dynamo=dynamo,
            opset_version=opset,
            verbose=False,
            **dynamic,
        )
    return path
