"""Speed-ups and rooflines as SVG. The same runs always give the same text."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from tailfuse import _extras
from tailfuse.records import ranking
from tailfuse.records.ranking import Group, Speedup
from tailfuse.records.runs import Run
from tailfuse.records.text import brief, printable

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#777777")
_MARKERS = "osD^vPX"
_WIDTH = 8.0  # Inches.
_ROW = 0.2
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tailfuse",
    "text.parse_math": False,  # A dollar sign in a record is a dollar sign.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "legend.frameon": False,
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def _label(text: str, most: int = 32) -> str:
    return brief(printable(text), most)


@contextlib.contextmanager
def _axes(height: float) -> Iterator[Any]:
    _extras.require("plot", ["matplotlib"], "a report")
    from matplotlib import figure, style

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The reader's fonts draw the text, not ours.
        yield figure.Figure(figsize=(_WIDTH, height), layout="constrained").add_subplot()


def _svg(axes: Any, legend: dict[str, Any]) -> str:
    names = list(map(_label, legend))
    columns = 5 if max(map(len, names)) <= 20 and len(names) <= 5 else 3
    place = {"loc": "outside lower center", "ncols": columns, "columnspacing": 1.2}
    axes.figure.legend(list(legend.values()), names, handlelength=1.2, **place)
    text = io.StringIO()
    axes.figure.savefig(text, format="svg", metadata=_NO_METADATA)
    return "<svg" + text.getvalue().partition("<svg")[2]


def _palette(groups: Sequence[Group]) -> dict[str, int]:
    names = dict.fromkeys(run.contender for group in groups for run in group.runs)
    return {name: i % len(_COLOURS) for i, name in enumerate(names)}


def subject(group: Group) -> Run | None:
    """The run whose speed-ups are shown: tailfuse's latest, or the fastest where it has none."""
    ours = [run for run in group.runs if run.contender == "tailfuse"]
    if ours:
        return max(ours, key=lambda run: str(run.spec["observedAt"]))
    best = group.standings()[0]
    return best.run if best.rank else None


def _bars(group: Group) -> list[tuple[Run, Speedup]]:
    if (ours := subject(group)) is None:
        return []
    peers = [run for run in group.runs if run is not ours and run.project != "tailfuse"]
    return [(run, found) for run in peers if (found := ranking.speedup(ours, run))]


def speedups(groups: Sequence[Group]) -> str | None:
    """For groups of one protocol and environment. None if no group has two ranked runs."""
    shown = [(group, bars) for group in groups if (bars := _bars(group))]
    if not shown:
        return None
    palette = _palette(groups)
    every = [end for _, bars in shown for _, x in bars for end in (x.value, *(x.interval or ()))]
    logarithmic = max(every) > 20
    with _axes(1.5 + _ROW * sum(len(bars) + 0.8 for _, bars in shown)) as axes:
        legend, middles, y = {}, [], 0.0
        for _, bars in shown:
            middles.append(y + (len(bars) - 1) / 2)
            for run, (value, ends) in bars:
                colour = _COLOURS[palette[run.contender]]
                start = int(logarithmic)  # A logarithmic axis has no zero, so bars start at parity.
                bar = axes.barh(y, value - start, 0.85, left=start, color=colour)
                legend[run.contender] = bar
                if ends:
                    axes.plot(ends, (y, y), color="black", linewidth=0.9, marker="|", markersize=5)
                place = {"xytext": (4, 0), "textcoords": "offset points", "va": "center"}
                axes.annotate(f"{value:.2f}x", (max(value, start, *(ends or ())), y), **place)
                y += 1
            y += 0.8
        axes.set_yticks(middles, [_label(group.heading) for group, _ in shown])
        axes.set_ylim(y - 1, -0.8)
        if logarithmic:
            axes.set_xscale("log")
            axes.set_xlim(min(0.8, min(every) / 1.2), 2 * max(every))
            _plain_ticks(axes.xaxis)
        else:
            axes.set_xlim(0, 1.12 * max(1, *every))
        axes.axvline(1, color="#444444", linewidth=0.8, linestyle="--", zorder=0)
        subjects = {ours.contender for group, _ in shown if (ours := subject(group))}
        who = _label(subjects.pop()) if len(subjects) == 1 else "each group's leading run"
        axes.set_xlabel(f"speed-up of {who}, with the span of the 95% intervals")
        axes.set_title(_label(shown[0][0].first.hardware, 80), loc="left", fontsize=10)
        return _svg(axes, {f"over {name}": legend[name] for name in palette if name in legend})


def _plain_ticks(axis: Any) -> None:
    from matplotlib import ticker

    low, high = axis.get_view_interval()
    if high < 1000 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def _figure(run: Run, metric: str) -> float | None:
    """Only what a logarithmic axis can hold."""
    value = run.measured(metric)
    return value if value and 1 <= value < 1e30 else None


def roofline(groups: Sequence[Group]) -> str | None:
    """None unless runs give their FLOPs and bytes, and the machine's measured limits."""
    runs = [run for group in groups for run in group.runs if not ranking.why_unranked(run)]
    points = [
        (run, flops / moved, flops / run.nanoseconds)
        for run in runs
        if run.nanoseconds
        and (flops := _figure(run, "work"))
        and (moved := _figure(run, "least_traffic"))
    ]
    peak, bandwidth = (
        max((_figure(run, metric) or 0 for run in runs), default=0) / 1e9
        for metric in ("machine_rate", "machine_bandwidth")
    )
    if not (points and peak and bandwidth):
        return None
    palette, ridge = _palette(groups), peak / bandwidth
    left = min(ridge, *(x for _, x, _ in points)) / 2
    right = max(ridge, *(x for _, x, _ in points)) * 2
    with _axes(4.6) as axes:
        roof = (left, ridge, right), (left * bandwidth, peak, peak)
        legend = {f"{bandwidth:.0f} GB/s, {peak:.0f} GFLOP/s": axes.loglog(*roof, "k-")[0]}
        tops: dict[str, tuple[float, float]] = {}
        for run, x, y in points:
            i = palette[run.contender]
            (legend[run.contender],) = axes.plot(x, y, _MARKERS[i], color=_COLOURS[i], alpha=0.85)
            tops[run.problem] = max(tops.get(run.problem, (x, y)), (x, y))
        for name, top in tops.items() if len(tops) <= 20 else ():
            axes.annotate(_label(name), top, xytext=(6, -3), textcoords="offset points")
        for axis in (axes.xaxis, axes.yaxis):
            _plain_ticks(axis)
        axes.grid(which="both", color="#eeeeee")
        axes.set_xlabel("FLOPs for each byte of inputs, weights and outputs")
        axes.set_ylabel("GFLOP/s")
        return _svg(axes, legend)
