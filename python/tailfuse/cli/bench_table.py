"""The table that `tailfuse bench` prints."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tailfuse.bench.check import MOST_RMS_RATIO
from tailfuse.bench.protocol import SUSPECT_SPEEDUP
from tailfuse.cli import terminal
from tailfuse.records import text

_HEADINGS = {
    "cpu": "{processor}, {kernels}, threads: {threads}, FMA peak: {peak_gflops:.0f} GFLOP/s",
    "cuda": "{processor}, peak of a TF32 matrix product: {peak_gflops:.0f} GFLOP/s",
}


def _ms(seconds: float | None) -> str:
    return text.milliseconds(None if seconds is None else seconds * 1e9)


def _time_entries(run: dict[str, Any]) -> list[object]:
    return [
        run["trials"] or "-",
        *(_ms(run[f"{name}_seconds"]) for name in ("mean", "deviation", "minimum", "maximum")),
        "-".join(map(_ms, run["interval_seconds"] or [None])),
    ]


def _other_entries(run: dict[str, Any]) -> list[object]:
    return [
        text.number(run["gflops"], "{:.1f}"),
        text.number(run["share_of_peak"], "{:.0%}"),
        _ms(run["first_call_seconds"]),
        text.size(run["peak_memory_bytes"]),
        text.number(run["error"], "{:.3f}" if (run["error"] or 0) < 100 else "{:.2g}"),
    ]


def _notes(problem: dict[str, Any]) -> Iterator[str]:
    eager = next((x["mean_seconds"] for x in problem["runs"] if x["contender"] == "eager"), None)
    for run in problem["runs"]:
        if run["failure"]:
            yield f"{run['contender']} is not ranked: {run['failure']}"
        elif run["remark"]:
            yield f"{run['contender']}: {run['remark']}"
        if eager and run["mean_seconds"] and eager > SUSPECT_SPEEDUP * run["mean_seconds"]:
            cause = f"over {SUSPECT_SPEEDUP} times as fast as eager"
            yield f"{run['contender']} is {cause}, which KernelBench flags for a second look"


def show(summary: dict[str, Any]) -> None:
    problems = summary["problems"]
    crowded = any(len(problem["runs"]) > 1 for problem in problems)
    with_peers = any(run["speedup"] for problem in problems for run in problem["runs"])
    times: list[list[object]] = []
    others: list[list[object]] = []
    for problem in problems:
        for i, run in enumerate(problem["runs"]):
            names = [text.brief(Path(problem["problem"]).stem, 24) * (i == 0), run["contender"]]
            speedup = [text.number(run["speedup"], "{:.2f}x")] * with_peers
            times.append([*names, problem["batch"] or "-", *_time_entries(run)])
            others.append([*names, *_other_entries(run), *speedup])
        times += [[]] * crowded
        others += [[]] * crowded

    terminal.say(_HEADINGS[summary["machine"]["device"]].format(**summary["machine"]))
    titles = ("problem", "contender")
    terminal.table(titles, ("batch", "trials", "mean", "std", "min", "max", "95% interval"), times)
    figures = ("GFLOP/s", "of peak", "first call", "memory", "error", *["speed-up"] * with_peers)
    terminal.table(titles, figures, others)
    for problem in problems:
        for note in _notes(problem):
            terminal.say(f"{problem['problem']}: {note}")
    if resumed := sum(run["resumed"] for problem in problems for run in problem["runs"]):
        terminal.say(f"Runs taken from the record, and not measured again: {resumed}.")
    terminal.say("Times are of whole calls, in ms. Error is the share of the tolerance used.")
    if any(run["rms_error_ratio"] is not None for problem in problems for run in problem["runs"]):
        terminal.say(f"With 16 bits, the tolerance is {MOST_RMS_RATIO} times eager's RMS error.")
    if with_peers:
        terminal.say("Speed-up is tailfuse's over that peer; on its own row, over the fastest.")
    if summary["mean_speedup"]:
        terminal.say(f"Geometric mean over the fastest peer: {summary['mean_speedup']:.2f}x")
