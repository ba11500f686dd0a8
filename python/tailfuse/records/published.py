"""The KernelBench problems that KernelIndex has published, with their figures on an H100."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

from tailfuse.records import digests
from tailfuse.records.digests import Manifest


@dataclass(frozen=True)
class Published:
    number: str
    operation: Manifest
    workload: Manifest
    implementation: Manifest
    contender: str
    hardware: str
    mean_ns: int
    interval_ns: tuple[int, int]


@functools.cache
def problems() -> list[Published]:
    data = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return [
        Published(number, x["operation"], x["workload"], x["implementation"], **x["figure"])
        for number, x in data["problems"].items()
    ]


@functools.cache
def catalogue() -> dict[str, Manifest]:
    """By digest, the manifests that a record may name without holding them."""
    manifests = [each for x in problems() for each in (x.operation, x.workload, x.implementation)]
    return {digests.digest(each): each for each in manifests}
