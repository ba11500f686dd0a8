"""`tailfuse bench`."""

import argparse
import json
import signal
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from tailfuse import _core, _files
from tailfuse._core import Error
from tailfuse.bench import contenders, measure, problems, summary
from tailfuse.bench.launcher import Launcher
from tailfuse.bench.measure import Benchmark
from tailfuse.bench.protocol import Protocol
from tailfuse.bench.sizing import Problem
from tailfuse.cli import bench_table, overwriting, terminal
from tailfuse.records import report
from tailfuse.records.bundle import Bundle
from tailfuse.records.text import printable


def _names(words: Sequence[str]) -> list[str]:
    lists = (problems.built_in() if word == "all" else [word] for word in words)
    return list(dict.fromkeys(name for names in lists for name in names)) or [*problems.HEADLINE]


def _measure_all(benchmark: Benchmark, sized: Sequence[Problem]) -> None:
    # No thread redraws the bar: it would take time from the calls being measured.
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    quiet = not console.is_terminal
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=quiet
    ) as progress:
        total = sum(len(benchmark.entrants(problem)) for problem in sized)
        task = progress.add_task("", total=total, completed=-1)

        def announce(what: str) -> None:
            progress.update(task, advance=1, description=printable(what), refresh=True)

        for problem in sized:
            benchmark.measure(problem, announce)


def _present(benchmark: Benchmark, arguments: argparse.Namespace) -> None:
    found = summary.summarise(benchmark)
    if arguments.json:
        print(json.dumps(found, indent=2))
    else:
        bench_table.show(found)
    if arguments.report:
        runs = [result.run for each in benchmark.measurements for result in each.results]
        report.write(Path(arguments.report), runs)


def _require_unread(arguments: argparse.Namespace, sources: Sequence[str]) -> None:
    targets = [Path(name) for name in (arguments.record, arguments.report) if name]
    _files.require_distinct(targets)
    for target in targets:
        read = (path for source in sources for path in overwriting.files_of(source))
        overwriting.require_unread(target, read, overwriting.RENAME)


def _run(arguments: argparse.Namespace) -> Benchmark:
    against = [word.strip() for each in arguments.against for word in each.split(",")]
    entrants = [
        contenders.TAILFUSE,
        *[contenders.FROZEN] * arguments.freeze,
        *contenders.parse(list(filter(None, against)), arguments.device),
    ]
    if arguments.device == "cuda":
        contenders.require(["torch"], "--device cuda")
    if arguments.report:
        report.require_writable(Path(arguments.report))
    bundle = Bundle(Path(arguments.record)) if arguments.record else None
    threads = _core.machine().threads
    protocol = Protocol(
        arguments.device, arguments.precision, arguments.trials, arguments.seconds, threads
    )
    names = _names(arguments.problems)
    sizes = arguments.batch, arguments.gflop, dict(arguments.dim), dict(arguments.set)
    preloads = measure.preloads(entrants, names, arguments.device)
    with Launcher(arguments.timeout, preloads) as launcher:
        benchmark = Benchmark(protocol, entrants, launcher, bundle)
        sized = [benchmark.fit(name, *sizes, arguments.dtype) for name in names]
        _require_unread(arguments, [*names, *filter(contenders.is_model_file, against)])
        for problem in sized:
            if problem.reduced:
                terminal.warn(f"{problem.name}: {problem.reduced}")
        try:
            _measure_all(benchmark, sized)
        except KeyboardInterrupt:
            saved = f"; the same command resumes from {arguments.record}" if bundle else ""
            terminal.warn(f"tailfuse: interrupted{saved}")
            raise
        finally:
            if benchmark.measurements:
                _present(benchmark, arguments)
    return benchmark


def main(arguments: argparse.Namespace) -> None:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # To clean up and report.
    try:
        benchmark = _run(arguments)
    finally:
        signal.signal(signal.SIGTERM, before)
    for each in benchmark.measurements:
        for contender, run, *_ in each.results:
            if contender.is_ours and run.status != "passed":
                raise Error(f"{each.problem.name}: {contender.name} failed: {run.remark}")
