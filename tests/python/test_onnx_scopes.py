"""A model's own functions, and the scopes of names in them and in branches."""

import numpy as np
import onnx
import pytest
from onnx_helpers import assert_near, function, model_from, random, save

import tailfuse
from tailfuse.onnx import scopes

X = random(2, 3, 4)
ACT = "Act <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"


def leaky(slope):
    return np.where(X > 0, X, X * slope)


def text_of(body, *functions):
    defined = (each if each.startswith("<") else function(each) for each in functions)
    return f"(float[n, 3, 4] x) => (float[] y) {{ {body} }} {' '.join(defined)}"


def branches(then, otherwise="() => (float[] r) { r = Neg(x) }", condition="yes"):
    return f"If<then_branch = t {then}, else_branch = e {otherwise}>({condition})"


@pytest.fixture
def run(tmp_path):
    def run(body, *functions, opset=18):
        constants = {"yes": True, "no": False, "k": np.float32(2)}
        path = save(tmp_path / "net.onnx", text_of(body, *functions), opset, **constants)
        return tailfuse.load(path)(X)

    return run


@pytest.mark.parametrize(
    ("call", "slope"),
    [
        ("Act", 0.5),
        ("Act<slope=0.25>", 0.25),
        ("Bare", 0.01),
        ("Passes", 0.5),
        ("Passes<s=3.0>", 3),
        ("Overrides", 2),
        ("Overrides<slope=4.0>", 4),
        ("Branches", 7),
        ("Branches<s=8.0>", 8),
        ("Unrelated<slope=9.0>", 0.5),
    ],
)
def test_an_attribute_is_the_calls_or_else_the_default(run, call, slope):
    inner = "() => (float[] r) { r = local.Act<slope: float = @s>(a) }"
    true, chosen = "c = Constant<value = bool {1}>()", branches(inner, inner, "c")
    functions = [
        ACT,
        "Bare <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }",
        "Passes <s> (a) => (b) { b = local.Act<slope: float = @s>(a) }",
        "Overrides <slope: float = 2.0> (a) => (b) { b = local.Act<slope: float = @slope>(a) }",
        f"Branches <s: float = 7.0> (a) => (b) {{ {true} b = {chosen} }}",
        "Unrelated <slope> (a) => (b) { b = local.Act(a) }",
    ]
    assert_near(run(f"y = local.{call}(x)", *functions), leaky(slope))


def test_defaults_of_every_kind(run):
    text = """
        All <by: tensor = float {3}, to: int = 1, perm: ints = [1, 0, 2], how: string = "tanh">
        (a) => (b) {
            c = Constant<value: tensor = @by>()
            d = Cast<to: int = @to>(c)
            e = Transpose<perm: ints = @perm>(a)
            f = Gelu<approximate: string = @how>(e)
            b = Mul(f, d)
        }"""
    gelu = X / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (X + 0.044715 * X**3)))
    assert_near(run("y = local.All(x)", function(text, 20), opset=20), 3 * gelu.swapaxes(0, 1))


@pytest.mark.parametrize("opset", [5, 13, 18])
def test_a_function_keeps_its_own_opset(run, opset):
    old = function("Old (a) => (b) { b = Softmax(a) }", 11)
    expected = np.exp(X) / np.exp(X).sum((1, 2), keepdims=True)
    assert_near(run("y = local.Old(x)", old, opset=opset), expected)


def test_overloads(tmp_path):
    halves, doubles = ACT, ACT.replace("0.5", "2.0")
    model = model_from(text_of("a = local.Act(x) b = local.Act(x) y = Sub(a, b)", halves, doubles))
    model.functions[1].overload = model.graph.node[1].overload = "steep"
    onnx.save(model, tmp_path / "net.onnx")
    assert_near(tailfuse.load(tmp_path / "net.onnx")(X), leaky(0.5) - leaky(2))


def test_inputs_and_outputs_that_a_call_leaves_out(run):
    bound = "Bound (x, low, high) => (y, x, z) { y = Clip(x, low, high) z = Tan(x) }"
    body = 'a = local.Bound(x) b, c = local.Bound(a, "", k) d = local.Bound(c, k) y = Sub(b, d)'
    assert_near(run(body, bound), np.minimum(X, 2) - np.maximum(X, 2))


def test_a_graph_that_is_passed_to_a_function_reads_the_callers_names(run):
    choose = """Choose <arm> (c, a) => (b) {
        k = Constant<value_float=100.0>()
        b = If<then_branch: graph = @arm, else_branch = e () => (float[] r) { r = Mul(a, k) }>(c)
    }"""
    arm = "t () => (float[] r) { r = Mul(x, k) }"
    assert_near(run(f"y = local.Choose<arm = {arm}>(yes, x)", choose), 2 * X)


OWN_K = "() => (float[] r) <float k = {10}> { r = Mul(x, k) }"
OUTER_K = "() => (float[] r) { r = Mul(x, k) }"
MADE_K = "() => (float[] r) { k = Add(k, x) r = Neg(k) }"
NESTED = f"() => (float[] r) <float k = {{5}}> {{ s = {branches(OWN_K)} r = Add(s, k) }}"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"t = {branches(OWN_K)} y = Add(t, k)", 10 * X + 2),
        (f"y = {branches(OWN_K, OUTER_K, 'no')}", 2 * X),
        (f"t = {branches(MADE_K)} y = Mul(t, k)", -2 * (X + 2)),
        (f"t = {branches(NESTED)} y = Add(t, k)", 10 * X + 7),
        (f"r = {branches(OWN_K)} s = {branches(OUTER_K)} y = Sub(r, s)", 8 * X),
        (f"y = {branches('() => (float[] x) <float[1] x = {3}> { }')}", [3]),
        (f"y = {branches('() => (float[] r) { unused = Tan(x) r = Abs(x) }')}", abs(X)),
    ],
    ids=range(7),
)
def test_a_name_means_its_innermost_definition(run, body, expected):
    assert_near(run(body), expected)


def test_a_setting_passes_through_a_branch(tmp_path):
    chosen = branches("() => (float[] r) { r = Abs(p) }", "() => (float[] r) { r = Neg(p) }", "c")
    text = f"(float[2] x, float p, bool c) => (float[] y) {{ e = {chosen} y = Pow(x, e) }}"
    program, x = tailfuse.load(save(tmp_path / "net.onnx", text)), np.float32([2, 4])
    assert_near(program(x, 2.0, True), x**2)
    assert_near(program(x, 2.0, False), x**-2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"t = {branches(OUTER_K)} y = Add(t, r)", "node y reads r, which nothing before it"),
        ("y = local.Leaks(x)", "node Leaks/b reads k, which nothing before it"),
        ("y = Neg(x) y = Abs(x)", "y is defined twice"),
        ("y = local.Act(x, x)", "more inputs or outputs than function Act"),
        ("y = local.Again(x)", "functions call themselves"),
        ("y = local.Twice8(x)", "more than 500 nodes"),
    ],
    ids=range(6),
)
def test_refusals(run, monkeypatch, body, message):
    monkeypatch.setattr(scopes, "_MOST_NODES", 500)
    functions = [ACT, "Leaks (a) => (b) { b = Mul(a, k) }", "Twice0 (a) => (b) { b = Neg(a) }"]
    functions.append("Again (a) => (b) { b = local.Again(a) }")
    for i in range(8):
        half = f"local.Twice{i}"
        functions.append(f"Twice{i + 1} (a) => (b) {{ c = {half}(a) b = {half}(c) }}")
    with pytest.raises(tailfuse.Error, match=message):
        run(body, *functions)
