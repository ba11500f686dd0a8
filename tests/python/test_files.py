"""Stored weights that were saved again, and which files a command may replace."""

import json
import os
import stat
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import tailfuse
from tailfuse import _files
from tailfuse.cli import main

X, W, B = (np.random.default_rng(0).random(each, "f4") for each in [(2, 3), (4, 3), (4,)])
CONVERT = "convert net.onnx net.tfg"
RUN = "run net.tfg x.npy -o"
# As the first release wrote it, beside weights without metadata.
FIRST_RELEASE = """tfg 1
weights "net.safetensors"
x = input f32[2, 3]
w = param f32[4, 3] @ 136
b = param f32[4] @ 120
y = linear(x, w, b)
return y
"""


def save_model(w=W, external=None):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        net (float[2, 3] x) => (float[2, 4] y) { y = Gemm<transB = 1>(x, w, b) }""")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (w, B), "wb"))
    if external:
        weight = model.graph.initializer[0]
        offset = Path(external).read_bytes().index(weight.raw_data)
        onnx.external_data_helper.set_external_data(weight, external, offset, w.nbytes)
        weight.ClearField("raw_data")
    Path("net.onnx").write_bytes(model.SerializeToString())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model()
    np.save("x.npy", X)


@pytest.fixture(params=["today's", "the first release's"])
def converted(request):
    if request.param == "today's":
        command(CONVERT)
    else:
        Path("net.tfg").write_text(FIRST_RELEASE)
        save({"w": W, "b": B})


def command(line):
    assert main(line.split()) == 0


def save(tensors, name="net.safetensors", **metadata):
    safetensors.numpy.save_file(tensors, name, metadata or None)


def metadata(name="net.safetensors"):
    with safetensors.safe_open(name, "numpy") as file:
        return file.metadata() or {}


def assert_computes(w, graph="net.tfg"):
    np.testing.assert_allclose(tailfuse.load(graph)(X), X @ w.T + B, rtol=1e-5)


def assert_refused(line, message, capsys):
    def state():
        return {x: (x.read_bytes(), x.lstat().st_ino) for x in Path().iterdir() if x.is_file()}

    before = state()
    assert main(line.split()) == 1
    assert message in capsys.readouterr().err
    assert state() == before


def test_weights_that_were_saved_again_are_found_by_name(converted):
    assert_computes(W)
    save({"w": 2 * W, "b": B}, format="pt", note='é "{')
    assert_computes(2 * W)
    save({"w": W, "b": B, "a": W, "step": np.array(3), "é": np.ones(3, "f2")})
    assert_computes(W)
    header = {
        "odd": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "w": {"dtype": "F32", "shape": [4, 3], "data_offsets": [1, 49]},
        "b": {"dtype": "F32", "shape": [4], "data_offsets": [49, 65]},
    }
    text = json.dumps(header, indent=1).encode()
    data = struct.pack("<Q", len(text)) + text + b"?" + W.tobytes() + B.tobytes()
    Path("net.safetensors").write_bytes(data)
    assert_computes(W)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"w": W}, "has no tensor named b"),
        ({"v": W, "b": B}, "has no tensor named w"),
        ({"v": W, "a": B}, "has no tensor named w"),
        ({"w": W.astype("f2"), "b": B}, "w has type F16, but the graph expects F32"),
        ({"w": W.view("i4"), "b": B}, "w has type I32, but the graph expects F32"),
        ({"w": W.reshape(3, 4), "b": B}, "w has shape [3, 4], but the graph expects [4, 3]"),
        ({"w": W.ravel(), "b": B}, "w has shape [12], but the graph expects [4, 3]"),
    ],
)
def test_a_changed_tensor_is_named(converted, tensors, message, capsys):
    save(tensors, **metadata())
    assert_refused(f"{RUN} y.npy", f"net.safetensors: {message}", capsys)


def test_no_damage_to_a_header_changes_the_result(converted):
    data = (path := Path("net.safetensors")).read_bytes()
    refused = set()
    for at in range(len(data) - W.nbytes - B.nbytes):
        head, rest = data[:at], data[at + 1 :]
        for damaged in (
            head,
            head + rest,
            head + bytes([data[at] ^ 1]) + rest,
            data[: at + 1] + data[at:],
        ):
            path.write_bytes(damaged)
            try:
                assert_computes(W)
            except tailfuse.Error as error:
                refused.add(str(error).partition(": ")[0])
    assert refused == {"net.safetensors"}


def write_by_hand(file, w=W, shape_of_b="4"):
    at = Path(file).read_bytes().index
    Path("hand.tfg").write_text(
        f'weights "{file}"\nx = input f32[2, 3]\nw = param f32[4, 3] @ {at(w.tobytes())}\n'
        f"b = param f32[{shape_of_b}] @ {at(B.tobytes())}\n"
        "p = linear(x, w)\ny = add(p, b)\nreturn y"
    )


@pytest.mark.parametrize(
    "tensors",
    [
        {"layer/weight:0": W, "layer/bias:0": B},
        {"query, key": np.concatenate([-W, W]), "b": B},
        {"part 1": W[:1], "part 2": W[1:], "b": B},
        {"all": np.concatenate([W.ravel(), B])},
        {"w": W.reshape(4, 3, 1, 1), "b": B},
    ],
)
def test_a_graph_written_by_hand_goes_by_its_offsets_while_they_hold(tensors):
    save(tensors)
    write_by_hand("net.safetensors", shape_of_b="1, 4")
    assert_computes(W, "hand.tfg")
    save(tensors, format="pt")
    with pytest.raises(tailfuse.Error, match=r"has no tensor named w|w has shape"):
        tailfuse.load("hand.tfg")


def test_the_contents_of_a_file_count_for_more_than_its_name():
    np.save("all.npy", np.concatenate([W.ravel(), B]))
    Path("raw.safetensors").write_bytes(B.tobytes() + W.tobytes())
    save({"w": W, "b": B}, "named.bin")
    for file in ("all.npy", "raw.safetensors", "named.bin"):
        write_by_hand(file)
        assert_computes(W, "hand.tfg")
    save({"w": W, "b": B}, "named.bin", format="pt")
    assert_computes(W, "hand.tfg")


def test_an_error_names_a_folder_that_is_not_utf8(converted):
    (odd := Path(os.fsdecode(b"\xff"))).mkdir()
    Path("net.tfg").rename(odd / "net.tfg")
    (odd / "net.safetensors").touch()
    with pytest.raises(tailfuse.Error, match=r"\\xff/net.safetensors: is too short"):
        tailfuse.load(odd / "net.tfg")


def test_convert_replaces_its_own_output(converted):
    command(CONVERT)
    save_model(2 * W)
    command(CONVERT)
    assert_computes(2 * W)


def test_convert_keeps_weights_that_were_tuned_since(converted, capsys):
    save({"w": 2 * W, "b": B}, **metadata())
    assert_refused(CONVERT, "net.safetensors: exists, and is not as `tailfuse convert`", capsys)
    command(f"{CONVERT} --force")
    assert_computes(W)


@pytest.mark.parametrize("tensors", [{"encoder.weight": W}, {"w": W, "b": B}, None])
@pytest.mark.parametrize("line", [CONVERT, "run net.onnx x.npy -o net.safetensors"])
def test_a_checkpoint_is_kept(line, tensors, capsys):
    Path("net.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    if tensors:
        save(tensors)
    assert_refused(line, "add --force", capsys)
    command(f"{line} --force")
    command(line)


def test_convert_keeps_a_graph_that_was_edited(converted, capsys):
    Path("net.tfg").write_text(Path("net.tfg").read_text() + "# Mine.\n")
    assert_refused(CONVERT, "net.tfg: exists, and is not as `tailfuse convert` left it", capsys)


def test_the_weights_of_another_graph_are_kept(capsys):
    command(CONVERT)
    Path("other.safetensors").symlink_to("net.safetensors")
    assert_refused("convert net.onnx other.tfg", "other.safetensors: exists", capsys)
    assert_refused("run net.onnx x.npy -o net.safetensors", "net.safetensors: exists", capsys)


def test_run_replaces_its_own_results(converted):
    command(f"{RUN} y.safetensors")
    save(safetensors.numpy.load_file("y.safetensors"), "y.safetensors")  # As the first release did.
    command(f"{RUN} y.safetensors")
    np.save("x.npy", 0 * X)
    command(f"{RUN} y.safetensors")
    np.testing.assert_array_equal(safetensors.numpy.load_file("y.safetensors")["y"], [B, B])


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("line", "needed"),
    [
        (RUN, "x.npy"),
        (RUN, "net.safetensors"),
        ("run net.onnx x=x.npy -o", "net.safetensors"),
        ("run next.tfg y.safetensors -o", "y.safetensors"),
    ],
)
def test_run_keeps_what_it_reads(line, needed, link, capsys):
    command(CONVERT)
    command(f"{RUN} y.safetensors")
    save_model(external="net.safetensors")
    Path("next.tfg").write_text("y = input f32[2, 4]\nz = neg(y)\nreturn z")
    target = f"link-to-{needed}" if link else needed
    if link:
        link(needed, target)
    assert_refused(f"{line} {target}", f"{target}: this command reads that file", capsys)
    command(f"{line} {target} --force")


def test_convert_keeps_what_it_reads(capsys):
    command(CONVERT)
    save_model(external="net.safetensors")
    assert_refused(CONVERT, "net.safetensors: this command reads that file", capsys)
    Path("link.tfg").symlink_to("net.onnx")
    assert_refused("convert net.onnx link.tfg", "reads that file, as net.onnx", capsys)
    Path("loop.safetensors").symlink_to("loop.tfg")
    assert_refused("convert net.onnx loop.tfg --force", "they are the same file", capsys)


def test_a_report_replaces_no_input_and_no_file_that_was_not_named(converted, capsys):
    Path("run.json").write_bytes((Path(__file__).parents[2] / "bench/headline.json").read_bytes())
    for name, source in (("run.html", "run.json"), ("w.html", "net.safetensors")):
        Path(name).symlink_to(source)
    assert_refused("records report run.json -o run.html", "reads that file", capsys)
    assert_refused("bench net.tfg --report w.html", "reads that file", capsys)
    assert_refused("bench net.tfg --record run.json --report run.html", "the same file", capsys)
    Path("report.html").write_text("<h1>Mine</h1>")
    assert_refused("records report run.json", "report.html: exists, and is not a report", capsys)
    command("records report run.json -o report.html")
    command("records report run.json")


@pytest.mark.parametrize(
    ("line", "modes"),
    [
        (CONVERT, {"net.tfg": 0o664, "net.safetensors": 0o400}),
        ("run net.onnx x.npy -o y.npy", {"y.npy": 0o600}),
        ("run net.onnx x.npy -o y.safetensors", {"y.safetensors": 0o640}),
    ],
)
def test_a_replaced_file_keeps_its_permissions(line, modes):
    command(line)
    for name, mode in modes.items():
        assert Path(name).stat().st_mode == Path("x.npy").stat().st_mode
        Path(name).chmod(mode)
    command(line)
    assert {name: stat.S_IMODE(Path(name).stat().st_mode) for name in modes} == modes


def test_a_draft_is_private_until_it_takes_the_owner_and_the_mode():
    (path := Path("old.txt")).touch(0o640)
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    os.utime(path, (0, 0))
    mode = path.stat().st_mode
    with _files.replacing(path) as draft:
        assert stat.S_IMODE(draft.stat().st_mode) == 0o600
    status = path.stat()
    assert (status.st_uid, status.st_gid, status.st_mode) == (*owner, mode)
    assert status.st_mtime > 0


def test_commands_work_in_an_ascii_locale():
    plain = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    for line in (
        "convert net.onnx né.tfg",
        "convert net.onnx né.tfg",
        "explain né.tfg",
        "run né.tfg x.npy -o né.npy",
        "bench né.tfg --trials 2 --record né.json",
        "records show né.json",
    ):
        words = [sys.executable, "-m", "tailfuse", *line.split()]
        done = subprocess.run(words, env=os.environ | plain, capture_output=True)
        assert done.returncode == 0, done.stderr
        assert done.stdout.isascii()
    assert_computes(W, "né.tfg")
