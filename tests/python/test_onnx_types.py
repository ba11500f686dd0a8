"""Integers and masks: as data, as sizes, and in the files that the command line writes."""

import pickle

import numpy as np
import pytest
import safetensors.numpy
import torch
from onnx_helpers import all_in_onnxruntime, assert_same, ops_of, random, save

import tailfuse
from tailfuse.cli import main

LOOKUP = """(int64[n, length] ids, bool[n, length] mask, uint8[n] gain)
    => (float[n, length, 8] y, int64[n] best, bool[n] any, int32[n, length] mapped) {
    rows = Gather(table, ids)
    spread = Unsqueeze(mask, last)
    y = Where(spread, rows, zero)
    gains = Cast<to=6>(gain)
    column = Unsqueeze(gains, last)
    found = Gather(codes, ids)
    mapped = Mul(found, column)
    best = ArgMax<axis=1, keepdims=0>(mapped)
    hits = Gather(flags, ids)
    both = And(hits, mask)
    any = ReduceMax<keepdims=0>(both, last)
}"""
TABLES = {
    "table": random(10, 8),
    "codes": np.arange(10, dtype=np.int32) * 1_000_003,
    "flags": np.arange(10) % 3 == 0,
    "last": [-1],
    "zero": np.float32(0),
}

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def lookup():
    return save("net.onnx", LOOKUP, 20, **TABLES)


def tokens(n, length):
    generator = np.random.default_rng([n, length])
    ids = generator.integers(-10, 10, (n, length))
    return ids, generator.random((n, length)) < 0.6, generator.integers(0, 200, n, np.uint8)


def test_integer_inputs_are_data(lookup, onnx_translations):
    program = pickle.loads(pickle.dumps(tailfuse.load(lookup)))
    for size in (2, 5), (3, 4), (2, 90):
        assert_same(program(*tokens(*size)), all_in_onnxruntime(lookup, *tokens(*size)))
    assert len(onnx_translations) == 1
    assert [x.dtype.name for x in program.inputs] == ["int64", "bool", "uint8"]
    assert [x.dtype.name for x in program.outputs] == ["float32", "int64", "bool", "int32"]
    types = [x.type for x in tailfuse.InferenceSession(lookup).get_outputs()]
    assert types == ["tensor(float)", "tensor(int64)", "tensor(bool)", "tensor(int32)"]


def test_a_timestep_makes_no_new_plan(onnx_translations):
    text = "(int64 step) => (float[8] y) { t = Cast<to=1>(step) a = Mul(t, rates) y = Sin(a) }"
    program = tailfuse.load(save("net.onnx", text, rates=random(8)))
    for step in range(12):
        assert_same(program(step), [np.sin(step * random(8))])
    assert len(onnx_translations) == 1


def test_integers_come_in_any_form_whose_values_fit(lookup):
    program, (ids, mask, gain) = tailfuse.load(lookup), tokens(2, 5)
    expected = program(ids, mask, gain)
    assert_same(program(ids.tolist(), mask.tolist(), gain.tolist()), expected)
    assert_same(program(ids.astype(np.int8), mask, gain.astype(np.int64)), expected)
    assert_same(program(*map(torch.from_numpy, (ids, mask, gain))), expected)
    for given, message in (
        ((ids * 0.5, mask, gain), "input ids has dtype float64 but must be int64"),
        ((ids, ids, gain), "input mask has dtype int64 but must be bool"),
        ((ids, mask, [1, 256]), "input gain holds 256, which does not fit uint8"),
        ((np.ma.masked_less(ids, 0), mask, gain), "input ids is a masked array"),
    ):
        with pytest.raises(tailfuse.Error, match=message):
            program(*given)


@pytest.mark.parametrize("index", [4, -5, 2**40])
@pytest.mark.parametrize(
    "node",
    [
        "Gather(x, i)",
        "GatherElements(x, i)",
        "GatherND(x, i)",
        "ScatterElements(x, i, u)",
        "ScatterND(x, i, x1)",
        "NegativeLogLikelihoodLoss(x1, i1)",
    ],
)
def test_an_index_out_of_range_is_named_with_its_op(node, index):
    text = f"""(float[4, 4] x, int64[1, 1] i) => (float[] y) {{
        i1 = Reshape(i, one) x1 = Slice(x, zero, one) y = {node} }}"""
    path = save("net.onnx", text, u=random(1, 1), one=[1], zero=[0])
    program = tailfuse.load(path)
    with pytest.raises(tailfuse.Error, match=rf"{node.partition('(')[0]}.* {index}\b"):
        program(random(4, 4), [[index]])
    given = random(4, 4), np.array([[3]])
    assert_same(program(*given), all_in_onnxruntime(path, *given))


