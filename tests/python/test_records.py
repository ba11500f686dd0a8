"""`tailfuse records`, on records made up here and on the published manifests that it holds."""

import copy
import html.parser
import io
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from tailfuse.bench import contenders, jobs, manifests, sizing
from tailfuse.bench.answers import Errors
from tailfuse.bench.devices import Limits
from tailfuse.bench.protocol import Protocol
from tailfuse.cli import main
from tailfuse.records import digests, published, ranking, reading, runs, samples
from tailfuse.records.bundle import Bundle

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


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return record(tmp_path_factory.mktemp("records") / "good.json")


@pytest.fixture
def bundle(good, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("good.json").write_text(json.dumps(good))
    return copy.deepcopy(good)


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


def to_yaml(data):
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.dump(data, text := io.StringIO())
    return text.getvalue()


def page(text, digest):
    return f"Run 1 · KernelIndex\n{digest[:30]}…\nCanonical manifest\n{text}Cite this record\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_every_form_reads_as_the_same_run(bundle, encoding):
    bare = bundle["runs"][0]
    digest = digests.digest(bare["run"])
    # As the registry's YAML has it: a bare date, and an exponent without a point.
    as_yaml = re.sub(r"observedAt: '(.*)'", r"observedAt: \1", to_yaml(bare))
    assert re.search(r"observedAt: \d", as_yaml)
    assert ": 1e-05" in as_yaml
    forms = {
        "bundle.json": json.dumps(bundle),
        "bundle.yml": to_yaml(bundle),
        "bare.json": json.dumps(bare, indent=2, ensure_ascii=False),
        "json.yaml": json.dumps(bare),
        "bare.txt": as_yaml,
        "page.txt": page(json.dumps(bare, indent=0), digest),
        "yaml-page.txt": page(as_yaml, digest),
        "buttons.txt": page(f"\nShow manifestHide manifest\n{json.dumps(bare)}", digest),
        "title.txt": f"PyTorch eager\n\n{json.dumps(bare, indent=2)}",
        "footer.txt": f"{json.dumps(bare)}Cite this record\nReport an issue with this run",
        "commented.yaml": f"# Canonical manifest\n---\n{as_yaml}# The end.\n...\n",
        "flow.yaml": f"{json.dumps(bundle)} # In flow style.",
        "flow.txt": f"---\n{json.dumps(bundle, indent=1)}",
        "tabs.yaml": json.dumps(bundle, indent="\t"),
        "bundle": json.dumps(bundle, indent="\t"),
        "bundle.txt": to_yaml(bundle),
        "unquoted.txt": "{run" + json.dumps(bare).removeprefix('{"run"'),
        "heading.txt": f"Canonical manifest\n{json.dumps(bare)}",
    }
    for name, text in forms.items():
        Path(name).write_text(text, encoding, newline="\r\n")
        assert runs.load(Path(name)).runs[0].digest == digest
    assert main(["records", "verify", *forms]) == 0


def test_yaml_gives_only_the_values_of_json(tmp_path):
    (path := tmp_path / "values.yaml").write_text("a: [2026-03-05, no, 1:30, =, <<, 010, 1e-05]")
    assert reading.read(path)[0] == {"a": ["2026-03-05", "no", "1:30", "=", "<<", 10, 1e-05]}
    path.write_text(json.dumps({"é": "\U0001f680"}))
    assert reading.read(path)[0] == {"é": "\U0001f680"}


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
        (f"{RUN}.timing.rawSamples.uri", "data:application/json,[1] 2", "uri: does not hold a"),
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


@pytest.mark.parametrize(
    ("line", "what"),
    [
        (f"{OTHER[:30]}…", "digest"),
        (f"  {OTHER[:30]}... ", "digest"),
        (f"comparison key{OTHER[:23]}…", "key"),
        (f"comparison key\n\n{OTHER[:23]}…", "key"),
    ],
)
def test_verify_holds_a_page_to_every_digest_that_it_prints(bundle, capsys, line, what):
    bare = bundle["runs"][0]
    text = page(json.dumps(bare), digests.digest(bare["run"]))
    Path("page.txt").write_text(text.replace("Canonical", f"{line}\nCanonical"))
    shown = records(capsys, "verify", "page.txt", status=1)
    assert re.search(rf"its {what} is sha256:\w+, but the page prints sha256:000", shown)
    assert "not checked: run.spec.implementationDigest" in shown


@pytest.mark.parametrize("name", ["run.json", "run.txt", "run.yaml"])
@pytest.mark.parametrize(
    "form",
    [
        "// My run\n{wrong}",
        "# My run\n{wrong}",
        "---\n{wrong}",
        "My run\n{wrong}",
        "Canonical manifest\n{wrong}\nCite this record",
        "// My run\n{bare}",
        "/* My run */\n{bare}",
        "Two lines\nof notes\n{bare}",
        "{bare}\n// My run",
        "{bare} and more",
        "{bare} and {wrong}",
        "{bare}\n{bare}",
        "{bare}\n---\n{yaml}",
        "{yaml}---\n{yaml}",
        "{yaml}{yaml}",
        "{yaml}and more",
        "{wrong}\n{page}",
        "{yaml}{page}",
        "{page}{page}",
        "{page}{wrong}",
        "{page}{yaml}",
        "Title\n{bare}\nand more",
        "Canonical manifest\nand more\n{bare}",
        "Canonical manifest\n{yaml}extra: 1\nCite this record",
        "Canonical manifest\n{yaml}Cite this record\n{yaml}",
    ],
)
def test_a_file_that_would_be_read_in_part_does_not_verify(bundle, capsys, name, form):
    bare = bundle["runs"][0]
    wrong = edit(bundle | {"runs": [bare]}, "implementations[0].projectSlug", "nobody")
    parts = {"bare": json.dumps(bare, indent=1), "wrong": json.dumps(wrong, indent=1)}
    parts["page"] = page(parts["bare"], digests.digest(bare["run"]))
    Path(name).write_text(form.format(**parts, yaml=to_yaml(bare)))
    assert f"{name}: ok" not in records(capsys, "verify", name, status=1)


def test_a_comment_in_a_json_file_is_named(bundle, capsys):
    Path("run.json").write_text(f"\n# My run\n{json.dumps(bundle)}")
    assert "line 2: JSON has no comments" in records(capsys, "verify", "run.json", status=1)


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
    (b"runs: !!str {!!value =: a, b: c}", "expected a scalar node"),
    (b"runs: !!binary AAAA", "runs: has a YAML type that JSON lacks"),
    (b"runs: !!set {a}", "runs: has a YAML type that JSON lacks"),
    (b"runs: !!int many", "the YAML is malformed"),
    (b"%YAML 1.3\n---\nruns: []", "the YAML is malformed"),
    (b"runs: []\nprojects: [a", "line 2: the YAML is malformed or cut short"),
    (b'Title\n\n{"run": 1,\n"x" 1}', "line 4: the JSON is malformed"),
    (b'Title\n{"runs": []}', "is a page, but holds no {run, protocol, environment} record"),
    (b'{"run":\n1}\nCite this record\nrun:', "line 4: 'run:' belongs to another record"),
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


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ([15.0, -0.0, 1e-05, 1e-07, 1e20, 1e21], f"[15,0,0.00001,1e-7,1{'0' * 20},1e+21]"),
        ({"b": "\n\x1f/µ", "a": [True]}, '{"a":[true],"b":"\\n\\u001f/µ"}'),
        ({"\uffff": 1, "\U00010000": 2}, '{"\U00010000":2,"\uffff":1}'),  # In UTF-16's order.
    ],
)
def test_the_canonical_form_is_rfc_8785s(value, text):
    assert digests.canonical(value) == text.encode()


