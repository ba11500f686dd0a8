"""What a terminal, a report and a chart show of a record."""

import html.parser
import io
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import ROOT
from made_up_records import edit, record, records

from tailfuse.cli import main

HOSTILE = "</td></svg><script>alert(1)</script>$\\frac$[red]\x1b[2J\u202e\n"


def test_show(bundle, capsys):
    shown = records(capsys, "show", "good.json")
    for fact in ("mean 1.000 ms", "0.9931 to 1.007 ms", "fp32[128, 8, 256, 256]", "Made-up CPU"):
        assert fact in shown
    assert "incorrect_numerical: wrong" in shown


@pytest.mark.parametrize(("encoding", "shown"), [("ascii", r"\xe9\u4e2d"), ("latin-1", r"é\u4e2d")])
@pytest.mark.parametrize("verb", ["show", "verify", "compare", "report"])
def test_a_terminal_gets_escapes_for_what_it_lacks(bundle, monkeypatch, verb, encoding, shown):
    record("é中.json", product="CPU é中")
    monkeypatch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding))
    assert main(["records", verb, "é中.json", *["-o", "é中.svg"] * (verb == "report")]) == 0
    assert shown in stream.buffer.getvalue().decode(encoding)


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_one_page_with_the_published_figures_apart(bundle, capsys):
    records(capsys, "report", "good.json")
    shown = Page("report.html")
    assert shown.tags.count("svg") == 2
    assert all(link.startswith("#") for link in shown.links)
    ours, _, context = shown.text.partition("For context only")
    for fact in ("3.00x (2.77 to 3.23)", "over eager", "1e-05", "Made-up CPU", "GFLOP/s"):
        assert fact in ours
    assert "over openvino" not in ours
    assert ("H100" in ours, "H100 PCIe14.70" in context) == (False, True)


def test_text_from_a_record_stays_text(bundle, capsys):
    data = record("hostile.json", product=HOSTILE)
    for entry in data["runs"][1:]:
        entry["run"]["metadata"] |= {"title": HOSTILE, "description": HOSTILE}
        entry["run"]["metadata"]["labels"] = dict.fromkeys(("contender", "problem"), HOSTILE)
    Path("hostile.json").write_text(json.dumps(data))
    edit(data, "runs[0].run.metadata.labels", {HOSTILE: HOSTILE})
    Path("key.json").write_text(json.dumps({"runs": [1], HOSTILE: 1}))
    for words, status in (
        (("show", "hostile.json"), 0),
        (("compare", "hostile.json", "good.json"), 0),
        (("verify", "edited.json", "key.json"), 1),
    ):
        shown = records(capsys, *words, status=status)
        assert "[red]\\x1b[2J\\u202e\\n" in shown
        assert not re.search("[\x1b\u202e]", shown)
    for name in ("out.html", "out.svg"):
        records(capsys, "report", "hostile.json", "-o", name)
        assert "script" not in Page(name).tags
        assert "<script>alert(1)</script>$\\frac$[red]\\x1b" in Page(name).text
    assert ElementTree.parse("out.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize("slowest", [3, 2**53 // 2000])
def test_a_chart_is_the_same_each_time(bundle, capsys, slowest):
    record("wide.json", {"tailfuse": [2], "eager": [slowest], "inductor": [1, 1]})
    for name in ("a.svg", "b.svg"):
        records(capsys, "report", "wide.json", "-o", name)
    assert Path("a.svg").read_bytes() == Path("b.svg").read_bytes()
    assert "0.50x" in Path("a.svg").read_text()


def test_a_missing_matplotlib_gives_the_install_command(bundle, capsys, monkeypatch):
    monkeypatch.setattr("tailfuse._extras.find_spec", lambda _: None)
    assert "pip install 'tailfuse[plot]'" in records(capsys, "report", "good.json", status=1)


def test_the_headline_chart_is_what_the_committed_record_gives(tmp_path, capsys):
    source, chart = ROOT / "bench/headline.json", ROOT / "docs/headline.svg"
    if not source.exists() and not chart.exists():
        pytest.skip("there is no headline record yet; `make bench` writes it")
    records(capsys, "verify", source)
    records(capsys, "report", source, "-o", tmp_path / "chart.svg")
    assert (tmp_path / "chart.svg").read_text() == chart.read_text()
