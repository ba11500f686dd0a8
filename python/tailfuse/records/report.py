"""Runs as one HTML page that loads nothing and runs nothing, or as its chart alone."""

import html
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tailfuse import _extras, _files
from tailfuse._core import Error
from tailfuse.records import charts, digests, published, ranking, text
from tailfuse.records.ranking import Group
from tailfuse.records.runs import Run

_MOST_RUNS = 2000
_PREAMBLE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>tailfuse benchmark report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 64rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h2 { border-bottom: 2px solid #1c1c1c; margin-top: 2.5rem; }
svg { width: 100%; max-width: 54rem; height: auto; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-size: 13px; }
th, td { text-align: left; vertical-align: top; padding: .2rem .5rem;
         border-bottom: 1px solid #ddd; }
.figures { overflow-wrap: normal; font-variant-numeric: tabular-nums; }
.figures :is(th, td):nth-child(n+3) { text-align: right; }
.figures td:nth-child(n+3) { white-space: nowrap; }
.facts td:first-child { width: 35%; color: #555; }
.group { background: #f0f3f6; }
aside { background: #fbf6e9; border-left: 4px solid #e69f00; padding: .1rem 1rem 1rem;
        margin: 2.5rem 0; }
aside h2 { border: 0; margin-top: 1rem; }
</style>
<h1>Benchmark report</h1>"""
_COLUMNS = (
    "rank",
    "contender",
    "ms",
    "95% interval",
    "trials",
    "speed-up over it",
    "first call, ms",
    "peak memory",
    "largest error",
    "of tolerance",
)


def _tag(name: str, content: object, attributes: str = "") -> str:
    """The only way by which a record's text enters the page, the charts aside."""
    return f"<{name}{attributes}>{html.escape(text.printable(content))}</{name}>"


def _row(entries: Iterable[object], tag: str = "td") -> str:
    return f"<tr>{''.join(_tag(tag, each) for each in entries)}</tr>"


def _table(style: str, rows: Iterable[str]) -> str:
    return "\n".join([f'<div class="scroll"><table class="{style}">', *rows, "</table></div>"])


def _speedup(ours: Run | None, run: Run) -> str:
    found = ranking.speedup(ours, run) if ours and ours is not run else None
    if found is None:
        return "-"
    ends = " ({:.2f} to {:.2f})".format(*found.interval) if found.interval else ""
    return f"{found.value:.2f}x{ends}"


def _results(groups: Sequence[Group]) -> Iterator[str]:
    yield _row(_COLUMNS, "th")
    for group in groups:
        heading = f"{group.heading} ({group.first.statistic})"
        yield "<tr>" + _tag("th", heading, f' class="group" colspan="{len(_COLUMNS)}"') + "</tr>"
        ours = charts.subject(group)
        for standing in group.standings():
            run = standing.run
            times = (text.milliseconds(run.nanoseconds), text.interval(run.interval))
            yield _row(
                (
                    standing,
                    run.contender,
                    *(times if standing.rank else "--"),
                    run.timing.get("samples", "-"),
                    _speedup(ours, run),
                    text.milliseconds(run.measured("first_call")),
                    text.size(run.measured("peak_memory")),
                    text.number(run.spec.get("correctness", {}).get("maximumAbsoluteError")),
                    text.number(run.measured("tolerance_used")),
                )
            )


def _facts(value: Any, place: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _facts(item, f"{place}.{key}".lstrip("."))
    else:
        yield _row((place, str(value).lower() if isinstance(value, bool) else value))


def _section(groups: Sequence[Group]) -> Iterator[str]:
    first, runs = groups[0].first, [run for group in groups for run in group.runs]
    days = sorted({run.spec["observedAt"][:10] for run in runs})
    when = " to ".join(dict.fromkeys((days[0], days[-1])))
    yield _tag("h2", first.hardware)
    yield _tag("p", f"Harness: {first.protocol['spec']['harness']['name']}. Observed {when}.")
    if chart := charts.speedups(groups):
        yield from (_tag("h3", "Speed-ups"), chart)
    yield _tag("h3", "Times and errors")
    yield _table("figures", _results(groups))
    yield _tag("p", "Runs rank only under their own heading. An equals sign marks a tie.")
    for run in runs:
        if why := ranking.why_unranked(run):
            yield _tag("p", f"{run.problem}: {run.contender} is not ranked: {why}")
        elif run.remark:
            yield _tag("p", f"{run.problem}: {run.contender}: {run.remark}")
    yield _tag("h3", "Roofline")
    if chart := charts.roofline(groups):
        yield chart
        yield _tag(
            "p",
            "The roof is this machine's measured copy bandwidth and arithmetic rate. FLOPs are "
            "those of the direct method, so an algorithm that needs fewer can lie above it.",
        )
    else:
        yield _tag("p", "These runs do not give their FLOPs and bytes, or the machine's limits.")
    for name, manifest in (("Environment", first.environment), ("Protocol", first.protocol)):
        yield _tag("h3", name)
        yield _table("facts", _facts(manifest["spec"] | {"digest": digests.digest(manifest)}))


def _context(runs: Sequence[Run]) -> Iterator[str]:
    operations = {run.workload["spec"]["operationSpecDigest"] for run in runs if run.workload}
    rows = [
        _row(
            (
                f"{x.number}, batch {x.workload['spec']['axes']['batch_size']}",
                x.contender,
                x.hardware,
                text.milliseconds(x.mean_ns),
                text.interval(x.interval_ns),
            )
        )
        for x in published.problems()
        if digests.digest(x.operation) in operations
    ]
    if rows:
        yield "<aside>" + _tag("h2", "For context only: published H100 figures")
        yield _tag(
            "p",
            "KernelBench's timings of PyTorch (Stanford's Scaling Intelligence Lab, MIT licence), "
            "as KernelIndex publishes them. They come from their own hardware and harness, and "
            "no rank or speed-up on this page sets them against another's.",
        )
        titles = ("problem", "contender", "hardware", "mean, ms", "95% interval")
        yield _table("figures", [_row(titles, "th"), *rows]) + "</aside>"


def _by_setup(runs: Sequence[Run]) -> list[list[Group]]:
    if len(runs) > _MOST_RUNS:
        raise Error(f"a report holds at most {_MOST_RUNS} runs, not {len(runs)}")
    found: dict[tuple[str, str], list[Group]] = {}
    for group in ranking.groups(runs):
        spec = group.first.spec
        found.setdefault((spec["environmentDigest"], spec["protocolDigest"]), []).append(group)
    return list(found.values())


def page(runs: Sequence[Run]) -> str:
    sections = [line for groups in _by_setup(runs) for line in _section(groups)]
    return "\n".join([_PREAMBLE, *sections, *_context(runs), "</html>\n"])


def chart(runs: Sequence[Run]) -> str:
    drawn = [svg for groups in _by_setup(runs) if (svg := charts.speedups(groups))]
    if not drawn:
        raise Error("there is no speed-up to draw: no two ranked runs are comparable")
    if len(drawn) > 1:
        raise Error(f"a chart shows one protocol and environment; these runs have {len(drawn)}")
    return drawn[0]


def is_page(path: Path) -> bool:
    """Whether it starts as `page` does, down to the title."""
    start = _PREAMBLE.partition("<style>")[0].encode()
    with path.open("rb") as file:
        return file.read(len(start)) == start


def require_writable(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm", ".svg"):
        raise Error(f"{path}: a report's name must end in .html, or in .svg for its chart alone")
    _extras.require("plot", ["matplotlib"], "a report")
    _files.require_writable(path)


def write(path: Path, runs: Sequence[Run]) -> None:
    require_writable(path)
    _files.write_text(path, chart(runs) if path.suffix.lower() == ".svg" else page(runs))
