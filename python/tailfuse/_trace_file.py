"""A call in Chrome's trace format, which Perfetto reads too."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tailfuse._timeline import Span

_OPENING = '{"otherData": {"writer": "tailfuse"}, "displayTimeUnit": "ms", "traceEvents": '


def _event(span: Span, category: str) -> dict[str, Any]:
    """Track 0 is the caller's, and has the stages that all threads share."""
    event = {"name": span.names[0] if span.names else span.ops, "cat": category, "ph": "X"}
    place = {"pid": 0, "tid": span.thread + 1, "ts": 1e6 * span.start, "dur": 1e6 * span.seconds}
    details = ("region", "stage", "names", "ops", "shape", "algorithm", "flops", "bytes")
    return {**event, **place, "args": {key: getattr(span, key) for key in details if span.stage}}


def _track(thread: int) -> dict[str, Any]:
    title = "call" if thread < 0 else f"thread {thread}"
    return {"name": "thread_name", "ph": "M", "pid": 0, "tid": thread + 1, "args": {"name": title}}


def text(spans: Sequence[Span], seconds: float) -> str:
    events = [
        *map(_track, sorted({-1, *(span.thread for span in spans)})),
        _event(Span("call", 0, seconds), "call"),
        *(_event(span, "stage" if span.stage else span.library) for span in spans),
    ]
    return f"{_OPENING}{json.dumps(events)}}}\n"


def is_own(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING.encode()
