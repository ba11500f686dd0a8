"""Intervals, ranks and groups of runs."""

import re
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from made_up_records import LATENCY, RUN, edit, record, records

from tailfuse.records import ranking, runs, samples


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
