"""Trial times in nanoseconds: their statistics, and how a run carries them."""

import math
import re
import statistics
from collections.abc import Sequence
from typing import Any

from tailfuse.records import digests

_PREFIX = "data:application/json,"
_LONGEST_URI = 2000
_WHOLE = "(?:0|[1-9][0-9]{0,15})"


def _rounded(value: float) -> int:
    return math.floor(value + 0.5)


def interval(mean: float, deviation: float, count: int, minimum: float) -> list[int]:
    """The mean's 95% interval, by the convention of KernelIndex's KernelBench records."""
    half = 1.96 * deviation / math.sqrt(count)
    return [_rounded(max(mean - half, minimum)), _rounded(mean + half)]


def deviation(samples: Sequence[int]) -> int:
    return _rounded(statistics.pstdev(samples))


def latency(samples: Sequence[int]) -> dict[str, Any]:
    mean, minimum = _rounded(statistics.fmean(samples)), min(samples)
    found: dict[str, Any] = {
        "mean": mean,
        "median": _rounded(statistics.median(samples)),
        "minimum": minimum,
        "maximum": max(samples),
    }
    if len(samples) > 1:  # One trial says nothing of the spread.
        found["confidence95"] = interval(mean, deviation(samples), len(samples), minimum)
    return found


def embed(samples: Sequence[int]) -> dict[str, str] | None:
    """A link that holds its own data, or None if that would be too long for the schema."""
    text = f"[{','.join(map(str, samples))}]"
    if len(_PREFIX + text) > _LONGEST_URI:
        return None
    return {"uri": _PREFIX + text, "digest": digests.of_bytes(text.encode())}


def embedded(timing: dict[str, Any]) -> list[int] | None:
    uri = timing.get("rawSamples", {}).get("uri", "")
    found = re.fullmatch(rf"{_PREFIX}\[({_WHOLE}(?:,{_WHOLE})*)\]", uri)
    return [int(word) for word in found[1].split(",")] if found else None
