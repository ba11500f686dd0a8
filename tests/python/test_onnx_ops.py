"""Forms of ops that ONNX's own tests leave out, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx_helpers import assert_near, in_onnxruntime, ops_of, random, save

import tailfuse


@pytest.fixture
def compare(tmp_path):
    def compare(body, x, opset=18, **constants):
        text = f"(float{list(x.shape)} x) => (float[] y) {{ {body} }}"
        path = save(tmp_path / "net.onnx", text, opset, **constants)
        assert_near(tailfuse.load(path)(x), in_onnxruntime(path, x), f"{text} {constants}")
        return path

    return compare


def windows(count):
    """Seeded geometries in 1-3D: an input's extents, the kernel, and the node's attributes."""
    generator = np.random.default_rng(count)
    for _ in range(count):
        rank = generator.integers(1, 4)
        kernel, strides = generator.integers(1, 5, (2, rank))
        pads = generator.integers(0, np.tile(kernel, 2))
        extents = generator.integers(7, 12, rank).tolist()
        text = f"kernel_shape={kernel.tolist()}, strides={strides.tolist()}, pads={pads.tolist()}"
        yield generator, extents, kernel.tolist(), strides, text


def test_convolutions(compare):
    for generator, extents, kernel, strides, text in windows(40):
        text += f", group=2, dilations={generator.integers(1, 3, len(kernel)).tolist()}"
        x, b = random(2, 4, *extents), random(6)
        compare(f"y = Conv<{text}>(x, w, b)", x, w=random(6, 2, *kernel), b=b)
        text += f", output_padding={generator.integers(0, strides).tolist()}"
        compare(f"y = ConvTranspose<{text}>(x, w, b)", x, w=random(4, 3, *kernel), b=b)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
def test_auto_pad(compare, op, auto_pad):
    text = f'{op}<kernel_shape=[4, 3], strides=[3, 2], auto_pad="{auto_pad}">'
    weights = {"w": random(2, 2, 4, 3)} if "Conv" in op else {}
    compare(f"y = {text}({', '.join(['x', *weights])})", random(1, 2, 9, 8), **weights)


@pytest.mark.parametrize("shape", [[7, 8], [9, 10], [10, 12]])
def test_output_shape_of_a_transposed_convolution(compare, shape):
    body = f"y = ConvTranspose<strides=[3, 3], output_shape={shape}>(x, w, b)"
    compare(body, random(1, 2, 3, 4), w=random(2, 3, 3, 2), b=random(3))


def test_pools(compare):
    for generator, extents, kernel, _, text in windows(60):
        x, ceil, counts = random(2, 3, *extents), *generator.integers(0, 2, 2)
        text += f", ceil_mode={ceil}"
        compare(f"y = AveragePool<{text}, count_include_pad={counts}>(x)", x, 19)
        text += f", dilations={generator.integers(1, 3, len(kernel)).tolist()}"
        compare(f"y = MaxPool<{text}>(x)", x, 19)
        compare(f"y = AveragePool<{text}>(x)", x, 19)
        compare(f"y = LpPool<{text}, p=3>(x)", x, 19)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("how", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_resize(compare, mode, how):
    node = f'Resize<mode="{mode}", coordinate_transformation_mode="{how}", nearest_mode="floor">'
    x = random(2, 3, 10, 13)
    for scales in ([2, 2], [4, 3], [1.5, 0.5], [0.7, 1.2]):
        compare(f'y = {node}(x, "", s)', x, s=np.float32([1, 1, *scales]))
    compare(f'y = {node}(x, "", "", s)', x, s=[2, 3, 17, 6])


def test_resize_keeps_an_infinity_local(tmp_path):
    text = '(float[1, 1, 32] x) => (float[] y) { y = Resize<mode="linear">(x, "", s) }'
    x = random(1, 1, 32)
    x[..., 8] = np.inf
    y = tailfuse.load(save(tmp_path / "net.onnx", text, s=np.float32([1, 1, 2])))(x)
    assert np.flatnonzero(~np.isfinite(y)).tolist() == [15, 16, 17, 18]


def test_nearest_resize_is_one_upsample(compare):
    path = compare('y = Resize(x, "", s)', random(1, 2, 5, 6), s=np.float32([1, 1, 2, 3]))
    assert ops_of(path) == {"upsample": 1}


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, 'y = Upsample<mode="linear", scales=[1.0, 1.0, 2.0, 1.5]>(x)'),
        (9, "y = Upsample(x, up)"),
        (10, "y = Resize(x, down)"),
        (10, 'y = Resize<mode="linear">(x, up)'),
        (9, "y = Slice<starts=[1, -4], ends=[99, -1], axes=[1, 3]>(x)"),
        (10, "y = Pad<pads=[0, 1, 2, -1, 1, 0, -2, 3], value=1.5>(x)"),
        (10, "y = Clip<min=-0.5>(x)"),
        (11, "y = Softmax(x)"),
        (12, "y = LogSoftmax<axis=2>(x)"),
        (11, "a, y = Split<axis=2, split=[1, 4]>(x)"),
        (11, "a = Unsqueeze<axes=[-1, 0]>(x) y = Squeeze<axes=[0]>(a)"),
        (12, "y = ReduceSum<axes=[1, -1], keepdims=0>(x)"),
        (7, "y = Dropout<ratio=0.5>(x)"),
        (7, "y = BatchNormalization<spatial=0>(x, wide, wide, wide, wide)"),
        (15, "y = BatchNormalization(x, c, c, far, c)"),
        (18, "y = GroupNormalization<num_groups=2>(x, two, two)"),
        (18, "y = Celu<alpha=-2.0>(x)"),
        (18, "y = LRN<size=3, alpha=0.5>(x)"),
        (18, "a = Cast<to=1>(x) y = CastLike(a, c)"),
        (18, "y = Gather<axis=3>(x, picks)"),
        (18, "a = Transpose<perm=[0, 1, 3, 2]>(x) y = MatMul(x, a)"),
        (18, "y = MatMul(left, x)"),
    ],
)
def test_form(compare, opset, body):
    constants = {
        "up": np.float32([1, 1, 2, 1.5]),
        "down": np.float32([1, 1, 0.6, 0.6]),
        "wide": np.abs(random(4, 5, 6)) + 1,
        "c": np.abs(random(4)) + 1,
        "far": random(4) * 100,
        "two": random(2),
        "picks": [[5, 0, 0], [-2, 1, 3]],
        "left": random(3, 5),
    }
    compare(body, random(2, 4, 5, 6), opset, **constants)


def test_batch_norm_far_from_zero(tmp_path):
    text = (
        "(float[2, 3, 50] x) => (float[] y) { y = BatchNormalization<epsilon=0.0>(x, w, b, m, v) }"
    )
    w, b, m, v = random(3), random(3, seed=1), np.float32([1e4, -3e4, 5e4]), np.float32([1, 2, 3])
    x = random(2, 3, 50) + m[:, None]
    y = tailfuse.load(save(tmp_path / "net.onnx", text, w=w, b=b, m=m, v=v))(x)
    assert_near(y, (x - m[:, None]) * (w / np.sqrt(v))[:, None] + b[:, None])


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_pads_longer_than_the_axis(tmp_path, mode):
    text = f'(float[3, 4] x) => (float[] y) {{ y = Pad<mode="{mode}">(x, p) }}'
    x = random(3, 4)
    y = tailfuse.load(save(tmp_path / "net.onnx", text, 19, p=[1, 9, 2, 5]))(x)
    np.testing.assert_array_equal(y, np.pad(x, [(1, 2), (9, 5)], mode))


def test_slices(compare):
    bounds = [-99, -3, 0, 2, 99]
    for start, end, step in itertools.product(bounds, bounds, [-2, 1, 3]):
        compare("y = Slice(x, s, e, a, t)", random(2, 7), s=[start], e=[end], a=[1], t=[step])


HALVES = "d = Div(x, root) e = Erf(d) g = Add(e, one)"
CUBIC = "p = Pow(x, three) q = Mul(p, k) r = Add(x, q) s = Mul(r, c) t = Tanh(s) g = Add(one, t)"
IN_TURN = f"o = Mul(k, x) p = Mul(x, o) q = Mul(x, p) {CUBIC[CUBIC.index('r =') :]}"
GROUPS = "r = Reshape(x, groups) n = InstanceNormalization(r, ones, zeros) s = Shape(x)"
SPREAD = (
    "m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) p = Pow(d, two) v = ReduceMean<axes=[{}]>(p) "
    "e = Add(v, k) s = Sqrt(e) n = Div(d, s) a = Mul(n, row) y = Add(a, row)"
)


@pytest.mark.parametrize(
    ("op", "body"),
    [
        ("silu", "s = Sigmoid(x) y = Mul(s, x)"),
        ("hardswish", "s = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, s)"),
        ("mish", "s = Softplus(x) t = Tanh(s) y = Mul(x, t)"),
        ("gelu", f"{HALVES} m = Mul(x, g) y = Mul(m, half)"),
        ("gelu", f"{HALVES} m = Mul(half, g) y = Mul(x, m)"),
        ("gelu", f"{HALVES} m = Mul(x, half) y = Mul(m, g)"),
        ("gelu_tanh", f"{CUBIC} m = Mul(half, x) y = Mul(m, g)"),
        ("gelu_tanh", f"{IN_TURN} m = Mul(half, g) y = Mul(x, m)"),
        ("group_norm", f"{GROUPS} b = Reshape(n, s) a = Mul(b, column) y = Add(a, column)"),
        ("layer_norm", SPREAD.format(-1)),
        (None, "n = Neg(x) s = Sigmoid(n) y = Mul(s, x)"),
        (None, "d = Div(x, two) e = Erf(d) g = Add(e, one) m = Mul(x, g) y = Mul(m, half)"),
        (None, f"{HALVES} m = Mul(x, g) y = Mul(m, three)"),
        (None, f"{GROUPS} b = Reshape(n, s) y = Mul(b, row)"),
        (None, SPREAD.format(-2)),
    ],
)
def test_spelled_out_op_is_one_op_and_a_look_alike_is_not(compare, op, body):
    numbers = {"half": 0.5, "one": 1, "two": 2, "three": 3, "root": 2**0.5, "k": 0.044715}
    numbers |= {"c": (2 / np.pi) ** 0.5, "ones": [1, 1], "zeros": [0, 0]}
    constants = {name: np.float32(value) for name, value in numbers.items()}
    constants |= {"groups": [0, 2, -1], "column": random(6, 1, 1), "row": random(6)}
    ops = ops_of(compare(body, 2 * random(2, 6, 5, 6), 17, **constants))
    assert ops == {op: 1} if op else len(ops) > 1
