"""Writes the page of level 2 in a type of 16 bits: types_page.py RESULTS.json PAGE.md

The results are what this prints:
tailfuse bench all --dtype TYPE --against eager,inductor-default,tailfuse-float32 --json
"""

import json
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tailfuse.bench import problems
from tailfuse.bench.check import MOST_RMS_RATIO

CONTENDERS = ("tailfuse", "eager", "inductor", "tailfuse-float32")
_BEHIND = 0.95
_PAGE = """\
# KernelBench level 2 in {dtype}

`make bench-types` writes this page. It runs [level 2](level2.md) at the same sizes,
with [`--dtype {dtype}`](benchmarks.md#types-of-16-bits). The peers are eager PyTorch and inductor
in {dtype}. The column `float32` is tailfuse on the same values in float32.

Hardware: {processor}.
Kernels: {kernels} on {threads} threads. PyTorch: {torch}.
A single row is subject to the [machine's noise](performance.md).

| speed-up over | problems | count | geometric mean | lowest | below {behind}x |
|---|---|---|---|---|---|
{summary}

The error is tailfuse's RMS error against float64, over eager's. The
[rule](accuracy.md#types-of-16-bits) allows {most}, and the largest here is {worst:.2f}.

| problem | ops | batch | tailfuse, ms | eager, ms | inductor, ms | float32, ms \
| over the faster peer | over float32 | error |
|---|---|---|---|---|---|---|---|---|---|
{rows}
"""


class Row(NamedTuple):
    problem: str
    is_linear: bool
    over_peers: float | None  # None where no such contender ran and passed.
    over_float32: float | None
    error: float
    text: str


def row(result: dict[str, Any]) -> Row:
    name, runs = result["problem"], {run["contender"]: run for run in result["runs"]}
    ours = runs["tailfuse"]
    if ours["failure"]:
        raise SystemExit(f"problem {name} has no time: {ours['failure']}")
    ops = dict.fromkeys(node.op for node in problems.find(name).nodes() if node.operands)
    times = [
        run["status"] if run["failure"] else f"{run['mean_seconds'] * 1e3:.1f}"
        for run in map(runs.__getitem__, CONTENDERS)
    ]
    speedups = ours["speedup"], runs["tailfuse-float32"]["speedup"]
    shown = [f"{each:.2f}x" if each else "-" for each in speedups]
    error = ours["rms_error_ratio"]
    cells = [name, ", ".join(ops), str(result["batch"]), *times, *shown, f"{error:.2f}"]
    return Row(name, "linear" in ops, *speedups, error, f"| {' | '.join(cells)} |")


def summary(rival: str, kind: str, speedups: Mapping[str, float]) -> str:
    mean, lowest = statistics.geometric_mean(speedups.values()), min(speedups.values())
    behind = ", ".join(name for name, each in speedups.items() if each < _BEHIND) or "none"
    return f"| {rival} | {kind} | {len(speedups)} | **{mean:.2f}x** | {lowest:.2f}x | {behind} |"


def page(results: dict[str, Any]) -> str:
    rows = [row(result) for result in results["problems"]]
    kinds = {
        "all": rows,
        "convolutions": [each for each in rows if not each.is_linear],
        "linear layers": [each for each in rows if each.is_linear],
    }
    lines = [
        summary(rival, kind, speedups)
        for rival, field in (("the faster peer", "over_peers"), ("float32", "over_float32"))
        for kind, own in kinds.items()
        if (speedups := {x.problem: getattr(x, field) for x in own if getattr(x, field)})
    ]
    return _PAGE.format(
        **results["machine"],
        dtype=results["problems"][0]["dtype"],
        torch=results["versions"]["torch"],
        behind=_BEHIND,
        most=MOST_RMS_RATIO,
        worst=max(each.error for each in rows),
        summary="\n".join(lines),
        rows="\n".join(each.text for each in rows),
    )


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    target.write_text(page(json.loads(source.read_text())))
