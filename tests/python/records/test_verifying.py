"""`tailfuse records verify`."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_records import LATENCY, OTHER, RUN, TIMES, edit, page, record, records

from tailfuse.cli import main
from tailfuse.records import digests, published, runs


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
