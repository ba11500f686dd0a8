"""Writes the page of level-2 results: level2_page.py RESULTS.json PAGE.md

The results are what `tailfuse bench all --against eager,inductor-default --json` prints.
"""

import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tailfuse._options import Options
from tailfuse._program import Program
from tailfuse.bench import problems

CONTENDERS = ("tailfuse", "eager", "inductor")
_PAGE = """\
# All of KernelBench level 2

`make bench-level2` writes this page. It runs the built-in problems with default options, by the
[usual protocol](benchmarks.md), at their published shapes but for the batch, which is halved until
a call takes at most 10 GFLOP, or is 2. A speed-up is over the faster of eager PyTorch and inductor.

Hardware: {processor}.
Kernels: {kernels} on {threads} threads, with a peak of {peak_gflops:.0f} GFLOP/s. PyTorch: {torch}.
A single row is subject to the [machine's noise](performance.md).

| problems | count | geometric mean | lowest | below 0.95x |
|---|---|---|---|---|
{summary}

A problem **collapses** where a sum or an average pool
[folds into its contraction](options.md#rewrites), so that most of its arithmetic is never done.

| problem | ops | batch | tailfuse, ms | eager, ms | inductor, ms | speed-up |
|---|---|---|---|---|---|---|
{rows}
"""


class Row(NamedTuple):
    problem: str
    speedup: float
    collapses: bool
    text: str


def row(result: dict[str, Any]) -> Row:
    name, runs = result["problem"], {run["contender"]: run for run in result["runs"]}
    if (speedup := runs["tailfuse"]["speedup"]) is None:
        raise SystemExit(f"problem {name} has no speed-up: tailfuse, or every peer, failed")
    graph = problems.find(name, result["batch"])
    collapses = "moves into the operands" in Program(graph, Options()).explain()
    ops = ", ".join(dict.fromkeys(node.op for node in graph.nodes() if node.operands))
    times = [
        run["status"] if run["failure"] else f"{run['mean_seconds'] * 1e3:.1f}"
        for run in map(runs.__getitem__, CONTENDERS)
    ]
    cells = [
        name,
        ops + " (collapses)" * collapses,
        str(result["batch"]),
        *times,
        f"{speedup:.2f}x",
    ]
    return Row(name, speedup, collapses, f"| {' | '.join(cells)} |")


def summary(title: str, rows: Sequence[Row]) -> str:
    mean = statistics.geometric_mean(each.speedup for each in rows)
    lowest = min(each.speedup for each in rows)
    behind = ", ".join(each.problem for each in rows if each.speedup < 0.95) or "none"
    return f"| {title} | {len(rows)} | **{mean:.2f}x** | {lowest:.2f}x | {behind} |"


def page(results: dict[str, Any]) -> str:
    rows = [row(result) for result in results["problems"]]
    whole = [each for each in rows if not each.collapses]
    return _PAGE.format(
        **results["machine"],
        torch=results["versions"]["torch"],
        summary="\n".join([summary("all", rows), summary("those that do not collapse", whole)]),
        rows="\n".join(each.text for each in rows),
    )


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    target.write_text(page(json.loads(source.read_text())))
