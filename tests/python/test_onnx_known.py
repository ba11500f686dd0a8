"""Values that come from constants, shapes and settings alone, whatever the op and the type."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_helpers import assert_near, in_onnxruntime, model_from, ops_of, random, save

import tailfuse
from tailfuse.bench import problems

X = random(3, 4)
CONSTANTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "ends": [1, 1],
    "first": [0],
    "last": [np.iinfo(np.int64).max],
    "mix": [[0, 1], [1, 0]],
    "rates": random(1, 4),
    "cube": random(2, 3, 4),
    "image": random(1, 2, 3, 4),
    "kernel": random(2, 2, 3, 3),
    "box": np.float32([[0, 0, 2, 3]]),
    "tenth": np.float32(0.1),
    "bytes": np.int8([-100, 0, 3, 127]),
}
COLUMN = "s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one) f = Cast<to=1>(r) c = Flatten(f)"


def text_of(body):
    return f"(float[n, 4] x) => (float[] y) {{ {body} }}"


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (18, f"{COLUMN} a = MatMul(c, rates) t = Cos(a) y = Mul(x, t)"),
        (18, f"{COLUMN} a = Softmax<axis=0>(c) t = Atan(a) y = Mul(x, t)"),
        (18, "e = Softplus(rates) a = Abs(x) y = Pow(a, e)"),
        (18, "c = Conv<pads=[1, 1, 1, 1]>(image, kernel) t = Sin(c) y = Add(x, t)"),
        (18, "s = Shape(x) t = MatMul(s, mix) y = Reshape(x, t)"),
        (18, "s = Shape(x) p = Pad(s, ends, one) y = Reshape(x, p)"),
        (18, "s = Shape(x) t = ReduceL2(s) y = Expand(tenth, t)"),
        (18, "s = Shape(x) t = ReduceMean(s) y = Expand(tenth, t)"),
        (18, "s = Shape(x) t = CumSum(s, zero) y = Expand(tenth, t)"),
        (
            18,
            "p = Pad(last, ends) t = Gather(p, one) e = Unsqueeze(t, first) y = Slice(x, first, e)",
        ),
        (18, "e = EyeLike<k=1>(x) t = Trilu(e) y = Add(x, t)"),
        (18, "d = Cast<to=11>(rates) t = Sigmoid(d) f = CastLike(t, x) y = Mul(x, f)"),
        (18, "t = ThresholdedRelu<alpha=0.1>(tenth) y = Add(x, t)"),
        (18, "i = ArgMax<axis=2, keepdims=0>(cube) y = Gather<axis=1>(x, i)"),
        (13, "w = DequantizeLinear(bytes, tenth) y = Mul(x, w)"),
        (11, "t = Hardmax(cube) y = Mul(x, t)"),
        (10, "y = RoiAlign(image, box, first)"),
    ],
)
def test_known_value(tmp_path, opset, body):
    path = save(tmp_path / "net.onnx", text_of(body), opset, **CONSTANTS)
    program = pickle.loads(pickle.dumps(tailfuse.load(path)))
    for x in (X, X[:2]) if "cube" not in body and "image" not in body else (X,):
        assert_near(program(x), in_onnxruntime(path, x))
    assert sum(ops_of(path, n=3).values()) <= 10


@pytest.mark.parametrize(("body", "batch"), [("y = Identity(rates)", 1), ("y = Relu(x)", 0)])
def test_a_known_output_keeps_its_name(tmp_path, body, batch):
    path = save(tmp_path / "net.onnx", text_of(body), **CONSTANTS)
    assert problems.network(str(path), dims={"n": batch}).output_names == ["y"]


def test_opset_6_lines_constants_up_by_axis(tmp_path):
    body = "a = Add<broadcast=1, axis=0>(k, c) p = Pow<broadcast=1, axis=0>(x, c) y = Mul(p, a)"
    k, c = random(3, 4, seed=1), np.float32([1, 2, 3])
    program = tailfuse.load(save(tmp_path / "net.onnx", text_of(body), 6, k=k, c=c))
    assert_near(program(X), X ** c[:, None] * (k + c[:, None]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = RandomUniformLike(rates)", "unsupported ops: RandomUniformLike;"),
        ("y = Tan<novel=1>(rates)", "unsupported ops: Tan with attribute novel"),
        ("y = Det(rates)", r"node y \(Det\): onnx cannot compute it"),
    ],
)
def test_refusals(tmp_path, body, message):
    with pytest.raises(tailfuse.Error, match=message):
        tailfuse.load(save(tmp_path / "net.onnx", text_of(body), **CONSTANTS))


def test_large_integers_stay_exact(tmp_path):
    text = "() => (int64[] y) { y = ReduceL1(k) }"
    assert tailfuse.load(save(tmp_path / "net.onnx", text, k=[-(2**60), 1]))() == 2**60 + 1


INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("to", "attributes", "given", "expected"),
    [
        ("FLOAT8E4M3FN", "", [1000, -INF, 1.1, NAN], [448, -448, 1.125, NAN]),
        ("FLOAT8E4M3FN", "saturate=0", [1000, -INF, 460], [NAN, NAN, 448]),
        ("FLOAT8E4M3FNUZ", "saturate=1", [1000, -1000], [240, -240]),
        ("FLOAT8E5M2", "", [1e6, -INF], [57344, -57344]),
        ("FLOAT8E5M2", "saturate=0", [1e6, -INF], [INF, -INF]),
        ("FLOAT8E5M2FNUZ", "saturate=0", [1e6, 3], [NAN, 3]),
        ("FLOAT8E8M0", "", [1.1, 4, INF, NAN], [2, 4, 2.0**127, NAN]),
        ("FLOAT8E8M0", 'round_mode="down"', [1.9, 0], [1, 2.0**-127]),
        ("FLOAT8E8M0", 'round_mode="nearest", saturate=0', [1.4, 1.5, 0, INF], [1, 2, NAN, NAN]),
        ("FLOAT4E2M1", "", [100, -2.4], [6, -2]),
        ("FLOAT16", "saturate=1", [1e6, 2049], [INF, 2048]),
        ("BFLOAT16", "", [257, 259], [256, 260]),
        ("INT4", "", [-3.7, 2.5], [-4, 2]),
        ("INT8", "", [-3.7, 2.5], [-3, 2]),
        ("BOOL", "", [-0.0, 1e-30, NAN], [0, 1, 1]),
    ],
)
def test_casts_to_narrow_types(tmp_path, to, attributes, given, expected):
    to = getattr(onnx.TensorProto, to)
    like = np.zeros(1, onnx.helper.tensor_dtype_to_np_dtype(to))
    own, listed = (f", {attributes}", f"<{attributes}>") if attributes else ("", "")
    for node in (f"Cast<to={to}{own}>(k)", f"CastLike{listed}(k, like)"):
        text = text_of(f"n = {node} y = Cast<to=1>(n)")
        path = save(tmp_path / "net.onnx", text, 24, k=np.float32(given), like=like)
        np.testing.assert_array_equal(tailfuse.load(path)(X), np.float32(expected))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_narrow_weights_in_external_data(tmp_path, dtype):
    values = [1, -2, 3, 4, -6]
    model = model_from(text_of("y = Cast<to=1>(k)"), 21, k=np.array(values, dtype))
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, size_threshold=0)
    assert_near(tailfuse.load(tmp_path / "net.onnx")(X), values)
