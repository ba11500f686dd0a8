"""Which runs may be compared, their order, and why others may not."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tailfuse.records.runs import Run
from tailfuse.records.text import brief

_MOST_DIFFERENCES = 3


class Speedup(NamedTuple):
    value: float
    interval: tuple[float, float] | None


class Standing(NamedTuple):
    run: Run
    rank: int | None
    tied: bool = False

    def __str__(self) -> str:
        return "-" if self.rank is None else f"{'=' * self.tied}{self.rank}"


def why_unranked(run: Run) -> str | None:
    if run.faults:
        return f"it fails verification: {run.faults[0]}"
    if run.status != "passed":
        return ": ".join(filter(None, (run.status, run.remark)))
    return None if run.nanoseconds else "it has no latency"


def speedup(run: Run, other: Run) -> Speedup | None:
    """Of `run` over `other`. The interval spans every ratio of their own two intervals."""
    if why_unranked(run) or why_unranked(other) or not (run.nanoseconds and other.nanoseconds):
        return None
    ends = None
    if run.interval and other.interval and run.interval[0] and other.interval[0]:
        ends = other.interval[0] / run.interval[1], other.interval[1] / run.interval[0]
    return Speedup(other.nanoseconds / run.nanoseconds, ends)


@dataclass
class Group:
    runs: list[Run]

    @property
    def first(self) -> Run:
        """A run that can speak for the group, as one with faults may not."""
        return min(self.runs, key=lambda run: (bool(run.faults), run.workload is None))

    @property
    def heading(self) -> str:
        run = self.first
        name = f"problem {run.problem}" if run.problem.isdecimal() else run.problem
        return name + ("" if run.batch is None else f", batch {run.batch}")

    def standings(self) -> list[Standing]:
        """Fastest first. A run ties with those before it if its interval overlaps one of theirs."""
        ranked = [run for run in self.runs if not why_unranked(run)]
        by_value = any("sourceNative" in run.spec for run in ranked)
        ties: list[list[Run]] = []
        reach = -math.inf
        for run in sorted(ranked, key=lambda run: run.nanoseconds or 0):
            low, high = (not by_value and run.interval) or (run.nanoseconds or 0,) * 2
            if low > reach:
                ties.append([])
            ties[-1].append(run)
            reach = max(reach, high)
        found: list[Standing] = []
        for tie in ties:
            found += [Standing(run, len(found) + 1, len(tie) > 1) for run in tie]
        return found + [Standing(run, None) for run in self.runs if why_unranked(run)]


def groups(runs: Iterable[Run]) -> list[Group]:
    """The workload's digest covers the other parts of a comparison key, so need not resolve."""
    found: dict[tuple[str, ...], dict[tuple[str, bool], Run]] = {}
    for run in runs:
        parts = (run.spec[f"{part}Digest"] for part in ("workload", "protocol", "environment"))
        # The same run in two files is one run.
        found.setdefault((*parts, run.metric), {}).setdefault((run.digest, bool(run.faults)), run)
    return [Group(list(members.values())) for members in found.values()]


def _differences(a: Any, b: Any, place: str = "") -> Iterator[str]:
    if isinstance(a, dict) and isinstance(b, dict):
        for key in a | b:
            yield from _differences(a.get(key), b.get(key), f"{place}.{key}".lstrip("."))
    elif a != b:
        shown = ("absent" if value is None else brief(value, 50) for value in (a, b))
        yield f"{place} is {' against '.join(shown)}"


def why_apart(a: Run, b: Run) -> list[str]:
    """One line for each part of the comparison key in which two runs differ."""
    reasons = []
    for part in ("workload", "protocol", "environment"):
        if a.spec[f"{part}Digest"] == b.spec[f"{part}Digest"]:
            continue
        specs = [(getattr(run, part) or {}).get("spec", {}) for run in (a, b)]
        if all(specs) and len({spec.get("operationSpecDigest") for spec in specs}) > 1:
            reasons.append(f"the operation differs: {a.problem} against {b.problem}")
            continue
        listed = list(_differences(specs[0], specs[1])) if all(specs) else []
        if len(listed) > _MOST_DIFFERENCES:
            listed[_MOST_DIFFERENCES:] = [f"and {len(listed) - _MOST_DIFFERENCES} more"]
        reasons.append(f"the {part} differs: {'; '.join(listed) or 'its digest is another'}")
    if a.metric != b.metric:
        reasons.append(f"the metric differs: {a.metric} against {b.metric}")
    return reasons
