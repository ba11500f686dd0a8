"""ONNX models in bfloat16 and float16. `test_onnx_backend.py` has each op on its own."""

import pickle

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx_helpers import (
    NARROW,
    all_in_onnxruntime,
    assert_within_ulps,
    every_value,
    in_float16,
    model_from,
    near_ties,
    ops_of,
    random,
    rms_error,
    same_bits,
)

import tailfuse
from tailfuse.bench import problems
from tailfuse.cli import main
from tailfuse.onnx import kinds

FLOAT16, BFLOAT16 = NARROW
FALLBACK = {"fallback": "onnxruntime"}

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture(params=NARROW, ids=str)
def dtype(request):
    return request.param


def model(text, dtype, opset=22, **constants):
    """`REAL` stands for the type, and `TO` for its number."""
    name = {"float32": "float", "float64": "double"}.get(np.dtype(dtype).name, str(dtype))
    text = text.replace("REAL", name).replace("TO", str(kinds.number(np.dtype(dtype))))
    return model_from(text, opset, **constants)


def load(text, dtype, opset=22, options=None, **constants):
    onnx.save(model(text, dtype, opset, **constants), "net.onnx")
    return tailfuse.load("net.onnx", options=options)


def in_float32(text, *inputs, opset=22, **constants):
    """By ONNX Runtime, from the same values."""

    def wide(x):
        return x.astype(np.float32) if getattr(x, "dtype", None) in NARROW else x

    constants = {name: wide(x) for name, x in constants.items()}
    data = model(text, np.float32, opset, **constants).SerializeToString()
    return all_in_onnxruntime(data, *map(wide, inputs))[0]


def narrowing_casts(**dims):
    nodes = problems.network("net.onnx", dims=dims).graph.nodes()
    return sum(x.op == "cast" and "16" in x.dtype for x in nodes)


@pytest.mark.parametrize("is_known", [False, True])
def test_casts_of_every_value(dtype, is_known):
    (other,) = set(NARROW) - {dtype}
    pairs = (every_value(dtype), np.dtype(np.float32)), (every_value(dtype), other)
    for x, to in (*pairs, (near_ties(dtype), dtype)):
        text = f"(REAL[{x.size}] x) => (y) {{ y = Cast<to={kinds.number(to)}>(x) }}"
        y = load(text, x.dtype, x=x)() if is_known else load(text, x.dtype)(x)
        with np.errstate(over="ignore", invalid="ignore"):
            assert same_bits(y, x.astype(np.float32).astype(to))


@pytest.mark.parametrize("cast", ["Cast<to=TO>(x)", "CastLike(x, like)"])
def test_a_cast_that_the_model_spells_rounds(dtype, cast):
    text = f"(float[50] x) => (float[50] y) {{ n = {cast} w = Cast<to=1>(n) y = Sub(w, x) }}"
    x, like = random(50), np.zeros(1, dtype)
    lost = x.astype(dtype).astype(np.float32) - x
    assert same_bits(load(text, dtype, like=like)(x), lost)
    assert same_bits(load(text, dtype, like=like, x=x)(), lost)


@pytest.mark.parametrize("form", ["raw_data", "int32_data", "external", "Constant"])
@pytest.mark.parametrize("size", [3, 10_000])
def test_each_form_of_a_tensor(dtype, form, size, python):
    w = random(size).astype(dtype)
    net = model(f"(REAL[{size}] x) => (REAL[{size}] y) {{ y = Max(x, w) }}", dtype, 21)
    tensor = onnx.numpy_helper.from_array(w, "w")
    if form == "int32_data":
        tensor.ClearField("raw_data")
        tensor.int32_data.extend(w.view(np.uint16).tolist())
    if form == "Constant":
        net.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        net.graph.initializer.append(tensor)
    onnx.save(net, "net.onnx", save_as_external_data=form == "external", size_threshold=0)
    assert same_bits(tailfuse.load("net.onnx")(np.full(size, -9, dtype)), w)
    if form == "raw_data" and size > 3:
        code = """
            import sys
            print(tailfuse.load("net.onnx").outputs[0].dtype)
            print("onnx" in sys.modules, "ml_dtypes" in sys.modules)
        """
        assert python(code).splitlines() == [str(dtype), f"False {dtype == BFLOAT16}"]


