"""Models that the engine shares with ONNX Runtime."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_helpers import all_in_onnxruntime, assert_same, function, model_from, random, save

import tailfuse
from tailfuse import _core, _extras
from tailfuse.cli import main

FALLBACK = {"fallback": "onnxruntime"}
W, V = random(40, 40) / 6, random(40, 40, seed=1) / 6
# The number of rows after Compress follows the data.
SIEVE = """(float[n, 40] x) => (float[?, 40] y, int64[2] size) {
    p = MatMul(x, w)
    h = Tanh(p)
    top = Gather<axis=1>(h, zero)
    kept = Greater(top, level)
    rows = Compress<axis=0>(h, kept)
    q = MatMul(rows, v)
    y = Relu(q)
    size = Shape(y)
}"""
SIEVE_CONSTANTS = {"w": W, "v": V, "zero": np.int64(0), "level": np.float32(0)}

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def sieve():
    return save("net.onnx", SIEVE, **SIEVE_CONSTANTS)


def sides(program):
    """E for each part in the engine, and R for each in ONNX Runtime."""
    heads = [line for line in program.explain().splitlines() if line.startswith("part ")]
    return "".join("E" if "in tailfuse" in head else "R" for head in heads)


def check(path, *inputs, program=None):
    program = program or tailfuse.load(path, options=FALLBACK)
    assert_same(program(*inputs), all_in_onnxruntime(path, *inputs))
    return program


def test_without_the_option_the_refusal_names_it(sieve):
    with pytest.raises(tailfuse.Error, match=r'ops: Compress; .*fallback="onnxruntime"'):
        tailfuse.load(sieve)


def test_without_the_library_the_refusal_names_the_extra(sieve, monkeypatch):
    monkeypatch.setattr(_extras, "find_spec", lambda name: None if name == "onnxruntime" else name)
    with pytest.raises(tailfuse.Error, match=r"Compress.*pip install 'tailfuse\[onnxruntime\]'"):
        tailfuse.load(sieve, options=FALLBACK)


@pytest.mark.parametrize("value", ["openvino", True, ["onnxruntime"]])
def test_the_option_has_one_value(sieve, value):
    with pytest.raises(tailfuse.Error, match="option fallback must be 'onnxruntime'"):
        tailfuse.load(sieve, options={"fallback": value})


def test_each_region_is_translated_once_for_shapes_that_follow_the_data(sieve, onnx_translations):
    program = tailfuse.load(sieve, options=FALLBACK)
    for rows in range(12, 24):
        check(sieve, random(rows, 40), program=program)
    assert (sides(program), len(onnx_translations)) == ("ERE", 2)
    check(sieve, np.zeros((3, 40), np.float32), program=program)  # No row is kept.
    assert [(x.dtype, x.name) for x in program.outputs] == [(np.float32, "y"), (np.int64, "size")]


def test_explain_and_profile_show_the_split(sieve):
    program = tailfuse.load(sieve, options=FALLBACK)
    assert "part 2 of 3, in ONNX Runtime: 1 node\n  the engine lacks Compress" in program.explain()
    profile = program.profile(random(9, 40))
    assert program.explain().count("linear(") == 2
    assert [row.ops for row in profile.rows if not row.stage] == [
        "part 2, in ONNX Runtime: Compress"
    ]
    assert {row.region for row in profile.rows if row.flops} == {1, 2}
    profile.save_trace("trace.json")
    with open("trace.json") as file:
        assert "onnxruntime" in {event.get("cat") for event in json.load(file)["traceEvents"]}


def test_pickles_threads_and_out(sieve):
    program = pickle.loads(pickle.dumps(tailfuse.load(sieve, options=FALLBACK | {"threads": 2})))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: check(sieve, random(n, 40), program=program), range(1, 25)))
    x = random(8, 40)
    out = tuple(map(np.zeros_like, expected := all_in_onnxruntime(sieve, x)))
    assert program(x, out=out) is out
    assert_same(out, expected)
    with pytest.raises(tailfuse.Error, match=r"output y has shape \[99, 40\]"):
        program(x, out=(random(99, 40), out[1]))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (random(3, 41), r"input x has shape \[3, 41\] but the model expects \[n, 40\]"),
        (np.ones((3, 40)), "input x has dtype float64 but must be float32"),
        ("text", "input x must be a NumPy array"),
    ],
)
def test_bad_inputs(sieve, x, message):
    with pytest.raises(tailfuse.Error, match=message):
        tailfuse.load(sieve, options=FALLBACK)(x)


BETWEEN = {  # From h to g, which are both float[n, 40].
    "another type": "a = Cast<to=11>(h) b = Sqrt(a) c = IsNaN(b) g = Where(c, h, x)",
    "another domain": "g = com.microsoft.FastGelu(h)",
    "an attribute": "i = ArgMax<axis=1>(h) u = ReduceMin(h, one) "
    'g = ScatterElements<axis=1, reduction="mul">(h, i, u)',
    "a second output": "a = Unsqueeze(h, one) b, i = MaxPool<kernel_shape=[1]>(a) "
    "c = Cast<to=1>(i) g = Squeeze(c, one)",
    "a shape from data": "a = ArgMax<axis=1, keepdims=0>(h) b = ReduceMax(a) c = Add(b, one) "
    "d = Slice(h, zero, c, one) e = ReduceMean(d, one) g = Sub(h, e)",
    "a sequence": "s = SequenceConstruct(h, x) t = SequenceErase(s) "
    "g = ConcatFromSequence<axis=0>(t)",
    "a condition from data": """s = ReduceSum<keepdims=0>(h) c = Greater(s, level)
        g = If<then_branch = t () => (float[] r) <float[1] k = {2}> { r = Mul(h, k) },
               else_branch = e () => (float[] r) { r = MatMul(x, w) }>(c)""",
    "a loop": """g = Loop<body = b (int64 i, bool go, float[] s) => (bool on, float[] t) {
        on = Identity(go) m = MatMul(s, w) t = Add(m, x) }>(three, "", h)""",
    "a function": "g = local.Top(h)",
}
TOP = "Top (a) => (b) { k = Constant<value_ints=[40]>() b, i = TopK<axis=-1>(a, k) }"


def between(lines, rows="n"):
    text = f"(float[{rows}, 40] x) => (float[] y) {{ h = MatMul(x, w) {lines} y = MatMul(g, v) }}"
    constants = {"w": W, "v": V, "one": [1], "zero": [0], "three": 3, "level": np.float32(0)}
    model = model_from(f"{text} {function(TOP)}", **constants)
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, "net.onnx")
    return "net.onnx"


@pytest.mark.parametrize("rows", ["n", 5])
@pytest.mark.parametrize("lines", BETWEEN.values(), ids=BETWEEN)
def test_what_the_engine_lacks_runs_between_two_regions(lines, rows):
    path = between(lines, rows)
    program = check(path, random(5, 40))
    check(path, -random(5, 40), program=program)
    assert sides(program) == "ERE"


def test_a_sequence_passes_a_region():
    lines = """s = SequenceConstruct(h, x) a = ConcatFromSequence<axis=0>(s) b = MatMul(a, v)
        t = SequenceInsert(s, b) g = ConcatFromSequence<axis=0>(t)"""
    assert sides(check(between(lines), random(3, 40))) == "ERERE"


def test_random_ops_draw_anew_in_each_call():
    program = tailfuse.load(between("r = RandomNormalLike(h) g = Add(h, r)"), options=FALLBACK)
    noise = [program(np.zeros((200, 40), np.float32)) @ np.linalg.inv(V) for _ in range(2)]
    assert np.std(noise[0]) == pytest.approx(1, abs=0.05)
    assert np.std(noise[0] - noise[1]) == pytest.approx(2**0.5, abs=0.07)


def test_ops_side_by_side_share_a_cut_and_maps_alone_make_no_region():
    lines = """k = MatMul(x, v) a = local.Top(h) b = local.Top(k) c = Tanh(a) d = Add(c, b)
        g = local.Top(d)"""
    assert sides(check(between(lines), random(3, 40))) == "ERE"
    text = "(float[n] x) => (int64[] y) { a = Relu(x) b = NonZero(a) y = Neg(b) }"
    assert sides(check(save("maps.onnx", text), random(9))) == "R"


def test_a_later_region_gets_the_shape_of_a_tensor_without_the_tensor(onnx_translations):
    lines = """wide = Concat<axis=1>(h, h) s = Shape(wide) n = Size(wide) a = local.Top(h)
        b = MatMul(a, w) c = Tile(b, twice) d = Reshape(c, s) f = Cast<to=1>(n)
        e = Slice(d, zero, forty, one) g = Div(e, f)"""
    constants = "twice = Constant<value_ints=[1, 2]>() forty = Constant<value_ints=[40]>()"
    path = between(f"{constants} {lines}")
    program = tailfuse.load(path, options=FALLBACK)
    for rows in (3, 4, 7):
        check(path, random(rows, 40), program=program)
    first, _ = onnx_translations
    assert [dtype for _, dtype, _ in first[0].network.ports()[1]].count("float32") == 1


def test_quantised_layers_stay_whole_in_onnxruntime():
    text = """(float[n, 40] x) => (float[] y) {
        a = QuantizeLinear(x, scale, middle) b = DequantizeLinear(a, scale, middle)
        u = DequantizeLinear(w, scale) c = MatMul(b, u)
        d = QuantizeLinear(c, one, middle) y = DequantizeLinear(d, one, middle) }"""
    scales = {"scale": np.float32(1 / 16), "one": np.float32(1), "middle": np.uint8(128)}
    path = save("net.onnx", text, w=(W * 64).astype(np.int8), **scales)
    assert sides(check(path, random(6, 40))) == "R"


def test_ports_of_other_types():
    text = """(int16[n, 40] x, string[2] words, seq(float[]) many, optional(float[]) maybe)
        => (double[] y, string[2] same, int64 count, bool has, int8[1] constant) {
        a = Cast<to=1>(x) b = MatMul(a, w) s = Shape(x) c = Reshape(b, s) y = Cast<to=11>(c)
        same = Identity(words) count = SequenceLength(many) has = OptionalHasElement(maybe) }"""
    path = save("net.onnx", text, w=W, constant=np.int8([-3]))
    x, words = (random(3, 40) * 4).astype(np.int16), np.array(["é", "b"], object)
    feed = {"x": x, "words": words, "many": [random(2), random(3)]}
    ours, theirs = tailfuse.InferenceSession(path), onnxruntime.InferenceSession(path)
    for given in (feed, feed | {"maybe": random(1)}):
        assert_same(ours.run(None, given), theirs.run(None, given))
    for ports in ("get_inputs", "get_outputs"):
        types = [[x.type for x in getattr(session, ports)()] for session in (ours, theirs)]
        assert types[0] == types[1]


def test_a_limit_that_only_a_call_shows(onnx_translations):
    text = """(float[4, 2, 40] x, int32[2] lengths) => (float[] y) {
        h = MatMul(x, w) s = LSTM<hidden_size=10>(h, into, back, "", lengths)
        y = MatMul(s, last) }"""
    weights = {"into": W[None], "back": V[None, :, :10], "last": V[:10]}
    path, x = save("net.onnx", text, w=W, **weights), random(4, 2, 40)
    with pytest.raises(tailfuse.Error, match=r'different lengths.*fallback="onnxruntime"'):
        tailfuse.load(path)(x, [4, 2])
    program = check(path, x, np.int32([4, 2]))
    assert sides(program) == "ERE"
    assert sides(check(path, x, np.int32([3, 3]), program=program)) == ""
    count = len(onnx_translations)
    assert sides(check(path, x, np.int32([4, 2]), program=program)) == "ERE"
    assert len(onnx_translations) == count


def test_a_long_list_from_which_a_size_is_computed_is_no_setting():
    text = """(int64[n] lengths) => (int64[] y) {
        most = ReduceMax<keepdims=0>(lengths) y = Range(zero, most, one) }"""
    check(save("net.onnx", text, zero=0, one=1), np.arange(100))


def test_outputs_share_no_memory_with_weights_or_inputs():
    text = "(double[n] x) => (double[n] x, double[] table, double[] y) { y = Identity(table) }"
    program = tailfuse.load(save("net.onnx", text, table=np.ones(5000)), options=FALLBACK)
    for result in program(x := np.ones(3)):
        result[...] = 0
    assert all(result.all() for result in program(x))


def test_a_sparse_weight_is_read_as_a_dense_one():
    model = model_from("(float[2, 3] x) => (float[] y) { y = Add(x, w) }")
    values, places = np.float32([5, 7]), np.array([[0, 1], [1, 2]])
    parts = map(onnx.numpy_helper.from_array, (values, places), ("w", "places"))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 3]))
    y = tailfuse.load(model.SerializeToString())(np.ones((2, 3), np.float32))
    assert y.tolist() == [[1, 6, 1], [1, 1, 8]]


def test_more_axes_than_the_engine_takes():
    shape = "Constant<value_ints=[5, 1, 1, 1, 1, 2, 2, 2, 5]>()"
    lines = f"s = {shape} a = Reshape(h, s) b = Transpose(a) t = Shape(h) g = Reshape(b, t)"
    assert sides(check(between(lines, 5), random(5, 40))) == "ERE"


def test_faults_in_onnxruntime_name_their_place():
    with pytest.raises(tailfuse.Error, match=r"net.onnx: node g \(com.microsoft.Novel\): ONNX Run"):
        tailfuse.load(between("g = com.microsoft.Novel(h)"), options=FALLBACK)
    program = tailfuse.load(between("g, i = TopK<axis=0>(h, one)"), options=FALLBACK)
    with pytest.raises(tailfuse.Error, match=r"net.onnx: in ONNX Runtime: .*TopK"):
        program(random(0, 40))


def test_a_session_that_has_replaced_onnxruntimes_own(sieve, monkeypatch):
    x = random(7, 40)
    expected = all_in_onnxruntime(sieve, x)
    monkeypatch.setattr(onnxruntime, "InferenceSession", tailfuse.InferenceSession)
    assert_same(onnxruntime.InferenceSession(sieve).run(None, {"x": x}), expected)


def test_the_command_line(sieve, capsys):
    np.save("x.npy", x := random(6, 40))
    assert main(["run", sieve, "x.npy"]) == 1
    assert "--fallback onnxruntime" in capsys.readouterr().err
    flag = ["--fallback", "onnxruntime"]
    assert main(["run", sieve, "x.npy", "-o", "y.safetensors", *flag]) == 0
    rows = len(all_in_onnxruntime(sieve, x)[0])
    assert f"y: f32[{rows}, 40] -> y.safetensors\nsize: i64[2]" in capsys.readouterr().out
    assert main(["explain", sieve, "--batch", "30", *flag]) == 0
    assert capsys.readouterr().out.count("linear(") == 2
    assert main(["profile", sieve, "--batch", "30", *flag]) == 0
    assert "part 2, in ONNX Runtime: Compress" in capsys.readouterr().out


def test_the_engines_threads_sleep_during_a_part_in_onnxruntime(sieve, monkeypatch):
    asked, real = [], _core.while_asleep
    monkeypatch.setattr(_core, "while_asleep", lambda n, work: asked.append(n) or real(n, work))
    check(sieve, random(5, 40), program=tailfuse.load(sieve, options=FALLBACK | {"threads": 2}))
    assert asked == [2]


def test_imports_memory_and_forks(sieve, python):
    save("plain.onnx", "(float[2] x) => (float[2] y) { y = Relu(x) }")
    text = "(int64[n] i) => (float[] y) { a = Gather(table, i) y = Cast<to=1>(a) }"
    save("large.onnx", text, table=np.ones((4096, 4096), np.int16))
    code = """
        import signal, sys
        tailfuse.InferenceSession("plain.onnx")
        print("onnxruntime" in sys.modules)
        options = {"fallback": "onnxruntime", "threads": 2}
        program, x = tailfuse.load("net.onnx", options=options), np.ones((500, 40), np.float32)
        expected = program(x)[0]
        print("onnx" in sys.modules)
        before = status("VmRSS")
        large = tailfuse.load("large.onnx", options=options)
        print(large([7]).sum(), round((status("VmRSS") - before) / (32 << 20)), flush=True)
        if not (child := os.fork()):
            signal.alarm(30)
            same = np.array_equal(program(x)[0], expected)
            del program
            os._exit(0 if same else 1)
        print(os.waitpid(child, 0)[1])
    """
    assert python(code).splitlines() == ["False", "False", "4096.0 1", "0"]
