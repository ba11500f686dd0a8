"""ONNX's own node tests: every case in the engine's types, of every op that it claims."""

import copy
import importlib
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test.case.node as node_cases
import pytest
from onnx_helpers import NARROW, assert_same, assert_within_ulps

import tailfuse
from tailfuse.onnx import kinds
from tailfuse.onnx.ops import FOLDS, RULES

# Ops whose cases are not in a module of their own name, in lower case.
MODULES = {
    "And": "and_",
    "BatchNormalization": "batch_normalization",
    "CausalConvWithState": "causal_conv_with_state",
    "CenterCropPad": "center_crop_pad",
    "GreaterOrEqual": "greater_or_equal",
    "InstanceNormalization": "instance_normalization",
    "LessOrEqual": "less_or_equal",
    "Or": "or_",
    "Not": "not_",
    "Range": "rangeop",
    "ReduceLogSum": "reduce_log_sum",
    "ReduceLogSumExp": "reduce_log_sum_exp",
    "SoftmaxCrossEntropyLoss": "softmax_cross_entropy_loss",
}
# Their cases all have a type that the engine lacks.
WITHOUT_CASES = {"Einsum"}
# A sample of the ops that have no rule, but can be computed from constants.
OTHERS = {"Det", "NonZero", "TopK"}
# The cases that the limits in docs/onnx.md rule out.
REFUSED = re.compile(
    r"test_(training_dropout(_default)?(_mask)?$|maxpool_with_argmax|pow_types_int\d+_float"
    r"|scatter.*_(max|mean|min|mul|multiply)(_|$))"
)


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
                yield case.name, copy.deepcopy(case.model), list(map(np.asarray, inputs)), outputs


def run(model, inputs, folder: Path):
    onnx.save(model, folder / "case.onnx")
    results = tailfuse.load(folder / "case.onnx")(*inputs)
    return results if isinstance(results, tuple) else (results,)


def opened(case):
    """With a symbolic dimension for each axis, but for those of small inputs such as scales."""
    model = onnx.ModelProto.FromString(case.SerializeToString())
    for info in model.graph.input:
        if len(dims := info.type.tensor_type.shape.dim) > 1:
            for axis, dim in enumerate(dims):
                dim.dim_param = f"{info.name}{axis}"
    return model


def with_constants(case, inputs):
    model = onnx.ModelProto.FromString(case.SerializeToString())
    for info, array in zip(model.graph.input, inputs, strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, info.name))
    return model


def check(name, results, outputs):
    assert_same(results, list(map(np.asarray, outputs)), name)


@pytest.mark.parametrize("op", sorted(set(RULES) - WITHOUT_CASES))
def test_op(op, tmp_path):
    passed = 0
    for name, model, inputs, outputs in cases_of(op):
        if any(x.dtype not in kinds.ANY for x in (*inputs, *outputs)):
            continue
        if op == "BatchNormalization" and len(outputs) > 1:  # The rest are running statistics.
            del model.graph.output[1:]
            outputs = outputs[:1]
        if REFUSED.match(name):
            with pytest.raises(tailfuse.Error, match="fallback"):
                run(model, inputs, tmp_path)
            continue
        check(name, run(model, inputs, tmp_path), outputs)
        check(f"{name}, opened", run(opened(model), inputs, tmp_path), outputs)
        passed += 1
    assert passed


def narrowed(case, inputs, dtype):
    """With this type for each float32 input that the op lets have 16 bits."""
    model, given = onnx.ModelProto.FromString(case.SerializeToString()), []
    (node,) = model.graph.node
    formal = onnx.defs.get_schema(node.op_type).inputs
    for info, x in zip(model.graph.input, inputs, strict=True):
        types = formal[min(list(node.input).index(info.name), len(formal) - 1)].types
        given.append(x.astype(dtype) if x.dtype == np.float32 and "tensor(float16)" in types else x)
        info.type.tensor_type.elem_type = kinds.number(given[-1].dtype)
    for info in model.graph.output:
        info.ClearField("type")
    return model, given