def test_a_long_sum_of_constants_is_rounded_once(dtype):
    text = "() => (REAL y) { y = ReduceSum<keepdims=0>(ones) }"
    assert load(text, dtype, ones=np.ones(4096, dtype))() == 4096


BLOCK = """(REAL[n, 8, 12, 12] x) => (REAL[] y) {
    c = Conv<pads=[1, 1, 1, 1]>(x, w, bias)
    b = BatchNormalization(c, gain, shift, mean, variance)
    r = Relu(b)
    p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
    a = AveragePool<kernel_shape=[2, 2]>(p)
    f = Flatten(a)
    g = Gemm<alpha=0.3>(f, v, offset)
    l = LayerNormalization(g, scale, offset)
    y = Softmax(l)
}"""


def block_weights(dtype):
    weights = {"w": random(16, 8, 3, 3) / 8, "v": random(400, 30) / 8, "variance": random(16) ** 2}
    weights |= {
        name: random(16, seed=i) for i, name in enumerate(("bias", "gain", "shift", "mean"))
    }
    weights |= {"scale": random(30), "offset": random(30, seed=1)}
    return {name: x.astype(dtype) for name, x in weights.items()}


def test_a_network_adds_no_casts_and_beats_a_peer_that_rounds_each_op(dtype):
    x, weights = random(16, 8, 12, 12).astype(dtype), block_weights(dtype)
    y, exact = load(BLOCK, dtype, **weights)(x), in_float32(BLOCK, x, **weights)
    values = {"x": x, **weights}
    for node in onnx.load("net.onnx").graph.node:
        given = {name: values[name].astype(np.float32) for name in node.input}
        values[node.output[0]] = ReferenceEvaluator(node).run(None, given)[0].astype(dtype)
    assert y.dtype == dtype
    assert rms_error(y, exact) < rms_error(values["y"], exact)
    assert narrowing_casts() == 0


def test_a_network_converts_pickles_and_serves(dtype, capsys):
    x = random(3, 8, 12, 12).astype(dtype)
    y = (program := load(BLOCK, dtype, **block_weights(dtype)))(x)
    assert same_bits(pickle.loads(pickle.dumps(program))(x), y)
    for _ in range(2):  # The second time, it knows the files as its own.
        assert main(["convert", "net.onnx", "net.tfg"]) == 0
    assert f"input x: {'bf16' if dtype == BFLOAT16 else 'f16'}[n," in capsys.readouterr().out
    assert same_bits(tailfuse.load("net.tfg")(x), y)
    session = tailfuse.InferenceSession("net.onnx")
    assert {p.type for p in (*session.get_inputs(), *session.get_outputs())} == {f"tensor({dtype})"}
    for given in (x, x.tolist()):
        assert same_bits(session.run(None, {"x": given})[0], y)
    with pytest.raises(tailfuse.Error, match=f"input x has dtype float32 but must be {dtype}"):
        session.run(None, {"x": x.astype(np.float32)})


@pytest.mark.parametrize("blocked", [[], ["BatchNormalization", "Gemm", "Softmax"]])
def test_a_model_from_the_float16_converter(blocked):
    x, weights = random(16, 8, 12, 12), block_weights(np.float32)
    mixed = in_float16(model(BLOCK, np.float32, 18, **weights), blocked)
    exact, y = in_float32(BLOCK, x, **weights), tailfuse.load(mixed)(x)
    assert y.dtype == np.float32
    assert rms_error(y, exact) <= 1.25 * rms_error(all_in_onnxruntime(mixed, x)[0], exact)


def test_weights_that_the_model_widens_stay_in_16_bits(dtype):
    text = """(float[n, 128] x) => (float[] y, float[] most) {
        wide = Cast<to=1>(w) y = MatMul(x, wide) other = Cast<to=1>(v) most, i = TopK(other, k) }"""
    x, w, v = random(3, 128), random(128, 256).astype(dtype), random(1 << 14).astype(dtype)
    y, most = load(text, dtype, w=w, v=v, k=[1])(x)
    np.testing.assert_allclose(y, x @ w.astype(np.float64), 1e-4, 1e-4)
    assert most == v.max()
    weights = problems.network("net.onnx").weights
    assert (weights["w"].dtype, weights["w"].flags.c_contiguous) == (dtype, True)


