"""`tailfuse bench`."""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from tailfuse import __version__, _core
from tailfuse._core import Error
from tailfuse.bench import peers, problems
from tailfuse.bench.measure import Measurement, Run, measure, steps
from tailfuse.cli.describe import processor

JSON_VERSION = 1


def _fitted(problem: str, arguments: argparse.Namespace, console: Console) -> _core.Graph:
    wanted = problems.find(problem, arguments.batch)
    try:
        graph = problems.fit_to_memory(
            wanted, problems.available_bytes(), with_peers=bool(arguments.against)
        )
    except Error as error:
        raise Error(f"{problem}: does not fit in memory: {error}") from error
    if graph is not wanted:
        used, asked = problems.batch_of(graph), problems.batch_of(wanted)
        console.print(f"{problem}: memory is short, so the batch is {used}, not {asked}")
    return graph


def _summary(results: Sequence[Measurement], peak: float, against: Sequence[str]) -> dict[str, Any]:
    def run(result: Measurement, each: Run) -> dict[str, Any]:
        rate = result.flops / each.median if each.median else None
        return {
            "contender": each.contender,
            "median_seconds": each.median,
            "seconds": each.seconds,
            "gflops": None if rate is None else rate / 1e9,
            "share_of_peak": None if rate is None else rate / peak,
            "error": each.error if each.error is not None and math.isfinite(each.error) else None,
            "speedup": result.speedup if each is result.ours else result.speedup_over(each),
            "failure": each.failure,
        }

    machine = _core.machine()
    speedups = [result.speedup for result in results if result.speedup]
    return {
        "format_version": JSON_VERSION,
        "versions": {"tailfuse": __version__} | peers.versions(against),
        "machine": {
            "processor": processor(),
            "kernels": machine.kernels,
            "threads": machine.threads,
            "peak_gflops": peak / 1e9,
        },
        "problems": [
            {
                "problem": result.problem,
                "batch": result.batch,
                "gflop": result.flops / 1e9,
                "checked_elements": result.checked,
                "workspace_bytes": result.workspace_bytes,
                "runs": [run(result, each) for each in (result.ours, *result.peers)],
            }
            for result in results
        ],
        "mean_speedup": statistics.geometric_mean(speedups)
        if len(speedups) == len(results)
        else None,
    }


def _print_table(summary: dict[str, Any]) -> None:
    def cell(value: float | None, form: str) -> str:
        return "-" if value is None else form.format(value)

    console = Console(
        markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 120
    )
    with_peers = any(len(problem["runs"]) > 1 for problem in summary["problems"])
    table = Table(
        "problem", "contender", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
    )
    for title in ("batch", "ms", "GFLOP/s", "of peak", "error", *["speed-up"] * with_peers):
        table.add_column(title, justify="right")
    notes = []
    for problem in summary["problems"]:
        for i, run in enumerate(problem["runs"]):
            table.add_row(
                Path(problem["problem"]).stem if i == 0 else "",
                run["contender"],
                cell(problem["batch"], "{}"),
                cell(
                    run["median_seconds"] and run["median_seconds"] * 1e3,
                    "{:.3f}" if (run["median_seconds"] or 0) < 0.01 else "{:.1f}",
                ),
                cell(run["gflops"], "{:.1f}"),
                cell(run["share_of_peak"], "{:.0%}"),
                cell(run["error"], "{:.3f}"),
                *[cell(run["speedup"], "{:.2f}x")] * with_peers,
            )
            if run["failure"]:
                notes.append(
                    f"{problem['problem']}: {run['contender']} is not ranked: {run['failure']}"
                )
        if with_peers:
            table.add_section()
    notes.append("Times are medians of whole warm calls. Error is the share of the tolerance used.")
    if with_peers:
        notes.append("Speed-up is tailfuse's over that peer; on its own row, over the fastest.")
    if summary["mean_speedup"]:
        notes.append(f"Geometric mean over the fastest peer: {summary['mean_speedup']:.2f}x")
    heading = "{processor}, {kernels}, threads: {threads}, FMA peak: {peak_gflops:.0f} GFLOP/s"
    console.print(heading.format(**summary["machine"]))
    console.print(table)
    console.print("\n".join(notes))


def main(arguments: argparse.Namespace) -> int:
    against = [peer.strip() for peer in arguments.against.split(",") if peer.strip()]
    variants = peers.variants(against)
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    graphs = [
        (name, _fitted(name, arguments, console))
        for name in arguments.problems or problems.HEADLINE
    ]

    # No thread redraws the bar: it would take time from the calls being measured.
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    progress = Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    results = []
    with progress:
        task = progress.add_task(
            "measuring the peak", total=len(graphs) * steps(variants, arguments.trials)
        )
        peak = _core.measure_peak()
        for name, graph in graphs:

            def advance(what: str, name: str = name) -> None:
                progress.update(task, advance=1, description=f"{name}: {what}", refresh=True)

            progress.update(task, description=f"{name}: checking", refresh=True)
            results.append(measure(name, graph, variants, arguments.trials, advance))
            peak = max(peak, _core.measure_peak())  # Noise only ever lowers it.

    summary = _summary(results, peak, against)
    if arguments.json:
        print(json.dumps(summary, indent=2))
    else:
        _print_table(summary)
    if wrong := [result.problem for result in results if result.ours.failure]:
        raise Error(f"the result of {', '.join(wrong)} is outside the tolerance")
    return 0
