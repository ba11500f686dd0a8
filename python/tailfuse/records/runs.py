"""A run together with the manifests that it names, and the documents that hold runs."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tailfuse._core import Error
from tailfuse.records import digests, published, reading, validation
from tailfuse.records.digests import Manifest
from tailfuse.records.validation import Fault


@dataclass(eq=False)
class Run:
    manifest: Manifest
    protocol: Manifest
    environment: Manifest
    implementation: Manifest | None = None  # These two are None where a link leads nowhere.
    workload: Manifest | None = None
    project: str | None = None
    place: str = ""  # What precedes `run`, `protocol` and `environment` in the name of a field.
    faults: list[Fault] = field(default_factory=list)

    @functools.cached_property
    def spec(self) -> dict[str, Any]:
        return digests.normalised_spec(self.manifest)

    @functools.cached_property
    def digest(self) -> str:
        return digests.digest(self.manifest)

    @property
    def status(self) -> str:
        return str(self.spec["status"])

    @property
    def title(self) -> str:
        return title(self.manifest)

    @property
    def remark(self) -> str | None:
        remark: str | None = self.manifest["metadata"].get("description")
        return remark

    @property
    def contender(self) -> str:
        if labelled := self.label("contender"):
            return labelled
        if self.implementation is None:
            return self.title
        return str(self.implementation["spec"]["callable"].get("interface") or self.title)

    @property
    def problem(self) -> str:
        named = title(self.workload) if self.workload else self.spec["workloadDigest"][:19]
        return self.label("problem") or named

    @property
    def batch(self) -> int | None:
        return self.workload["spec"]["axes"].get("batch_size") if self.workload else None

    @property
    def hardware(self) -> str:
        hardware = self.environment["spec"]["hardware"]
        return " ".join(filter(None, (hardware["product"], hardware.get("formFactor"))))

    @property
    def timing(self) -> dict[str, Any]:
        return dict(self.spec.get("timing", {}))

    @property
    def latency(self) -> dict[str, Any]:
        return dict(self.timing.get("latencyNs", {}))

    @property
    def statistic(self) -> str:
        return str((self.timing or self.protocol["spec"]["measurement"])["primaryStatistic"])

    @property
    def nanoseconds(self) -> int | None:
        value = self.latency.get(self.statistic)
        return value if isinstance(value, int) else None

    @property
    def interval(self) -> tuple[int, int] | None:
        ends = self.latency.get("confidence95")
        return (ends[0], ends[1]) if ends else None

    @property
    def metric(self) -> str:
        return f"latency:{self.statistic}:ns"

    @property
    def key(self) -> str | None:
        if self.workload is None:
            return None
        return digests.comparison_key(self.manifest, self.workload, self.metric)

    def label(self, name: str) -> str | None:
        found: str | None = self.manifest["metadata"].get("labels", {}).get(name)
        return found

    def measured(self, metric: str, statistic: str | None = None) -> float | None:
        for each in self.spec.get("measurements", ()):
            if each["metric"] == metric and statistic in (None, each["statistic"]):
                return float(each["value"])
        return None


def title(of: Manifest) -> str:
    return str(of["metadata"].get("title") or of["metadata"]["name"])


class Document:
    """A bundle or a bare record in which `validation` found no fault."""

    def __init__(self, data: dict[str, Any], page: str = "") -> None:
        self.data = data
        self.page = page
        self.bare = validation.is_bare(data)
        self._held = dict(published.catalogue())
        self._held |= {
            digests.digest(x): x for x in data.get("operations", []) + data.get("workloads", [])
        }
        projects = {}
        for entry in data.get("implementations", ()):
            digest = digests.digest(entry["manifest"])
            self._held[digest], projects[digest] = entry["manifest"], entry["projectSlug"]
        self.runs = [
            Run(
                entry["run"],
                entry["protocol"],
                entry["environment"],
                self.find(entry["run"]["spec"]["implementationDigest"], "ImplementationRevision"),
                self.find(entry["run"]["spec"]["workloadDigest"], "WorkloadCase"),
                projects.get(entry["run"]["spec"]["implementationDigest"]),
                "" if self.bare else f"runs[{i}].",
            )
            for i, entry in enumerate([data] if self.bare else data.get("runs", ()))
        ]

    def find(self, digest: str, kind: str) -> Manifest | None:
        found = self._held.get(digest)
        return found if found and found["kind"] == kind else None


def load(path: Path) -> Document:
    data, page = reading.read(path)
    if fault := next(validation.faults(data), None):
        raise Error(f"{path}: {fault}")
    return Document(data, page)
