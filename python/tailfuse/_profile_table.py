"""A profile's rows, and their table."""

import functools
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from tailfuse import _core
from tailfuse.records.text import printable

_WIDEST_OPS = 32
_STAGE_FIGURES = ("ms", "share", "of peak", "of bandwidth", "runs", "stage")
_STAGE_WORDS = ("name", "ops", "shape", "algorithm")


@dataclass(frozen=True)
class Row:
    """All the runs that one stage has in a call, or an op or a part outside the engine."""

    names: tuple[str, ...]  # The user's modules or nodes. Any contraction's comes first.
    ops: str
    region: int  # From 1, as is the stage. Both are 0 outside the engine.
    stage: int
    shape: tuple[int, ...]
    algorithm: str
    runs: int
    seconds: float
    flops: float  # That the direct method needs.
    bytes: float


@functools.cache
def _limits() -> tuple[float, float]:
    limits = _core.measure_peak(), _core.measure_bandwidth()
    _core.empty_cache()  # Or the pool would keep the large buffer of the second.
    return limits


def _aligned(figures: Sequence[str], words: Sequence[str], rows: list[list[str]]) -> list[str]:
    table = [[*figures, *words], *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    pads = [str.rjust] * len(figures) + [str.ljust] * len(words)
    return [
        "  ".join(pad(x, width) for pad, x, width in zip(pads, row, widths, strict=True)).rstrip()
        for row in table
    ]


def _time(seconds: float, whole: float) -> list[str]:
    return [f"{1e3 * seconds:.3f}", f"{seconds / whole:.1%}"]


def _share(amount: float, seconds: float, limit: float) -> str:
    return f"{amount / seconds / limit:.0%}" if amount and seconds else "-"


def _stages(rows: Sequence[Row], whole: float, threads: int) -> list[str]:
    peak, bandwidth = _limits()
    peak *= min(threads / _core.machine().threads, 1)
    has_regions = any(row.region > 1 for row in rows)
    cells = [
        [
            *_time(row.seconds, whole),
            _share(row.flops, row.seconds, peak),
            _share(row.bytes, row.seconds, bandwidth),
            str(row.runs),
            f"{row.region}.{row.stage}" if has_regions else str(row.stage),
            "".join(row.names[:1]) + f" +{len(row.names) - 1}" * (len(row.names) > 1),
            textwrap.shorten(row.ops, _WIDEST_OPS, placeholder=" ..."),
            "x".join(map(str, row.shape)),
            row.algorithm,
        ]
        for row in rows
    ]
    limits = f"peak {peak / 1e9:.0f} GFLOP/s, memory bandwidth {bandwidth / 1e9:.0f} GB/s"
    return [
        f"{threads} thread{'s' * (threads > 1)}, {limits}",
        "",
        *_aligned(_STAGE_FIGURES, _STAGE_WORDS, cells),
    ]


def text(rows: Sequence[Row], rest: float, threads: int) -> str:
    """`rest` is the time that is in no row."""
    whole = rest + sum(row.seconds for row in rows)
    stages = [row for row in rows if row.stage]
    lines = _stages(stages, whole, threads) if stages else ["no stage runs in tailfuse"]
    outside = [[*_time(x.seconds, whole), str(x.runs), x.ops] for x in rows if not x.stage]
    outside.append([*_time(rest, whole), "", "the rest: Python, allocation and waiting"])
    return "\n".join(
        [*lines, "", *_aligned(("ms", "share", "runs"), ("outside the stages",), outside)]
    )
