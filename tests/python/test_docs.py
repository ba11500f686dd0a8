"""The snippets in the README and under docs/ work as written."""

import re

import pytest
from helpers import ROOT

from tailfuse import _core


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    return [text for kind, text in found if kind == language]


@pytest.mark.parametrize("page", ["README.md", "docs/pytorch.md", "docs/usage.md"])
def test_python_snippet_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (snippet,) = blocks(page, "python")
    exec(snippet, {})
    assert "stage 1" in capsys.readouterr().out


def test_example_graph_has_the_shape_it_reads_as():
    text = blocks("docs/graph-format.md", "")[0]
    graph = _core.Graph.parse(text.encode(), "docs")
    assert graph.shape(graph.output_ids()[0]) == [128, 64, 64, 64]
