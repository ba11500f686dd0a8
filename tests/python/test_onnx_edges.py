"""Ops at the edges: of float32, of extents, and of what a node may spell out."""

import math

import numpy as np
import onnx
import pytest
from onnx_helpers import assert_near, in_onnxruntime, ops_of, random, save

import tailfuse
from tailfuse.onnx import scopes
from tailfuse.onnx.ops import FOLDS, RULES

SIZES = np.float32([0, 1e-45, 1e-37, 1e-24, 1e-8, 1e-4, 0.5, 1, 2, 7, 80, 1e20, 3e38, np.inf])
VALUES = np.concatenate([SIZES, -SIZES, np.float32([np.nan])])
WIDE = VALUES.astype(np.float64)
LARGEST = np.finfo(np.float32).max
NONE = np.int64([])


@pytest.fixture
def model(tmp_path):
    def model(body, opset=21, **constants):
        text = f"(float[] x) => (float[] y) {{ {body} }}"
        return save(tmp_path / "net.onnx", text, opset, **constants)

    with np.errstate(all="ignore"):
        yield model


def assert_relatively_near(got, exact, note=""):
    expected = exact.astype(np.float32)
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-42, strict=True, err_msg=note)


def shrink(x, bias, limit):
    return np.select([x < -limit, x > limit], [x + bias, x - bias])


def celu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(x / alpha))