def test_integers_are_exact():
    text = """(int64[n] x, int64[n] d)
        => (int64[] sum, int64[] quotient, int64[] rest, bool[] same) {
        a = Add(x, large) sum = CumSum(a, axis) quotient = Div(a, d) rest = Mod(a, d)
        same = Equal(a, large) }"""
    program = tailfuse.load(save("net.onnx", text, large=(large := 2**60 + 1), axis=0))
    x, d = np.array([0, 1, -(2**61)]), np.array([3, -7, 5])
    a = x + large
    assert_same(program(x, d), [a.cumsum(), (a - np.fmod(a, d)) // d, a % d, x == 0])
    with pytest.raises(tailfuse.Error, match=r"(Div|Mod).*\b0\b"):
        program(x, d * 0)


SIZES_AS_DATA = {  # n is the length as a scalar, and s as a list.
    "a range": "r = Range(zero, n, one) f = Cast<to=1>(r) y = Add(x, f)",
    "a falling range": "r = Range(n, zero, back) f = Cast<to=1>(r) y = Add(x, f)",
    "a range of floats": "m = Cast<to=1>(n) r = Range(naught, m, unit) y = Mul(x, r)",
    "a root": "m = Cast<to=1>(n) r = Sqrt(m) y = Div(x, r)",
    "positions": "p = Slice(positions, start, s) t = Gather(table, p) y = Add(x, t)",
    "a row of a table": "t = Gather(table, n) y = Add(x, t)",
    "the last element": "i = Sub(n, one) y = Gather(x, i)",
    "a long comparison": "m = Less(positions, n) y = Where(m, table, naught)",
    "a causal mask": "t = Concat<axis=0>(s, s) a = ConstantOfShape<value=bool[1] {1}>(t) "
    "m = Trilu<upper=0>(a) y = Where(m, x, naught)",
    "a diagonal": "t = Concat<axis=0>(s, s) a = Expand(x, t) k = Div(n, two) y = Trilu(a, k)",
    "a size spread out": "a = Expand(n, s) y = Cast<to=1>(a)",
    "one hot": "i = ArgMax<select_last_index=1>(x) y = OneHot(i, n, pair)",
    "a padded table": "k = Sub(s, ones) y = Pad(table, k)",
    "a nearest resize": "m = Add(s, two) "
    'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", "", m)',
    "a third": 'a = Reshape(x, line) y = Resize<mode="linear">(a, "", third)',
    "a resize": "a = Reshape(x, line) m = Add(s, two) t = Concat<axis=0>(ones, m) "
    'y = Resize<mode="linear">(a, "", "", t)',
}


@pytest.mark.parametrize("lines", SIZES_AS_DATA.values(), ids=SIZES_AS_DATA)
def test_one_translation_serves_a_size_that_is_used_as_a_number(lines, onnx_translations):
    constants = {"zero": 0, "one": 1, "two": 2, "back": -1, "start": [0], "ones": [1, 1]}
    constants |= {"naught": np.float32(0), "unit": np.float32(1), "pair": np.float32([2, 5])}
    constants |= {"positions": np.arange(50)[::-1], "table": random(50), "line": [1, 1, -1]}
    constants["third"] = np.float32([1, 1, 1 / 3])
    text = f"(float[length] x) => (float[] y) {{ s = Shape(x) n = Squeeze(s) {lines} }}"
    program = tailfuse.load(path := save("net.onnx", text, **constants))
    for x in map(random, (7, 6, 31)):
        assert_same(program(x), all_in_onnxruntime(path, x))
    assert len(onnx_translations) == 1


def test_a_shape_is_an_output(onnx_translations):
    text = "(float[n, 3, m] x) => (int64[3] s, int64 n) { s = Shape(x) n = Size(x) }"
    program = tailfuse.load(save("net.onnx", text))
    for shape in (2, 3, 4), (5, 3, 7):
        assert_same(program(random(*shape)), [np.array(shape), np.prod(shape)])
    assert len(onnx_translations) == 1


def test_an_output_of_another_type_than_declared_is_refused():
    text = "(float[3] x) => (float[] y) { y = ArgMax(x) }"
    with pytest.raises(tailfuse.Error, match="y is declared as float32, but its op gives int64"):
        tailfuse.load(save("net.onnx", text))


@pytest.mark.parametrize("op", ["Asin", "Acos", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"])
def test_spelled_functions_keep_their_relative_accuracy(op):
    sizes = np.float32([0, 1e-30, 1e-6, 0.3, 0.9999, 1, 1.0001, 2, 89, 90, 1e7, 1e9, 3e38, np.inf])
    x = np.concatenate([sizes, -sizes, np.float32([np.nan])])
    program = tailfuse.load(save("net.onnx", f"(float[n] x) => (float[] y) {{ y = {op}(x) }}"))
    with np.errstate(all="ignore"):
        expected = getattr(np, op.replace("A", "arc").lower())(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(program(x), expected, rtol=2e-6)


@pytest.mark.parametrize("dtype", ["float", "int64"])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqnc,bnchw->bqnhw", [(2, 3, 2, 4), (2, 2, 4, 3, 5)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("iji,j->i", [(3, 2, 3), (2,)]),
        ("ab,cd->ca", [(2, 3), (4, 5)]),
        ("ij,ij", [(2, 1), (2, 3)]),
        ("bA", [(2, 3)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(equation, shapes, dtype):
    names = [f"x{i}" for i in range(len(shapes))]
    ports = ", ".join(f"{dtype}[] {name}" for name in names)
    text = f'({ports}) => ({dtype}[] y) {{ y = Einsum<equation="{equation}">({", ".join(names)}) }}'
    given = [(3 * random(*shape)).astype("f4" if dtype == "float" else dtype) for shape in shapes]
    expected = np.asarray(np.einsum(equation, *given))
    assert_same(tailfuse.load(save("net.onnx", text))(*given), [expected])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_integers_are_padded(mode):
    text = f'(int64[n, m] x) => (int64[] y) {{ y = Pad<mode="{mode}">(x, pads, fill) }}'
    program = tailfuse.load(save("net.onnx", text, 19, pads=[2, 0, 1, 9], fill=(fill := 2**60 + 1)))
    x = np.arange(12).reshape(3, 4)
    filling = {"constant_values": fill} if mode == "constant" else {}
    assert_same(program(x), [np.pad(x, [(2, 1), (0, 9)], mode, **filling)])


@pytest.mark.parametrize(
    ("places", "weight", "is_lookup"),
    [(range(5), 1, True), (range(1, 6), 1, False), (range(5), np.inf, False)],
)
def test_a_product_with_one_hot_rows_is_a_lookup(places, weight, is_lookup):
    text = """(int32[n, 3, 1] ids) => (float[] y) {
        same = Equal(ids, places) hot = Cast<to=1>(same) y = MatMul(hot, w) }"""
    (w := random(5, 4))[2, 1] = weight
    path, ids = save("net.onnx", text, places=np.int32(places), w=w), np.int32([0, 4, 5, -1, 2, -9])
    given = ids.reshape(2, 3, 1)
    assert_same(tailfuse.load(path)(given), all_in_onnxruntime(path, given))
    assert ("linear" not in ops_of(path)) == is_lookup


def test_attention_is_one_op_for_any_length_and_past(onnx_translations):
    text = """(float[n, 4, t, 8] q, float[n, 2, t, 8] k, float[n, 2, p, 8] past)
        => (float[] y, float[] keys, float[] values) {
        y, keys, values = Attention<is_causal=1>(q, k, k, "", past, past) }"""
    program = tailfuse.load(path := save("net.onnx", text, 23))
    for n, t, p in (2, 5, 3), (3, 2, 40):
        given = random(n, 4, t, 8), random(n, 2, t, 8), random(n, 2, p, 8, seed=1)
        assert_same(program(*given), all_in_onnxruntime(path, *given))
    assert len(onnx_translations) == 1
    assert ops_of(path, t=5, p=3) == {"concat": 2, "attention": 1}


@pytest.mark.parametrize("hides", [False, True])
def test_a_constant_mask_is_dropped_only_if_it_hides_nothing(hides):
    text = """(float[n, 5, 5] x, bool[n, 1, 5] keep) => (float[] y, bool[] both) {
        s = MatMul(x, x) y = Add(bias, s) both = And(keep, rows) }"""
    bias, rows = np.zeros((2, 1, 5, 5), np.float32), np.ones((5, 1), bool)
    bias[1, 0, 4, 4], rows[4] = -hides, not hides
    path = save("net.onnx", text, bias=bias, rows=rows)
    given = random(3, 5, 5), random(3, 1, 5) > 0
    assert_same(tailfuse.load(path)(*given), all_in_onnxruntime(path, *given))
    assert {"add", "bitwise_and"}.isdisjoint(ops_of(path)) != hides


def test_typed_tensors_on_the_command_line(lookup, capsys):
    given = tokens(2, 5)
    expected = all_in_onnxruntime(lookup, *given)
    assert main(["convert", lookup, "net.tfg"]) == 0
    assert "input ids: i64[n, length]\ninput mask: bool[n, length]" in capsys.readouterr().out
    assert main(["convert", lookup, "net.tfg"]) == 0  # It knows its own files.
    stored = {x.dtype.name for x in safetensors.numpy.load_file("net.safetensors").values()}
    assert stored == {"float32", "int32", "bool"}
    program = pickle.loads(pickle.dumps(tailfuse.load("net.tfg")))
    assert_same(program(*given), expected)
    assert [x.dtype for x in program.inputs] == [x.dtype for x in given]
    np.save("ids.npy", given[0].astype(">i4"))
    safetensors.numpy.save_file({"mask": given[1], "gain": given[2]}, "rest.safetensors")
    for path in (lookup, "net.tfg"):
        assert main(["run", path, "ids.npy", "rest.safetensors", "-o", "y.safetensors"]) == 0
        results = safetensors.numpy.load_file("y.safetensors")
        assert_same([results[name] for name in ("y", "best", "any", "mapped")], expected)
        for command in ("explain", "profile"):
            assert main([command, path, "--dim", "length=6"]) == 0
            assert "argmax" in capsys.readouterr().out
