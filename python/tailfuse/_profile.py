"""What `tailfuse.profile` and `Program.profile` return."""

import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tailfuse import _files, _profile_table, _trace_file
from tailfuse._profile_table import Row
from tailfuse._timeline import Span, Timeline


def _total(spans: Sequence[Span]) -> Row:
    """Parts of a batch that ran side by side each held only their share of the threads."""
    first = spans[0]
    return Row(
        names=first.names,
        ops=first.ops,
        region=first.region,
        stage=first.stage,
        shape=first.shape,
        algorithm=", then ".join(dict.fromkeys(span.algorithm for span in spans)),
        runs=len(spans),
        seconds=sum(span.seconds / span.abreast for span in spans),
        flops=sum(span.flops for span in spans),
        bytes=sum(span.bytes for span in spans),
    )


def _rows(call: Timeline) -> dict[object, Row]:
    """A call that falls back on another plan has two stages of each number."""
    groups: dict[object, list[Span]] = defaultdict(list)
    for span in call.spans():
        groups[span.region, span.stage, span.ops, span.names].append(span)
    return {key: _total(spans) for key, spans in groups.items()}


class Profile:
    """Where the time of a call goes. Print it for a table.

    `seconds` is the median time of a call. `rows` has each stage and each op or part that another
    library ran, slowest first, with its own median time.
    """

    def __init__(self, calls: Sequence[Timeline]) -> None:
        middle = sorted(calls, key=lambda call: call.seconds)[len(calls) // 2]
        tables = [_rows(call) for call in calls]
        rows = [
            replace(row, seconds=statistics.median(t[key].seconds for t in tables if key in t))
            for key, row in tables[calls.index(middle)].items()
        ]
        self.rows = sorted(rows, key=lambda row: -row.seconds)
        self.seconds = middle.seconds
        self._spans = list(middle.spans())
        self._calls, self._threads = len(calls), middle.threads
        self._rest = statistics.median(
            max(call.seconds - sum(row.seconds for row in table.values()), 0)
            for call, table in zip(calls, tables, strict=True)
        )

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the median call in Chrome's trace format."""
        _files.write_text(Path(path), _trace_file.text(self._spans, self.seconds))

    def __str__(self) -> str:
        heading = f"{1e3 * self.seconds:.3f} ms a call, the median of {self._calls}"
        return f"{heading}\n{_profile_table.text(self.rows, self._rest, self._threads)}"

    __repr__ = __str__