MIXED = {  # k is float32, and too large for float16 or too fine for bfloat16.
    "statistics": ("y = BatchNormalization(x, own, own, small, k)", np.full(4, 1e6)),
    "an exponent": ("y = Pow(x, k)", np.array(2.7183)),
    "exponents": ("y = Pow(x, k)", np.linspace(2.001, 3, 6)),
    "scales": ('y = Resize<mode="linear", antialias=1>(x, "", k)', np.array([1, 1, 0.7, 1.7])),
}


@pytest.mark.parametrize("case", MIXED)
def test_operands_in_float32_are_not_rounded(dtype, case):
    text, k = f"(REAL[2, 4, 5, 6] x) => (REAL[] y) {{ {MIXED[case][0]} }}", MIXED[case][1]
    constants = {"k": np.float32(k), "small": random(4), "own": random(4, seed=1).astype(dtype)}
    x = abs(random(2, 4, 5, 6) * 10).astype(dtype)
    assert_within_ulps(load(text, dtype, **constants)(x), in_float32(text, x, **constants), 0.5)


@pytest.mark.parametrize(("stash_type", "stashed"), [(1, np.float32), (16, BFLOAT16)])
def test_a_layer_norms_statistics_have_the_stash_type(dtype, stash_type, stashed):
    text = f"""(REAL[3, 40] x) => (REAL[] y, mean, inverse) {{
        y, mean, inverse = LayerNormalization<stash_type={stash_type}>(x, w) }}"""
    x = (random(3, 40) * 300).astype(dtype)
    program = load(text, dtype, w=np.ones(40, dtype))
    y, mean, inverse = program(x)
    assert [port.dtype for port in program.outputs] == [dtype, stashed, stashed]
    assert (y.dtype, mean.dtype, inverse.dtype) == (dtype, stashed, stashed)
    assert_within_ulps(1 / inverse, x.astype(np.float64).std(1, keepdims=True), 1)


def test_a_norm_before_a_comparison_does_not_overflow(dtype):
    text = "(REAL[3, 40] x) => (bool[] y) { n = RMSNormalization(x, w) y = Greater(n, w) }"
    x = (np.sign(random(3, 40)) * 1000 + 500).astype(dtype)
    assert np.array_equal(load(text, dtype, 23, w=np.ones(40, dtype))(x), x > 0)


def test_a_softmax_in_16_bits_rounds_the_scores_of_float32(dtype):
    text = "(float[1, 1, 2, 1] k) => (y) { y = Attention<softmax_precision=TO>(q, k, v) }"
    constants = {"q": np.ones((1, 1, 1, 1), np.float32), "v": np.float32([[[[0], [1]]]])}
    assert load(text, dtype, 23, **constants)(np.float32([[[[4096], [4097]]]])) == 0.5


def test_attention_with_values_of_another_type(dtype):
    text = "(REAL[1, 2, 5, 8] x) => (REAL[] y) { y = Attention(x, x, v) }"
    x, v = random(1, 2, 5, 8).astype(dtype), random(1, 2, 5, 8, seed=1)
    exact = in_float32(text, x, opset=23, v=v)
    assert_within_ulps(load(text, dtype, 23, v=v)(x), exact, 0.5)


def test_a_choice_between_two_scalars_keeps_their_type(dtype):
    text = "(bool[n] c) => (REAL[n] y) { y = Where(c, on, off) }"
    y = load(text, dtype, on=dtype.type(0.1), off=dtype.type(-7))([True, False])
    assert same_bits(y, np.array([0.1, -7], dtype))


def test_small_inputs_may_be_settings_or_lists(dtype):
    text = """(REAL[2] x, REAL e, REAL fill) => (REAL[3] y) {
        p = Pow(x, e) y = Pad(p, pads, fill) }"""
    program, x = load(text, dtype, pads=[0, 1]), np.array([2, 3], dtype)
    for two in (2, 2.0, torch.tensor(2, dtype=getattr(torch, dtype.name))):
        assert same_bits(program(x, two, two), np.array([4, 9, 2], dtype))


