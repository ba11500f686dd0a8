"""ONNX's own node tests: every float32 case of every op that tailfuse claims."""

import importlib
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test.case.node as node_cases
import pytest

import tailfuse
from tailfuse.onnx.ops import FOLDS, RULES

# Ops whose cases are not in a module of their own name, in lower case.
MODULES = {
    "And": "and_",
    "BatchNormalization": "batch_normalization",
    "GreaterOrEqual": "greater_or_equal",
    "InstanceNormalization": "instance_normalization",
    "LessOrEqual": "less_or_equal",
    "Or": "or_",
    "Not": "not_",
    "Range": "rangeop",
    "ReduceLogSum": "reduce_log_sum",
    "ReduceLogSumExp": "reduce_log_sum_exp",
}
# Their cases are all of other types, or from one type to another.
WITHOUT_FLOAT32_CASES = {"Cast", "CastLike"}
# A sample of the ops that have no rule, but can be computed from constants.
OTHERS = {"ArgMax", "CumSum", "DequantizeLinear", "Einsum", "NonZero", "ScatterND", "Tan", "Trilu"}


def unpacked(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def cases_of(op):
    """Importing a module makes its cases. All of them would take far longer than the tests."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        importlib.import_module(f"{node_cases.__name__}.{MODULES.get(op, op.lower())}")
    for case in node_cases._NodeTestCases:
        if [node.op_type for node in case.model.graph.node] == [op]:
            ((inputs, outputs),) = case.data_sets
            inputs, outputs = (list(map(unpacked, each)) for each in (inputs, outputs))
            if all(isinstance(x, np.ndarray | np.generic) for x in (*inputs, *outputs)):
                yield case.name, case.model, list(map(np.asarray, inputs)), outputs


def is_float32(inputs, outputs):
    return all(x.dtype == np.float32 for x in (*inputs[:1], *outputs)) and all(
        x.dtype == np.float32 or x.dtype.kind in "iub" for x in inputs
    )


def run(model, inputs, folder: Path):
    onnx.save(model, folder / "case.onnx")
    results = tailfuse.load(folder / "case.onnx")(*inputs)
    return results if isinstance(results, tuple) else (results,)


def opened(case):
    """With a symbolic dimension for each axis, but for those of small inputs such as scales."""
    model = onnx.ModelProto.FromString(case.SerializeToString())
    exponents = {node.input[1] for node in model.graph.node if node.op_type == "Pow"}
    for info in (each for each in model.graph.input if each.name not in exponents):
        dims = info.type.tensor_type.shape.dim
        if len(dims) > 1 and info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            for axis, dim in enumerate(dims):
                dim.dim_param = f"{info.name}{axis}"
    return model


def check(name, results, outputs):
    for got, expected in zip(results, outputs, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, err_msg=name, strict=True)


@pytest.mark.parametrize("op", sorted(set(RULES) - WITHOUT_FLOAT32_CASES))
def test_op(op, tmp_path):
    passed = 0
    for name, model, inputs, outputs in cases_of(op):
        if not is_float32(inputs, outputs):
            continue
        if op == "BatchNormalization" and len(outputs) > 1:  # The rest are running statistics.
            del model.graph.output[1:]
            outputs = outputs[:1]
        if op == "Dropout" and len(inputs) == 3 and inputs[1] and inputs[2]:
            with pytest.raises(tailfuse.Error, match="training mode"):
                run(model, inputs, tmp_path)
            continue
        check(name, run(model, inputs, tmp_path), outputs)
        check(f"{name}, opened", run(opened(model), inputs, tmp_path), outputs)
        passed += 1
    assert passed


@pytest.mark.parametrize("op", sorted({*FOLDS, *RULES, *OTHERS}))
def test_op_on_constants(op, tmp_path):
    """The inputs become initialisers, and the results are cast to float32."""
    passed = 0
    for name, case, inputs, outputs in cases_of(op):
        if any(x.dtype.kind in "OU" for x in (*inputs, *outputs)):
            continue
        if op == "Dropout" and len(inputs) == 3 and inputs[1] and inputs[2]:
            continue
        model = onnx.ModelProto.FromString(case.SerializeToString())
        graph = model.graph
        model.opset_import[0].version = max(model.opset_import[0].version, 7)
        if op in ("BatchNormalization", "MaxPool"):  # Without running statistics or indices.
            del graph.output[1:]
            outputs = outputs[:1]
        for info, array in zip(graph.input, inputs, strict=True):
            graph.initializer.append(onnx.numpy_helper.from_array(array, info.name))
        for info in graph.output:
            cast = onnx.helper.make_node("Cast", [info.name], [f"{info.name}_f"], to=1)
            graph.node.append(cast)
            info.name, info.type.tensor_type.elem_type = cast.output[0], 1
        check(name, run(model, [], tmp_path), [np.asarray(y, np.float32) for y in outputs])
        passed += 1
    assert passed