def compare_with_float32(op, dtype, step):
    """Each op rounds once, unless it takes products of products."""
    compared = 0
    for name, case, inputs, outputs in list(cases_of(op))[::step]:
        if REFUSED.match(name) or any(x.dtype not in kinds.ANY for x in (*inputs, *outputs)):
            continue
        if any(x.dtype in NARROW for x in inputs):
            continue
        if op == "BatchNormalization":
            del case.graph.output[1:]
        with np.errstate(over="ignore"):
            model, given = narrowed(case, inputs, dtype)
        wide = [x.astype(own.dtype) for x, own in zip(given, inputs, strict=True)]
        program = tailfuse.InferenceSession(case.SerializeToString())
        exact = program.run(None, {x.name: y for x, y in zip(case.graph.input, wide, strict=True)})
        for form in (model, opened(model), with_constants(model, given)):
            program = tailfuse.load(form.SerializeToString())
            results = program(*given[: len(program.inputs)])
            results = results if isinstance(results, tuple) else [results]
            for port, got, wanted in zip(program.outputs, results, exact, strict=True):
                assert got.dtype == port.dtype, name
                if got.dtype != dtype:
                    check(name, [got], [wanted])
                    continue
                with np.errstate(over="ignore"):
                    wanted = np.where(np.isinf(ends := wanted.astype(dtype)), ends, wanted)
                assert_within_ulps(got, wanted, 2 if op in ("Attention", "LSTM") else 0.5, name)
                compared += 1
    return compared


@pytest.mark.parametrize("step", [5, pytest.param(1, marks=pytest.mark.long)])
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_the_cases_in_float32_hold_in_16_bits(dtype, step):
    ops = sorted(set(RULES) - {"Cast", "CastLike"})
    assert sum(compare_with_float32(op, dtype, step) for op in ops) > 2500 / step


@pytest.mark.parametrize("op", sorted({*FOLDS, *RULES, *OTHERS}))
def test_op_on_constants(op, tmp_path):
    """The inputs become initialisers, and the results are cast to float32."""
    passed = 0
    for name, case, inputs, outputs in cases_of(op):
        if any(x.dtype.kind in "OU" for x in (*inputs, *outputs)):
            continue
        if op == "Dropout" and len(inputs) == 3 and inputs[1] and inputs[2]:
            continue
        model = with_constants(case, inputs)
        graph = model.graph
        model.opset_import[0].version = max(model.opset_import[0].version, 7)
        if op in ("BatchNormalization", "MaxPool"):  # Without running statistics or indices.
            del graph.output[1:]
            outputs = outputs[:1]
        for info in graph.output:
            cast = onnx.helper.make_node("Cast", [info.name], [f"{info.name}_f"], to=1)
            graph.node.append(cast)
            info.name, info.type.tensor_type.elem_type = cast.output[0], 1
        wanted = [y if y.dtype in NARROW else np.asarray(y, np.float32) for y in outputs]
        pairs = zip(run(model, [], tmp_path), wanted, strict=True)
        results = [x.astype(y.dtype) if y.dtype in NARROW else x for x, y in pairs]
        check(name, results, wanted)
        passed += 1
    assert passed


@pytest.mark.long
def test_no_case_of_any_op_is_wrong(tmp_path):
    """With the expansions of ONNX's functions. One with only settings does not count."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = node_cases.collect_testcases(None)
    computed, refusals = 0, []
    for case in cases:
        inputs, outputs = (list(map(unpacked, each)) for each in case.data_sets[0])
        try:
            program = tailfuse.load(case.model.SerializeToString())
            results = program(*inputs)
        except tailfuse.Error as error:
            refusals.append(str(error))
            continue
        check(case.name, results, outputs)
        computed += not all(port.is_setting for port in program._source.inputs)
    assert [text for text in refusals if "fallback" not in text] == []
    assert computed >= 1400