def test_a_size_as_a_number_costs_no_variant(dtype, onnx_translations):
    text = "(REAL[n] x) => (REAL[n] y) { s = Shape(x) f = Cast<to=TO>(s) y = Mul(x, f) }"
    program = load(text, dtype)
    for n in (5, 257, 2049):
        assert same_bits(program(np.ones(n, dtype)), np.full(n, n).astype(dtype))
    assert len(onnx_translations) == 1


GELU = "d = Div(x, root) e = Erf(d) g = Add(e, one) m = Mul(x, g) y = Mul(m, half)"
TANH = """c = Pow(x, three) t = Mul(c, k) s = Add(x, t) u = Mul(s, slope) h = Tanh(u)
    g = Add(h, one) m = Mul(x, half) y = Mul(m, g)"""


@pytest.mark.parametrize(("op", "body"), [("gelu", GELU), ("gelu_tanh", TANH)])
def test_gelu_is_known_by_its_rounded_constants(dtype, op, body):
    numbers = {"half": 0.5, "one": 1, "three": 3, "k": 0.044715}
    for off, expected in ((1, 1), (1.01, 0)):
        numbers |= {"root": 2**0.5 * off, "slope": (2 / np.pi) ** 0.5 * off}
        constants = {name: dtype.type(x) for name, x in numbers.items()}
        load(f"(REAL[9] x) => (REAL[9] y) {{ {body} }}", dtype, **constants)
        assert ops_of("net.onnx")[op] == expected


@pytest.mark.parametrize("steps", ["n", "14"])
def test_an_lstm_rounds_no_state(dtype, steps):
    text = f"""(REAL[{steps}, 2, 8] x) => (REAL[] y) {{
        y = LSTM<hidden_size=6, direction="bidirectional">(x, w, r, b, "", h, "", p) }}"""
    shapes = {"w": (2, 24, 8), "r": (2, 24, 6), "b": (2, 48), "h": (2, 2, 6), "p": (2, 18)}
    weights = {name: (random(*shape) / 2).astype(dtype) for name, shape in shapes.items()}
    x = random(14, 2, 8).astype(dtype)
    program, exact = load(text, dtype, **weights), in_float32(text, x, **weights)
    assert rms_error(program(x), exact) <= 1.25 * rms_error(exact.astype(dtype), exact)
    assert ("a loop" in program.explain()) == (steps == "n")


BETWEEN = {  # From h to g.
    "top": "g, i = TopK(h, forty)",
    "a tail": "t, i = TopK(h, forty) r = Relu(t) g = Add(r, h)",
    "a cast": "d = Cast<to=11>(h) t = Mul(d, d) n = CastLike(t, h) g = Neg(n)",
    "a branch": """s = ReduceMax<keepdims=0>(h) c = Greater(s, zero) g = If<
        then_branch = t () => (REAL[] r) { r = Abs(h) },
        else_branch = e () => (REAL[] r) { r = MatMul(x, w) }>(c)""",
}


@pytest.mark.parametrize("case", BETWEEN)
def test_values_cross_between_parts(dtype, case):
    """Small integers are exact in any type."""
    text = f"""(REAL[n, 40] x) => (REAL[] y, REAL[] g) {{
        h = MatMul(x, w) {BETWEEN[case]} y = MatMul(g, w) }}"""
    x, w = (
        np.sign(random(3, 40)).astype(dtype),
        np.eye(40, dtype=dtype) + np.eye(40, k=1, dtype=dtype),
    )
    constants = {"w": w, "forty": [40], "zero": dtype.type(0)}
    program = load(text, dtype, options=FALLBACK, **constants)
    y, g = program(x)
    assert g.dtype == dtype
    assert same_bits(y, in_float32(text, x, **constants).astype(dtype))
    assert "part 3 of" in program.explain()
    assert main(["explain", "net.onnx", "--fallback", "onnxruntime"]) == 0


@pytest.mark.parametrize("cast", ["Cast<to=16>(t)", "CastLike(t, like)"])
def test_a_cast_to_bfloat16_rounds_in_the_fallback_too(cast):
    text = f"""(double[50] x) => (double[50] y) {{
        t = Neg(x) n = {cast} y = Cast<to=11>(n) }}"""
    x, like = random(50).astype(np.float64), np.zeros(1, BFLOAT16)
    y = load(text, BFLOAT16, options=FALLBACK, like=like)(x)
    assert same_bits(y, (-x).astype(BFLOAT16).astype(np.float64))