def test_a_digest_is_of_the_normalised_spec(bundle):
    def digest_after(field, value):
        edited = edit(bundle, field, value)
        manifests = edited["runs"][0]["run"], edited["implementations"][0]["manifest"]
        return list(map(digests.digest, manifests))

    unchanged = digest_after("runs[0].run.metadata.name", "other")
    assert digest_after(f"{LATENCY}.mean", "1000 us") == unchanged
    assert digest_after(f"{LATENCY}.mean", "1001 us") != unchanged
    dtypes = "implementations[0].manifest.spec.support.dtypes"
    assert digest_after(dtypes, ["tf32", "fp32", "tf32"]) == digest_after(dtypes, ["fp32", "tf32"])


# The leading digits of the workload's and the implementation's digests in KernelIndex's records.
PUBLISHED_DIGESTS = {
    "3": ("27db9905ee0c2816", "01d24279f7aed783"),
    "5": ("386f2c26e4f38650", "d5c0c5b6ff45b8a5"),
    "82": ("70533588eaace097", "efecbca5c5a2da94"),
    "94": ("cbe880fe0a1eb114", "68d3c1347ac9b864"),
    "100": ("25c761cb439d2d60", "69d8510f3d7dfe81"),
}


@pytest.mark.parametrize("known", published.problems(), ids=lambda known: known.number)
def test_a_published_problem_has_its_published_digests(known):
    found = (digests.digest(each)[7:23] for each in (known.workload, known.implementation))
    assert tuple(found) == PUBLISHED_DIGESTS[known.number]
    assert known.workload["spec"]["operationSpecDigest"] == digests.digest(known.operation)


def test_the_comparison_key_is_the_one_that_kernelindex_prints():
    (known,) = (each for each in published.problems() if each.number == "82")
    links = {
        "workloadDigest": digests.digest(known.workload),
        "protocolDigest": "sha256:547725b033a9911eae0c5ac362344a85aed824894ed4ab476af945b9bb491ea6",
        "environmentDigest": "sha256:89f9b28b06758f22a1df331fea58bfde"
        "2c9cc0f3627d1829509743ea538f0011",
    }
    key = digests.comparison_key({"spec": links}, known.workload, "latency:mean:ns")
    assert key.startswith("sha256:4ae0fa464cdaccba")


@pytest.mark.parametrize("known", published.problems(), ids=lambda known: known.number)
def test_a_bare_run_of_a_published_problem_is_checked_in_full(known, bundle, capsys):
    bare = bundle["runs"][0]
    spec = bare["run"]["spec"]
    spec["workloadDigest"] = digests.digest(known.workload)
    spec["implementationDigest"] = digests.digest(known.implementation)
    spec["sourceNative"] = {"source": "kernelbench", "metrics": {"mean_ms": 1}}
    Path("bare.json").write_text(json.dumps(bare))
    Path("page.txt").write_text(page(json.dumps(bare), digests.digest(bare["run"])))
    assert "not checked" not in records(capsys, "verify", "bare.json", "page.txt")
    assert records(capsys, "show", "bare.json") == records(capsys, "show", "page.txt")
    assert runs.load(Path("bare.json")).runs[0].workload == known.workload
    edit(bare, "run.spec.sourceNative.metrics.mean_ms", 2)
    assert "sourceNative has mean_ms 2" in records(capsys, "verify", "edited.json", status=1)
