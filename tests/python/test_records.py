"""`tailfuse records`, on records made up here and on KernelIndex's own."""

import copy
import html.parser
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from tailfuse.bench import contenders, jobs, manifests, sizing
from tailfuse.bench.answers import Errors
from tailfuse.bench.devices import Limits
from tailfuse.bench.protocol import Protocol
from tailfuse.cli import main
from tailfuse.records import charts, digests, published, ranking, reading, runs, samples
from tailfuse.records.bundle import Bundle

KERNELINDEX = ROOT.parent / "shared" / "kernelindex"
needs_kernelindex = pytest.mark.skipif(not KERNELINDEX.exists(), reason=f"{KERNELINDEX} is absent")
HOSTILE = "</td></svg><script>alert(1)</script>$\\frac$[red]\x1b[2J\u202e\n"
ENTRANTS = {x.name: x for each in contenders.PEERS.values() for x in each}
TIMES = {
    "tailfuse": [1000, 1010, 990, 1000],
    "eager": [3000, 3300, 2700, 3000],
    "inductor": [2900, 3100, 2950, 2850],
    "openvino": [],
}


def record(path, times=TIMES, batch=None, product="Made-up CPU"):
    """The times are in microseconds. A contender without any gave a wrong result."""
    problem, bundle = sizing.describe_graph("82", batch), Bundle(Path(path))
    hardware = {"vendor": "none", "product": product, "architecture": "x86_64"}
    for name, microseconds in times.items():
        who = ENTRANTS.get(name, contenders.TAILFUSE)
        setup = manifests.setup(problem, who, Protocol(), {"hardware": hardware, "software": {}})
        outcome = jobs.Outcome("incorrect_numerical", ["wrong"], Errors(9, 1, 1, 10, 5))
        if microseconds:
            errors = Errors(0.1, 1e-05, 1e-07, 10, 10)
            outcome = jobs.Outcome("passed", [], errors, [1000 * t for t in microseconds], 10**7)
        bundle.add(setup, manifests.run(setup, problem, who, outcome, Limits(1e14, 1e12)))
    return json.loads(Path(path).read_text())


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return record("good.json")


def records(capsys, *words, status=0):
    assert main(["records", *map(str, words)]) == status
    return "".join(capsys.readouterr())


def edit(data, field, value):
    """A copy with one field set, or with None, removed."""
    node = data = copy.deepcopy(data)
    *path, last = (int(x) if x.isdigit() else x for x in re.findall(r"\w+", field))
    for key in path:
        node = node[key]
    if value is None:
        del node[last]
    else:
        node[last] = value
    Path("edited.json").write_text(json.dumps(data))
    return data


def page(text, digest):
    return f"Run 1 · KernelIndex\n{digest[:30]}…\nCanonical manifest\n{text}Cite this record\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_every_form_reads_as_the_same_run(bundle, encoding):
    bare = bundle["runs"][0]
    digest = digests.digest(bare["run"])
    # As the registry's YAML has it: a bare date, and an exponent without a point.
    as_yaml = re.sub(r"observedAt: '(.*)'", r"observedAt: \1", yaml.safe_dump(bare))
    forms = {
        "bundle.json": json.dumps(bundle),
        "bundle.yml": yaml.safe_dump(bundle),
        "bare.json": json.dumps(bare, indent=2, ensure_ascii=False),
        "json.yaml": json.dumps(bare),
        "bare.txt": as_yaml.replace("1.0e-05", "1e-05"),
        "page.txt": page(json.dumps(bare, indent=0), digest),
        "yaml-page.txt": page(as_yaml, digest),
    }
    for name, text in forms.items():
        Path(name).write_text(text, encoding, newline="\r\n")
        assert runs.load(Path(name)).runs[0].digest == digest
    assert main(["records", "verify", *forms]) == 0


def test_show(bundle, capsys):
    shown = records(capsys, "show", "good.json")
    for fact in ("mean 1.000 ms", "0.9931 to 1.007 ms", "fp32[128, 8, 256, 256]", "Made-up CPU"):
        assert fact in shown
    assert "incorrect_numerical: wrong" in shown