@pytest.mark.parametrize(
    ("op", "exact"),
    [
        ("Erf", np.vectorize(math.erf)),
        ("Celu<alpha=0.5>", lambda x: celu(x, 0.5)),
        ("Celu<alpha=-2.0>", lambda x: celu(x, -2)),
        ("Clip", lambda x: x.clip(-LARGEST, LARGEST)),
        ("ThresholdedRelu", lambda x: np.where(x > 1, x, 0)),
        ("ThresholdedRelu<alpha=-2.0>", lambda x: np.where(x > -2, x, 0)),
        ("Shrink", lambda x: shrink(x, 0, 0.5)),
        ("Shrink<bias=1.5, lambd=0.0>", lambda x: shrink(x, 1.5, 0)),
        ("Shrink<bias=1.5, lambd=-1.0>", lambda x: shrink(x, 1.5, -1)),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_activation_over_all_of_float32(model, op, exact):
    assert_relatively_near(tailfuse.load(model(f"y = {op}(x)"))(VALUES), exact(WIDE))
    folded = tailfuse.load(model(f"y = {op}(k)", k=VALUES))(VALUES)
    assert_relatively_near(folded, exact(WIDE))


def test_erf_keeps_its_relative_accuracy(model):
    x = np.float32([*np.logspace(-30, 0, 300), *np.linspace(-6, 6, 3000)])
    exact = np.vectorize(math.erf)(x.astype(np.float64))
    np.testing.assert_allclose(tailfuse.load(model("y = Erf(x)"))(x), exact, rtol=1e-6)


@pytest.mark.parametrize("op", ["Erf", "Tanh", "Elu"])
def test_zero_keeps_its_sign(model, op):
    y = tailfuse.load(model(f"y = {op}(x)"))(np.float32([0.0, -0.0]))
    assert np.signbit(y).tolist() == [False, True]


def test_powers_are_those_of_c(model):
    exponents = [0, 1, 2, 3, 5, 6, -1, -2, -3, 0.5, -0.5, 1.5, -1.5, 101, np.inf, -np.inf, np.nan]
    x = VALUES[:, None]
    for e in map(np.float32, [*exponents, exponents]):
        got = tailfuse.load(model("y = Pow(x, e)", e=e))(x)
        exact = np.vectorize(np.power)(WIDE[:, None], e.astype(np.float64))
        exact[np.isneginf(x) & (e == 0.5)], exact[(x == 0) & (e == 0.5)] = np.inf, 0  # No sqrt.
        assert_relatively_near(got, exact, f"exponent {e}")
        assert (np.signbit(got) == np.signbit(exact))[~np.isnan(exact)].all(), e


def test_a_root_of_squares_is_a_plain_root(tmp_path):
    text = "(float[4] x) => (float[] y) { s = Mul(x, x) m = ReduceMean(s) y = Pow(m, e) }"
    path = save(tmp_path / "net.onnx", text, e=np.float32(0.5))
    assert ops_of(path) == {"mul": 1, "mean": 1, "sqrt": 1}


@pytest.mark.parametrize(
    ("op", "exact"),
    [
        ("LpNormalization", lambda x, norm: np.where(norm(2) == 0, 0, x / norm(2))),
        ("LpNormalization<p=1>", lambda x, norm: np.where(norm(1) == 0, 0, x / norm(1))),
        ("ReduceL2<axes=[2]>", lambda x, norm: norm(2)),
        ("GlobalLpPool<p=3>", lambda x, norm: norm(3)),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_norms_of_any_size(model, op, exact):
    x = np.stack(np.broadcast_arrays(VALUES[:, None], VALUES * np.float32(0.75)), -1)
    wide = x.astype(np.float64)
    expected = exact(wide, lambda p: np.linalg.norm(wide, p, axis=2, keepdims=True))
    assert_relatively_near(tailfuse.load(model(f"y = {op}(x)", 17))(x), expected)


@pytest.mark.parametrize("empty", range(4))
def test_an_empty_axis(model, empty):
    """ONNX Runtime refuses many of these, so the shapes and values are spelled out."""
    n, c, h, w = shape = [
        0 if axis == empty else extent for axis, extent in enumerate([2, 4, 4, 6])
    ]
    x, bias = random(*shape), random(3)
    constants = {"b": bias, "g": random(c) ** 2, "row": random(w), "none": NONE, "one": [1]}
    constants |= {"k": random(3, c, 3, 3), "kt": random(c, 3, 3, 3), "m": random(w, 3)}
    constants |= {"flat": random(h * w, 3), "pads": [0, 1, 1, 0, 1, 0, 0, 2], "rest": [0, -1]}
    constants |= {"sizes": [n, c, 2 * h, w // 2], "scales": np.float32([1, 1, 2, 0.5])}
    constants |= {"seven": np.float32(7), "repeats": [2, 1, 1, 3]}
    same = ["Erf(x)", "Softmax<axis=1>(x)", "LogSoftmax(x)", "LpNormalization(x)", "LRN<size=3>(x)"]
    same += ["MeanVarianceNormalization(x)", "BatchNormalization(x, g, g, g, g)"]
    same += ["InstanceNormalization(x, g, g)", "GroupNormalization<num_groups=2>(x, g, g)"]
    same += ["LayerNormalization(x, row)", "RMSNormalization(x, row)"]
    pools = ("MaxPool", "AveragePool", "LpPool")
    same += [f'{op}<kernel_shape=[2, 3], auto_pad="SAME_UPPER">(x)' for op in pools]
    planes = bias[:, None, None]
    cases = {f"y = {node}": (shape, 0) for node in same} | {
        "y = Conv<pads=[2, 2, 2, 2]>(x, k, b)": ([n, 3, h + 2, w + 2], planes),
        "y = ConvTranspose(x, kt, b)": ([n, 3, h + 2, w + 2], planes),
        "y = MatMul(x, m)": ([n, c, h, 3], 0),
        "t = Transpose<perm=[0, 1, 3, 2]>(x) y = MatMul(x, t)": ([n, c, h, h], 0),
        "t = Flatten<axis=2>(x) y = Gemm(t, flat, b)": ([n * c, 3], bias),
        "y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)": ([n, c, h // 2, w // 2], 0),
        "y = GlobalLpPool(x)": ([n, c, 1, 1], 0),
        "y = ReduceL2<keepdims=0>(x, one)": ([n, h, w], 0),
        "y = ReduceMean(x, none)": ([1, 1, 1, 1], 0),
        "y = ReduceMax<keepdims=0>(x)": ([], -np.inf),
        "y = Pad(x, pads, seven)": ([n + 1, c + 1, h + 1, w + 2], 7),
        'y = Resize(x, "", "", sizes)': ([n, c, 2 * h, w // 2], 0),
        'y = Resize<mode="cubic">(x, "", scales)': ([n, c, 2 * h, w // 2], 0),
        "y = Reshape(x, rest)": ([n, c * h * w], 0),
        "y = Tile(x, repeats)": ([2 * n, c, h, 3 * w], 0),
        "y = DepthToSpace<blocksize=2>(x)": ([n, c // 4, 2 * h, 2 * w], 0),
    }
    for body, (extents, value) in cases.items():
        y = tailfuse.load(model(body, 23, **constants))(x)
        assert_near(y, np.broadcast_to(value, extents), body)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, "y = Squeeze<axes: ints = []>(x)"),
        (11, "y = ReduceSum<axes: ints = []>(x)"),
        (11, "a, y = Split<axis=3, split: ints = []>(x)"),
        (21, "y = Squeeze(x, none)"),
        (21, "y = Unsqueeze(x, none)"),
        (21, "y = Slice(x, none, none, none, none)"),
        (21, 'y = Pad(x, none, "", none)'),
        (21, 'y = Resize<axes: ints = []>(x, "", scales)'),
        (21, "y = ReduceMax(x, none)"),
        (21, "y = ReduceL2<noop_with_empty_axes=1>(x, none)"),
        (21, "y = ReduceSum(x, twice)"),
        (21, "y = MaxPool<kernel_shape=[1, 2], pads: ints = [], strides: ints = []>(x)"),
        (21, "y = MaxPool<kernel_shape=[2, 2]>(x)"),
        (21, 'y = AveragePool<kernel_shape=[1, 2], auto_pad="">(x)'),
        (21, "a, mask = Dropout(x) y = Cast<to=1>(mask)"),
    ],
)
def test_empty_lists_and_their_like(model, opset, body):
    x = random(1, 3, 1, 4)
    path = model(body, opset, none=NONE, scales=np.float32([1, 1, 2, 2]), twice=[1, -3])
    assert_near(tailfuse.load(path)(x), in_onnxruntime(path, x))


def test_a_window_that_runtimes_disagree_on_is_refused(model):
    program = tailfuse.load(model("y = AveragePool<kernel_shape=[2], strides=[2]>(x)"))
    with pytest.raises(tailfuse.Error, match=r"the window \[2\] does not fit \[1\]"):
        program(random(1, 1, 1))


def test_every_attribute_of_every_version_may_be_spelled_out():
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain or schema.name == "Constant":  # It also has strings and sparse values.
            continue
        if (
            schema.since_version
            != onnx.defs.get_schema(schema.name, max(schema.since_version, 6)).since_version
        ):
            continue
        for rule in filter(None, (RULES.get(schema.name), FOLDS.get(schema.name))):
            missing = set(schema.attributes) - {
                *rule._signature.parameters,
                *scopes._IDLE_ATTRIBUTES,
            }
            assert not missing or (schema.name, schema.since_version) == ("Upsample", 1), (
                schema.name
            )


LSTM = {"w": random(2, 20, 4), "r": random(2, 20, 5), "h": random(2, 2, 5)}
BOTH_WAYS = 'hidden_size=5, direction="bidirectional"'


@pytest.mark.parametrize("outputs", ["y", "a, y", "a, b, y"])
@pytest.mark.parametrize(("steps", "length"), [(3, 3), (3, 2), (3, 0), (0, 0)])
def test_lstm_with_its_defaults_and_short_sequences(model, outputs, steps, length):
    named = str(["Sigmoid", "Tanh", "tanh"] * 2).replace("'", '"')
    defaults = f"activations={named}, activation_alpha: floats = [], input_forget=0, layout=0"
    body = f'{outputs} = LSTM<{BOTH_WAYS}, {defaults}>(x, w, r, "", lengths, h, h)'
    path, x = model(body, lengths=np.int32([length] * 2), **LSTM), random(steps, 2, 4)
    assert_near(tailfuse.load(path)(x), in_onnxruntime(path, x))


def test_lstm_of_an_empty_batch(model):
    program = tailfuse.load(model(f"y = LSTM<{BOTH_WAYS}>(x, w, r)", **LSTM))
    assert program(random(3, 0, 4)).shape == (3, 2, 0, 5)


@pytest.mark.parametrize(
    "given", ['activations=["Relu", "Tanh", "Tanh"]', "clip=1.0", "input_forget=1"]
)
def test_an_unusual_lstm_is_refused_at_load(model, given):
    with pytest.raises(tailfuse.Error, match=f"LSTM with .*{given.split('=')[0]}"):
        tailfuse.load(model(f"y = LSTM<hidden_size=5, {given}>(x, w, r)", **LSTM))
