"""Every snippet and command in the README, CONTRIBUTING.md and docs/ works as written.

Benchmarks are only parsed and `make` targets only looked up, as other tests and CI run those.
"""

import functools
import os
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from helpers import ROOT

import tailfuse
from tailfuse import _core, cli

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)


def kind_of(page, language, text):
    if language in ("cpp", "cmake") or (language, page.name) == ("python", "CONTRIBUTING.md"):
        return "excerpt"
    if "hf_hub_download" in text:  # A long test runs the example that it is from.
        return "excerpt"
    return "graph" if not language and text.startswith("tfg ") else language


BLOCKS = [
    (page, kind_of(page, language, text), textwrap.dedent(text))
    for page in PAGES
    for language, text in FENCE.findall(page.read_text())
]


def blocks(kind):
    return [pytest.param(text, id=page.name) for page, own, text in BLOCKS if own == kind]


def test_every_block_is_of_a_kind_that_is_checked():
    assert {kind for _, kind, _ in BLOCKS} == {"excerpt", "graph", "python", "sh"}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A folder with the files that the pages take for granted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("examples").symlink_to(ROOT / "examples")
    x, w = np.ones((2, 3), np.float32), np.ones((4, 3), np.float32)
    Path("net.tfg").write_text(
        "x = input f32[2, 3]\nw = param f32[4, 3]\ny = linear(x, w)\nreturn y"
    )
    np.save("image.npy", x)
    safetensors.numpy.save_file({"w": w}, "weights.safetensors")
    network = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        net (float[batch, 3] x) => (float[batch, 4] y) { y = Gemm<transB = 1>(x, w) }""")
    network.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    onnx.save(network, "net.onnx")


@pytest.mark.parametrize("snippet", blocks("python"))
def test_python_snippet_runs(snippet, workspace, capsys):
    is_fragment = "import " not in snippet
    exec(
        snippet, {"torch": torch, "tailfuse": tailfuse, "model": torch.tanh} if is_fragment else {}
    )
    assert "explain(" not in snippet or "stage 1" in capsys.readouterr().out


@pytest.mark.parametrize("text", blocks("graph"))
def test_graph_has_the_shape_it_reads_as(text):
    graph = _core.Graph.parse(text.encode(), "docs")
    assert graph.shape(graph.output_ids()[0]) in ([128, 64, 64, 64], [128, 64, 63, 63], [1, 64])


def without_layout(code):
    return " ".join(code.replace("\\\n", "\n").split())


@functools.cache
def sources():
    files = (p for top in ("examples", "python", "src", "tests") for p in (ROOT / top).rglob("*"))
    return [
        without_layout(p.read_text()) for p in files if p.suffix in (".cpp", ".h", ".py", ".txt")
    ]


@pytest.mark.parametrize("excerpt", blocks("excerpt"))
def test_excerpt_is_from_code_that_is_built_and_tested(excerpt):
    assert any(without_layout(excerpt) in source for source in sources())


def check_make(words):
    makefile = (ROOT / "Makefile").read_text()
    for word in words:
        name, is_variable, _ = word.partition("=")
        assert re.search(rf"\$\({name}\)" if is_variable else rf"^{name}:", makefile, re.M), word


def check_pip(words):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert words[0] == "install"
    for wanted in re.findall(r"\[(.*?)\]", " ".join(words)):
        assert set(wanted.split(",")) <= set(extras)


@pytest.mark.parametrize("script", blocks("sh"))
def test_commands_run(script, workspace):
    # Building the library takes minutes, so `make test-install`'s build stands in for it.
    script = script.replace("cmake -S . ", f"cmake -S '{ROOT}' ")
    script = script.replace("cmake --build build/lib -j", "test -f build/lib/Makefile")
    script = script.replace(
        "cmake --install build/lib", f"cmake --install '{ROOT}/build/release' --component library"
    )
    for line in script.replace("\\\n", "").splitlines():
        match shlex.split(line, comments=True):
            case ["make", *words]:
                check_make(words)
            case ["pip", *words]:
                check_pip(words)
            case ["tailfuse", "bench", *words]:
                cli._parse(["bench", *words])
            case _:
                done = subprocess.run(["bash", "-ec", line], capture_output=True, text=True)
                assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"


def check_synopsis(words, capsys):
    """The commands and options of a synopsis such as `records show|verify FILE [-o FILE]` exist."""
    verbs = words[1].split("\\|") if words[0] == "records" and words[1:] else [""]
    for verb in verbs:
        with pytest.raises(SystemExit) as ended:
            cli.main([words[0], *verb.split(), "--help"])
        assert ended.value.code == 0, words
        known = re.findall(r"-[-\w]+", capsys.readouterr().out)
        assert set(re.findall(r"[ \[](-[-\w]+)", " ".join(words))) <= set(known), words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_files_and_links_in_the_prose_exist(page, capsys):
    prose = FENCE.sub("", page.read_text())
    for code in re.findall(r"`([^`]+)`", prose):
        match code.split():
            case ["make", *_]:
                check_make(shlex.split(code)[1:])
            case ["pip", *words] if words:
                check_pip(words)
            case ["tailfuse", *words] if words:
                check_synopsis(words, capsys)
            case [path] if re.fullmatch(r"(bench|docs|examples|python|src|tests)/[\w/.]+", path):
                assert (ROOT / path).exists(), path
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in titles]
