"""`tailfuse records`."""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from tailfuse._core import Error
from tailfuse.cli import overwriting, terminal
from tailfuse.cli.terminal import say
from tailfuse.records import ranking, reading, report, runs, text, validation, verification
from tailfuse.records.runs import Document, Run

REPORT = "report.html"
_MOST_FAULTS = 50


def _load(files: Sequence[str]) -> list[Run]:
    found = []
    for file in files:
        document = runs.load(Path(file))
        if faults := verification.verify(document):
            terminal.warn(f"tailfuse: warning: {file} fails verification: {faults[0]}")
        if not document.runs:
            terminal.warn(f"tailfuse: warning: {file} holds no run")
        found += document.runs
    return found


def _facts(run: Run) -> Iterator[tuple[str, object]]:
    def ms(name: str) -> str:
        return f"{text.milliseconds(run.latency[name])} ms"

    yield "status", ": ".join(filter(None, (run.status, run.remark)))
    yield "contender", run.contender
    yield "problem", run.problem
    for name, tensor in (run.workload["spec"]["tensors"] if run.workload else {}).items():
        yield "tensor", f"{name} {tensor['dtype']}{tensor['shape']}"
    if run.timing:
        listed = [f"{name} {ms(name)}" for name in sorted(run.latency) if name != "confidence95"]
        listed.sort(key=lambda each: not each.startswith(run.statistic))
        yield "latency", ", ".join(listed)
        yield "trials", run.timing.get("samples", "not given")
    if run.interval:
        yield "95% interval", f"{text.interval(run.interval)} ms"
    for each in run.spec.get("measurements", ()):
        value = f"{each['value']:.6g} {each['unit']}"
        if each["unit"] == "ns":
            value = f"{text.milliseconds(each['value'])} ms"
        elif each["unit"] == "bytes":
            value = text.size(each["value"])
        yield "measured", f"{each['metric']} ({each['statistic']}) {value}"
    errors = run.spec.get("correctness", {})
    yield "correctness", ", ".join(f"{k} {errors[k]}" for k in sorted(errors)) or "not given"
    method = run.protocol["spec"]
    yield "protocol", f"{method['harness']['name']}, {method['measurement']['timer']}"
    yield "hardware", f"{run.hardware} ({run.environment['spec']['hardware']['architecture']})"
    software = run.environment["spec"]["software"]
    versions = dict(software.get("libraries", {}))
    if framework := software.get("framework"):
        versions[framework["name"]] = framework["version"]
    yield "software", ", ".join(f"{k} {versions[k]}" for k in sorted(versions)) or "not given"
    yield "observed", run.spec["observedAt"]
    yield "digest", run.digest
    yield "workload", run.spec["workloadDigest"]
    yield "comparison key", run.key or "unknown without the workload"


def show(arguments: argparse.Namespace) -> None:
    for run in _load(arguments.files):
        say(run.title)
        for name, value in _facts(run):
            say(f"  {name:<15} {value}")
        say()


def _verify(file: str) -> bool:
    data, page = reading.read(Path(file))
    faults = list(itertools.islice(validation.faults(data), _MOST_FAULTS + 1))
    if not faults:
        document = Document(data, page)
        faults = verification.verify(document)
        for gap in itertools.islice(verification.unchecked(document), _MOST_FAULTS):
            say(f"{file}: not checked: {gap}")
        if not faults:
            count = f"{len(document.runs)} run{'s' * (len(document.runs) != 1)}"
            scope = " (the record in this page, not the prose around it)" * bool(page.strip())
            say(f"{file}: ok, {count}{scope}")
    for fault in faults[:_MOST_FAULTS]:
        terminal.warn(f"{file}: {fault}")
    if len(faults) > _MOST_FAULTS:
        terminal.warn(f"{file}: and more faults")
    return not faults


def verify(arguments: argparse.Namespace) -> None:
    failed = 0
    for file in arguments.files:
        try:
            failed += not _verify(file)
        except (Error, OSError) as error:
            terminal.warn(f"{file}: {error.strerror}" if isinstance(error, OSError) else error)
            failed += 1
    if failed:
        raise Error(f"{failed} of {len(arguments.files)} files failed verification")


def compare(arguments: argparse.Namespace) -> None:
    groups = ranking.groups(_load(arguments.files))
    first_of: dict[str, int] = {}
    for number, group in enumerate(groups, 1):
        first, standings = group.first, group.standings()
        say(f"group {number}: {group.heading}, on {first.hardware}")
        say(f"comparison key {first.key or 'unknown without the workload'}")
        # An earlier group of the same problem is the one that a reader would compare it with.
        operation = first.workload["spec"]["operationSpecDigest"] if first.workload else ""
        other = first_of.setdefault(operation, number)
        other = other if other != number else 1
        for reason in ranking.why_apart(first, groups[other - 1].first):
            say(f"not comparable with group {other}: {reason}")
        rows = [
            (
                standing,
                standing.run.contender,
                standing.run.spec["observedAt"],
                text.milliseconds(standing.run.nanoseconds),
                text.interval(standing.run.interval),
                f"{behind.value:.2f}x",
            )
            for standing in standings
            if (behind := ranking.speedup(standings[0].run, standing.run))
        ]
        figures = (f"{first.statistic}, ms", "95% interval", "of the fastest's time")
        terminal.table(("rank", "contender", "observed"), figures, rows)
        if any(standing.tied for standing in standings):
            say("Runs marked = tie: their times cannot be told apart.")
        for run in group.runs:
            if why := ranking.why_unranked(run):
                say(f"{run.contender} is not ranked: {why}")
        say()


def write_report(arguments: argparse.Namespace) -> None:
    if not (found := _load(arguments.files)):
        raise Error("there is no run to report")
    target = Path(REPORT if arguments.output is None else arguments.output)
    report.require_writable(target)
    overwriting.require_unread(target, map(Path, arguments.files), overwriting.RENAME)
    if arguments.output is None:
        remedy = "name the file to write with -o"
        overwriting.require_own(target, report.is_page, "a report of tailfuse's", remedy)
    report.write(target, found)
    say(f"wrote {target}")