RUN = "runs[0].run.spec"
LATENCY = f"{RUN}.timing.latencyNs"
OTHER = "sha256:" + "0" * 64


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("runs[1].protocol.spec.comparability.notes", "x", "runs[1].run.spec.protocolDigest: the"),
        ("runs[0].environment.spec.hardware.product", "x", f"{RUN}.environmentDigest: the"),
        ("implementations[0].manifest.spec.callable.path", "x", f"{RUN}.implementationDigest: m"),
        ("implementations[0].projectSlug", "x", "implementations[0].projectSlug: names no project"),
        ("workloads[0].spec.operationSpecDigest", OTHER, "operationSpecDigest: matches no oper"),
        (f"{RUN}.workloadDigest", OTHER, f"{RUN}.workloadDigest: matches no workload"),
        (
            f"{RUN}.workloadDigest",
            digests.digest(published.problems()[0].workload),
            f"{RUN}.implementationDigest: implements another operation",
        ),
        (f"{LATENCY}.confidence95", [1006930, 993070], "confidence95: its ends are in the wrong"),
        (f"{LATENCY}.confidence95", [999999, 1000001], "the count give [993070, 1006930]"),
        (f"{LATENCY}.confidence95", [1], f"{LATENCY}.confidence95: has 1 items, not 2"),
        (f"{LATENCY}.mean", 5, f"{LATENCY}.minimum: is above the mean"),
        (f"{LATENCY}.median", 1000001, f"{LATENCY}.median: the raw samples give 1000000"),
        (f"{LATENCY}.mean", "8.29 ms", f"{LATENCY}.mean: '8.29 ms' is not a whole number"),
        (f"{LATENCY}.mean", -1, f"{LATENCY}.mean: -1 is less than the minimum"),
        (LATENCY, {"minimum": 1}, f"{LATENCY}: needs a mean or a median"),
        (f"{RUN}.timing.samples", 100, f"{RUN}.timing.samples: rawSamples holds 4"),
        (f"{RUN}.timing.rawSamples.digest", OTHER, "rawSamples.digest: is not the digest"),
        (f"{RUN}.measurements[0].value", -1, "measurements[0].value: is a negative latency"),
        (f"{RUN}.observedAt", "yesterday", f"{RUN}.observedAt: 'yesterday' does not match"),
        (f"{RUN}.speed", 1, "'speed' was unexpected"),
        ("runs[3].run.spec.status", "passed", "status: is passed, but the run's own errors"),
        ("runs[0].protocol", None, "runs[0].protocol: is missing"),
        ("runs[0].protocol.kind", "BenchmarkRun", "but a BenchmarkProtocol belongs here"),
        ("projects[1].spec.repository", "http://x", "projects[1].spec.repository: is not an https"),
        ("operations[0].spec.axes.out.role", "constant", "out: a constant axis needs its value"),
        ("operations[0].spec.inputs[0].scalar", {"dtype": "fp32"}, "needs either tensor or scalar"),
        ("extras", [], "extras: is an unknown field"),
    ],
)
def test_verify_names_the_field_at_fault(bundle, capsys, field, value, message):
    edit(bundle, field, value)
    shown = records(capsys, "verify", "edited.json", "good.json", status=1)
    assert message in shown
    assert "good.json: ok, 4 runs" in shown


def test_verify_holds_a_page_to_the_digest_that_it_prints(bundle, capsys):
    Path("page.txt").write_text(page(json.dumps(bundle["runs"][0]), OTHER))
    shown = records(capsys, "verify", "page.txt", status=1)
    assert "but the page prints sha256:000" in shown
    assert "not checked: run.spec.implementationDigest" in shown


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 30}]\n" for i in range(9))
BAD_FILES = [
    (b"", "is empty"),
    (b'{"runs": [{"run": {"kind": "Bench', "line 1: the JSON is cut short"),
    (b'{"runs": [],\n"x" 1,\n"y": 2}', "line 2: the JSON is malformed"),
    (b'{"runs": []}{"runs": []}', "more text follows the JSON"),
    (b'{"runs": [], "runs": []}', "the key 'runs' appears twice"),
    (b"runs: []\nruns: []", "the key 'runs' appears twice"),
    (b'{"runs": [NaN]}', "runs[0]: is not a finite number"),
    (b'{"runs": [' + b"9" * 5000 + b"]}", "runs[0]: is not a finite number"),
    (b'{"runs": [9007199254740993]}', "runs[0]: is too large an integer"),
    (b'{"runs": [null]}', "runs[0]: is null"),
    (b'{"runs": ["\\ud800"]}', "runs[0]: is not valid Unicode"),
    (b'{"runs": ' + b"[" * 100_000, "is nested more than 32 levels deep"),
    (b"runs:\n" + b"- " * 100_000, "is nested more than 32 levels deep"),
    (b"runs: &a [*a]", "is nested more than 32 levels deep"),
    (BOMB.encode(), "is too large: it holds more than"),
    (b"runs: !!python/name:os.getcwd", "could not determine a constructor"),
    (b"[1]: 2", "a key is not text"),
    (b"\x89PNG\r\n", "not UTF-8 or UTF-16 text"),
    ('{"runs": []}'.encode("utf-16")[:-1], "not UTF-8 or UTF-16 text, or cut short"),
    (b"Some other page", "holds neither a bundle nor"),
    (b'{"runs": []}', "holds neither a bundle's manifests nor"),
]


