"""ONNX models whose shapes change from call to call, loaded and converted."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from onnx_helpers import assert_near, export, in_onnxruntime, random, save
from torch import nn

import tailfuse
from tailfuse import _core
from tailfuse.cli import main

PICTURE = "(float[n, 4, h, w] x) => (float[] y)"
SHAPES = [(2, 4, 8, 12), (1, 4, 9, 7), (3, 4, 4, 4), (5, 4, 13, 22), (1, 4, 12, 12)]
CONSTANTS = {
    "k": random(4, 4, 3, 3) / 6,
    "table": random(1, 1, 1, 64),
    "doubling": np.float32([1, 1, 2, 3]),
    "two": np.float32(2),
    **{name: np.int64([i]) for i, name in enumerate(["c0", "c1", "c2", "c3"])},
    "last": np.int64([-1]),
    "end": np.int64([2**63 - 1]),
    "ends": np.int64([0, 1, 1, 2, 0, 0, 2, 1]),
}
WIDTH = "s = Shape(x) width = Gather(s, c3) batch = Gather(s, c0)"
OPEN = [
    'y = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(x, k)',
    "y = ConvTranspose<strides=[2, 3], pads=[1, 0, 0, 1]>(x, k)",
    "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, pads=[1, 1, 1, 1]>(x)",
    'y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_LOWER">(x)',
    "g = GlobalAveragePool(x) y = Mul(x, g)",
    "t = Transpose<perm=[0, 1, 3, 2]>(x) p = MatMul(x, t) y = Softmax(p)",
    "y = Flatten<axis=2>(x)",
    "y = Slice(x, c1, last, c3)",
    "y = Slice(x, c1, end, c2, c2)",
    "y = Gather<axis=3>(x, last)",
    'y = Pad<mode="reflect">(x, ends)',
    'y = Resize<mode="nearest">(x, , doubling)',
    'y = Resize<mode="linear">(x, , doubling)',
    'y = Resize<mode="cubic", coordinate_transformation_mode="asymmetric">(x, , doubling)',
    f"{WIDTH} to = Concat<axis=0>(batch, last, width) y = Reshape(x, to)",
    f"{WIDTH} cut = Slice(table, c0, width, c3) y = Add(x, cut)",
    f"{WIDTH} half = Div(width, c2) y = Slice(x, half, width, c3)",
    f"{WIDTH} z = ConstantOfShape(s) y = Concat<axis=3>(z, x)",
    f"{WIDTH} to = Concat<axis=0>(batch, c1, c1, c1) y = Expand(table, to)",
    f"{WIDTH} to = Concat<axis=0>(c1, c1, batch, c2) y = Tile(x, to)",
    f"{WIDTH} e = Equal(s, last) to = Where(e, c1, s) m = ReduceMean(x, c3) y = Expand(m, to)",
    f"{WIDTH} f = Cast<to=1>(width) d = Mul(f, two) r = Floor(d) i = Cast<to=7>(r)"
    " lead = Slice(s, c0, c3) to = Concat<axis=0>(lead, i) y = Resize(x, , , to)",
    f"{WIDTH} f = Cast<to=1>(width) y = Div(x, f)",
    f"{WIDTH} cut = Slice(table, c0, width, c3) wave = Sin(cut) y = Add(x, wave)",
    f"{WIDTH} z = ConstantOfShape(width) e = Equal(z, z) f = Cast<to=1>(e) y = Add(x, f)",
]
# Their structure depends on the width, whose values they need.
SPECIAL = [
    f"{WIDTH} f = Cast<to=11>(width) r = Sqrt(f) d = Cast<to=1>(r) y = Div(x, d)",
    f"{WIDTH} f = Cast<to=1>(width) r = Sqrt(f) to = Cast<to=7>(r) y = Slice(x, c0, to, c3)",
]


def model(folder, body, head=PICTURE):
    return save(folder / "net.onnx", f"{head} {{ {body} }}", **CONSTANTS)


@pytest.mark.parametrize("body", OPEN)
def test_one_translation_serves_all_shapes_and_converts(body, tmp_path, onnx_translations):
    path = model(tmp_path, body)
    assert main(["convert", str(path), str(tmp_path / "net.tfg")]) == 0
    loaded, converted = tailfuse.load(path), tailfuse.load(tmp_path / "net.tfg")
    for shape in SHAPES:
        x = random(*shape)
        assert_near(loaded(x), in_onnxruntime(path, x), str(shape))
        assert_near(converted(x), in_onnxruntime(path, x), str(shape))
    assert len(onnx_translations) == 1


@pytest.mark.parametrize("body", SPECIAL)
def test_a_structure_that_depends_on_a_size_has_a_variant_for_each(
    body, tmp_path, onnx_translations, capsys
):
    path = model(tmp_path, body)
    program = tailfuse.load(path)
    for shape in SHAPES:
        assert_near(program(x := random(*shape)), in_onnxruntime(path, x))
    assert len(onnx_translations) == len({shape[3] for shape in SHAPES})
    assert main(["convert", str(path), str(tmp_path / "net.tfg")]) == 1
    assert capsys.readouterr().err.endswith("depends on their sizes: add --dim w=N\n")
    assert main(["convert", str(path), str(tmp_path / "net.tfg"), "--dim", "w=7"]) == 0
    assert tailfuse.load(tmp_path / "net.tfg").inputs[0].shape == ("n", 4, "h", 7)


def test_variants_share_their_packed_weights(tmp_path):
    body = f"{WIDTH} f = Cast<to=1>(width) p = MatMul(x, big) y = Div(p, f)".replace("c3", "c0")
    path = save(
        tmp_path / "net.onnx",
        f"(float[n, 512] x) => (float[] y) {{ {body} }}",
        big=random(512, 512),
        **CONSTANTS,
    )
    program = tailfuse.load(path, options={"rewrites": {"stream_weights": False}})
    program(random(20, 512))
    before = _core.memory_use().in_use
    for rows in range(21, 27):
        program(random(rows, 512))
    assert _core.memory_use().in_use == before


def test_dimensions_of_one_name_may_differ(tmp_path, onnx_translations):
    path = model(
        tmp_path, "y = Concat<axis=0>(x, z)", "(float[n, 2] x, float[n, 2] z) => (float[] y)"
    )
    program = tailfuse.load(path)
    for rows in ((2, 2), (2, 3), (4, 4), (5, 1), (0, 2)):
        parts = [random(n, 2) for n in rows]
        np.testing.assert_array_equal(program(*parts), np.concatenate(parts))
    assert len(onnx_translations) == 3


UNET = "p = MaxPool<kernel_shape=[2, 3], strides=[2, 3]>(x) u = Resize(p, , doubling) y = Add(x, u)"


def test_a_size_that_breaks_the_model_names_the_input_and_the_axis(tmp_path):
    path = model(tmp_path, UNET)
    assert main(["convert", str(path), str(tmp_path / "net.tfg")]) == 0
    for program in (tailfuse.load(path), tailfuse.load(tmp_path / "net.tfg")):
        program(random(1, 4, 4, 6))
        with pytest.raises(tailfuse.Error, match="input x has 7 on axis 3"):
            program(random(1, 4, 4, 7))
        with pytest.raises(tailfuse.Error, match=r"input x has shape .*axis 1 must be 4"):
            program(random(1, 3, 4, 6))
        assert_near(program(x := random(2, 4, 6, 9)), in_onnxruntime(path, x))


def test_a_converted_graph_keeps_its_dimensions_everywhere(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = model(tmp_path, "y = Conv(x, k)")
    assert main(["convert", "net.onnx", "net.tfg"]) == 0
    assert "output y: f32[n, 4, h - 2, w - 2]" in capsys.readouterr().out
    assert (
        (tmp_path / "net.tfg")
        .read_text()
        .startswith('tfg 2\nweights "net.safetensors"\ndim n = 1\n')
    )
    program = pickle.loads(pickle.dumps(tailfuse.load("net.tfg")))
    assert program.outputs[0].shape == ("n", 4, "h - 2", "w - 2")
    np.save("x.npy", x := random(3, 4, 5, 6))
    assert main(["run", "net.tfg", "x.npy", "-o", "y.npy"]) == 0
    for y in (program(x), np.load("y.npy")):
        assert_near(y, in_onnxruntime(path, x))
    assert main(["explain", "net.tfg", "--batch", "3", "--dim", "h=5", "--dim", "w=6"]) == 0
    assert "over [3, 4, 3, 4]" in capsys.readouterr().out
    assert main(["convert", "net.onnx", "net.tfg", "--batch=2", "--dim=h=5", "--dim=w=6"]) == 0
    assert (tmp_path / "net.tfg").read_text().startswith("tfg 1\n")


def test_settings_come_from_flags(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    branches = """then_branch=a () => (float[] r) { r = Relu(x) },
        else_branch=b () => (float[] r) { r = Resize(x, , scales) }"""
    head = "(float[n, 4, 2, 2] x, int64 rate, float[4] scales) => (float[] y)"
    model(tmp_path, f"fast = Greater(rate, c1) y = If<{branches}>(fast)", head)
    flags = ["--set", "rate=1", "--set", "scales=1,1,2,2"]
    assert main(["convert", "net.onnx", "net.tfg", *flags]) == 0
    x = random(3, 4, 2, 2)
    np.testing.assert_array_equal(tailfuse.load("net.tfg")(x), x.repeat(2, 2).repeat(2, 3))
    assert main(["explain", "net.onnx", "--set", "rate=2", *flags[2:]]) == 0
    assert "relu(x)" in capsys.readouterr().out
    assert main(["bench", "net.onnx", *flags, "--trials=2", "--against=onnxruntime"]) == 0
    assert "failed" not in capsys.readouterr().out
    for more, cause in (
        ([], "add --set rate=VALUE --set scales=VALUE"),
        (["--set", "sr=1"], "no setting is named sr; it has rate, scales"),
        (["--set", "rate=0.5", *flags[2:]], "input rate has dtype float64 but must be int64"),
    ):
        assert main(["explain", "net.onnx", *more]) == 1
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize("command", ["explain", "profile", "bench"])
def test_a_python_file_takes_no_sizes_by_name(command, tmp_path, capsys):
    (path := tmp_path / "model.py").write_text("")
    assert main([command, str(path), "--dim", "n=3"]) == 1
    assert "model.py: a .py file has no symbolic dimensions" in capsys.readouterr().err


class Reader(nn.Module):
    """With a value that skips the loops, and states that come out."""

    def __init__(self):
        super().__init__()
        self.front = nn.Conv1d(4, 6, 3, padding=1)
        self.lstm = nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        rows = self.front(x).relu().transpose(1, 2)
        y, (h, c) = self.lstm(rows)
        return y + rows + (h * c).sum(0).repeat(1, 2)[:, None]


@pytest.mark.filterwarnings("ignore")
def test_recurrent_layers_take_any_length_without_new_translations(tmp_path, onnx_translations):
    path = export(Reader(), torch.zeros(2, 4, 8), tmp_path / "net.onnx", dynamo=False, axes=(0, 2))
    program = tailfuse.load(path)
    program(random(2, 4, 21))
    before = len(onnx_translations)
    for shape in ((3, 4, 2), (2, 4, 16), (5, 4, 39), (2, 4, 5000)):
        assert_near(program(x := random(*shape)), in_onnxruntime(path, x))
    assert len(onnx_translations) == before
    assert program.explain().count("a loop, whose last stretch") == 4
    assert any("LSTM" in "".join(row.names) for row in program.profile(x[..., :20]).rows)
    for shape in ((1, 4, 7), (2, 4, 1)):
        x, out = random(*shape), np.empty((shape[0], shape[2], 6), np.float32)
        assert program(x, out=out) is out
        assert_near(out, in_onnxruntime(path, x))
    assert program(random(0, 4, 9)).shape == (0, 9, 6)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("layout", [0, 1])
def test_a_loop_gives_what_the_unrolled_layer_does(direction, layout, tmp_path):
    ways = 1 + (direction == "bidirectional")
    sizes = {"w": (12, 5), "r": (12, 3), "b": (24,), "p": (9,)}
    weights = {name: random(ways, *shape) for name, shape in sizes.items()}
    x, h, c = (random(*shape) for shape in ((23, 2, 5), (ways, 2, 3), (ways, 2, 3)))
    x, h, c = (each.swapaxes(0, layout) for each in (x, h, c))
    attributes = f'direction="{direction}", layout={layout}, hidden_size=3'

    def results(dims):
        ports = f"float{dims} x, float{list(h.shape)} h, float{list(c.shape)} c"
        body = f"y, last_h, last_c = LSTM<{attributes}>(x, w, r, b, , h, c, p)"
        text = f"({ports}) => (float[] y, float[] last_h, float[] last_c) {{ {body} }}"
        program = tailfuse.load(save(tmp_path / "net.onnx", text, **weights))
        return program(x, h, c), "a loop" in program.explain()

    (got, loops), (expected, loops_too) = results("[m, n, 5]"), results(list(x.shape))
    assert (loops, loops_too) == (True, False)
    for pair in zip(got, expected, strict=True):
        assert_near(*pair)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(4, 32, 3, 2, 1), nn.GroupNorm(4, 32), nn.GELU())
        self.middle = nn.Conv2d(32, 32, 3, padding=1)
        self.scores = nn.Linear(32, 32)

    def forward(self, x):
        y = nn.functional.interpolate(self.middle(self.down(x)), scale_factor=2.0, mode="bilinear")
        rows = y.flatten(2).transpose(1, 2)
        mixed = (self.scores(rows[:, :4]) @ rows.transpose(1, 2) / 32).softmax(-1) @ rows
        return mixed.reshape(x.shape[0], -1)


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_export_serves_eight_threads_with_the_bits_of_one(dynamo, tmp_path, onnx_translations):
    path = export(
        Blocks(), torch.zeros(2, 4, 8, 12), tmp_path / "net.onnx", dynamo=dynamo, axes=(0, 2, 3)
    )
    inputs = [random(1 + i % 3, 4, 5 + i, 30 - i % 7) for i in range(24)]
    shared = tailfuse.load(path)
    assert_near(shared(inputs[0]), in_onnxruntime(path, inputs[0]))
    with ThreadPoolExecutor(8) as servers:
        results = list(servers.map(shared, inputs))
    assert len(onnx_translations) == 1
    for x, y in zip(inputs[::3], results[::3], strict=True):
        np.testing.assert_array_equal(y, tailfuse.load(path)(x))