@pytest.mark.parametrize(("content", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_names_the_cause(content, message, tmp_path, capsys):
    (path := tmp_path / "bad.txt").write_bytes(content)
    shown = records(capsys, "show", path, status=1)
    assert shown.startswith(f"tailfuse: error: {path}: ")
    assert message in shown


def test_an_oversized_file_is_refused_unparsed(tmp_path, capsys):
    for size, message in ((reading.LARGEST_FILE, "32 MiB"), (reading.LARGEST_YAML, "4 MiB")):
        (path := tmp_path / "large.yaml").write_bytes(b"#" * (size + 1))
        assert message in records(capsys, "show", path, status=1)


def fields(data, place=""):
    items = data.items() if isinstance(data, dict) else enumerate(data)
    for key, value in items:
        yield f"{place}.{key}"
        if isinstance(value, dict | list):
            yield from fields(value, f"{place}.{key}")


def test_no_edit_crashes_a_command_or_changes_a_linked_spec_unnoticed(bundle, capsys):
    small = record("small.json", {name: TIMES[name] for name in ("tailfuse", "eager")}, batch=2)
    values = [None, 0, -1, 2**53 - 1, 1e308, 5e-324, True, "", "1 s", "mean", OTHER, [], {}, [0, 0]]

    @settings(max_examples=150)
    @given(st.sampled_from(list(fields(small))), st.sampled_from(values))
    def check(field, value):
        changed = edit(small, field, value) != small
        status = main(["records", "verify", "edited.json"])
        if changed and re.match(r".*(protocol|environment|manifest|workloads\.0)\.spec", field):
            assert status == 1
        for verb in ("show", "compare"):
            assert main(["records", verb, "edited.json"]) in (0, status)

    check()


def test_a_record_cut_short_is_refused(bundle):
    text = page(json.dumps(bundle["runs"][0], indent=1), OTHER)

    @given(st.integers(0, text.rindex("}")))
    def check(length):
        Path("cut.txt").write_text(text[:length])
        assert main(["records", "show", "cut.txt"]) == 1

    check()


@given(st.lists(st.integers(1, 10**11), min_size=2, max_size=100))
def test_samples_survive_a_record_and_bound_their_interval(times):
    latency = samples.latency(times)
    low, high = latency["confidence95"]
    assert min(times) <= low <= latency["mean"] <= high
    assert samples.embedded({"rawSamples": samples.embed(times)}) == times


def ranks(path):
    (group,) = ranking.groups(runs.load(Path(path)).runs)
    return [(str(standing), standing.run.contender) for standing in group.standings()]


def test_overlapping_intervals_tie_unless_a_run_is_source_native(bundle):
    tied = [("1", "tailfuse"), ("=2", "inductor"), ("=2", "eager"), ("-", "openvino")]
    assert ranks("good.json") == tied
    edit(bundle, f"{RUN}.sourceNative", {"source": "elsewhere"})
    assert [rank for rank, _ in ranks("edited.json")] == ["1", "2", "3", "-"]


def test_compare_keeps_groups_apart_and_says_why(bundle, capsys):
    record("batch.json", batch=2)
    record("host.json", product="Other CPU")
    shown = records(capsys, "compare", "good.json", "batch.json", "host.json", "good.json")
    assert shown.count("comparison key") == shown.count("openvino is not ranked") == 3
    assert "group 1: the workload differs: axes.batch_size is 2 against 128" in shown
    assert "the environment differs: hardware.product is Other CPU against Made-up CPU" in shown


def test_a_run_that_fails_verification_is_not_ranked(bundle, capsys):
    edit(bundle, f"{LATENCY}.mean", 5)
    shown = records(capsys, "compare", "edited.json")
    assert "tailfuse is not ranked: it fails verification" in shown
    assert re.search(r"=1 +inductor", shown)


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
    monkeypatch.setattr(charts, "find_spec", lambda _: None)
    assert "pip install 'tailfuse[plot]'" in records(capsys, "report", "good.json", status=1)


def test_the_headline_chart_is_what_the_committed_record_gives(tmp_path, capsys):
    source, chart = ROOT / "bench/headline.json", ROOT / "docs/headline.svg"
    if not source.exists() and not chart.exists():
        pytest.skip("there is no headline record yet; `make bench` writes it")
    records(capsys, "verify", source)
    records(capsys, "report", source, "-o", tmp_path / "chart.svg")
    assert (tmp_path / "chart.svg").read_text() == chart.read_text()


@needs_kernelindex
def test_kernelindexs_vectors():
    vectors = json.loads((KERNELINDEX / "vectors.json").read_bytes())
    for each in vectors["manifests"] + vectors["normalisation"]:
        assert digests.digest(each["manifest"]) == each["digest"], each["name"]
    for each in vectors["canonicalisation"]:
        text = digests.canonical(json.loads(each["json"]))
        assert (text.decode(), digests.of_bytes(text)) == (each["canonical"], each["digest"])
    for each in vectors["comparisonKeys"]:
        (run,) = runs.load(KERNELINDEX / f"published/{each['name']}.json").runs
        assert run.key == each["key"]
    assert set(published.catalogue()) <= {each["digest"] for each in vectors["manifests"]}


@needs_kernelindex
@pytest.mark.parametrize("known", published.problems(), ids=lambda known: known.number)
def test_a_published_record_verifies_and_is_the_one_that_we_quote(known, capsys):
    bare, saved = (KERNELINDEX / f"published/level2-{known.number}.{x}" for x in ("json", "txt"))
    assert "not checked" not in records(capsys, "verify", bare, saved)
    assert records(capsys, "show", bare) == records(capsys, "show", saved)
    (run,) = runs.load(bare).runs
    assert (run.workload, run.hardware) == (known.workload, known.hardware)
    assert (run.nanoseconds, run.interval) == (known.mean_ns, tuple(known.interval_ns))
