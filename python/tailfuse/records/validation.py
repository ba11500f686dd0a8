"""Whether data has the form of a record: the schemas, and the registry's further rules."""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tailfuse._core import Error
from tailfuse.records import digests
from tailfuse.records.digests import Manifest
from tailfuse.records.reading import field_name
from tailfuse.records.text import brief

# A bundle's lists: the kind of their items, or of each part of an item.
LISTS: dict[str, Any] = {
    "projects": "SoftwareProject",
    "operations": "OperationSpec",
    "workloads": "WorkloadCase",
    "implementations": {"projectSlug": None, "manifest": "ImplementationRevision"},
    "runs": {
        "run": "BenchmarkRun",
        "protocol": "BenchmarkProtocol",
        "environment": "ExecutionEnvironment",
    },
}


class Fault(NamedTuple):
    field: str
    cause: str

    def __str__(self) -> str:
        return f"{self.field}: {self.cause}" if self.field else self.cause


def is_bare(data: dict[str, Any]) -> bool:
    return any(part in data for part in LISTS["runs"])


@functools.cache
def _validator(kind: str) -> Any:
    import jsonschema

    name = re.sub("(?<=.)(?=[A-Z])", "-", kind).lower()
    path = Path(__file__).with_name("schemas") / f"{name}.v1alpha1.schema.json"
    return jsonschema.Draft202012Validator(json.loads(path.read_bytes()))


def _rules(of: Manifest) -> Iterator[Fault]:
    spec = of["spec"]
    links = {f"spec.{name}": spec.get(name) for name in ("repository", "homepage")}
    for owner in ("harness", "projectRevision"):
        links[f"spec.{owner}.repository"] = spec.get(owner, {}).get("repository")
    links["spec.evidence.harness.repository"] = (
        spec.get("evidence", {}).get("harness", {}).get("repository")
    )
    for i, variant in enumerate(spec.get("buildVariants", ())):
        links[f"spec.buildVariants[{i}].install.repository"] = variant["install"].get("repository")
    for i, source in enumerate(of["metadata"].get("sourceRefs", ())):
        links[f"metadata.sourceRefs[{i}].url"] = source["url"]
    for field, link in links.items():
        if link is not None and not link.startswith("https://"):
            yield Fault(field, "is not an https address")

    if of["kind"] == "OperationSpec":
        for name, axis in spec["axes"].items():
            needed = {"constant": "value", "derived": "expression"}.get(axis["role"])
            if needed and needed not in axis:
                yield Fault(f"spec.axes.{name}", f"a {axis['role']} axis needs its {needed}")
        for side in ("inputs", "outputs"):
            for i, argument in enumerate(spec[side]):
                if ("tensor" in argument) == ("scalar" in argument):
                    yield Fault(f"spec.{side}[{i}]", "needs either tensor or scalar")

    durations = {"measurement.warmupDuration": spec.get("measurement", {}).get("warmupDuration", 0)}
    if "timing" in spec:
        latency = dict(spec["timing"]["latencyNs"])
        if "mean" not in latency and "median" not in latency:
            yield Fault("spec.timing.latencyNs", "needs a mean or a median")
        if len(ends := latency.pop("confidence95", [0, 0])) != 2:
            yield Fault("spec.timing.latencyNs.confidence95", f"has {len(ends)} items, not 2")
        latency |= {f"confidence95[{i}]": end for i, end in enumerate(ends[:2])}
        durations |= {f"timing.latencyNs.{name}": value for name, value in latency.items()}
    for field, duration in durations.items():
        try:
            digests.nanoseconds(duration)
        except Error as error:
            yield Fault(f"spec.{field}", f"{brief(duration)!r} {error}")


def _manifest_faults(data: Any, kind: str) -> Iterator[Fault]:
    if isinstance(data, dict) and data.get("kind", kind) != kind:
        yield Fault("kind", f"is {brief(repr(data['kind']))}, but a {kind} belongs here")
        return
    valid = True
    for error in _validator(kind).iter_errors(data):
        valid = False
        cause = error.message
        if error.validator == "anyOf":  # Its own message names no cause.
            cause = ", and ".join(each.message for each in error.context)
        yield Fault(field_name(error.absolute_path), brief(cause, 200))
    if valid:
        yield from _rules(data)


def _item_faults(item: Any, form: Any, place: str, valid: set[str]) -> Iterator[Fault]:
    def within(field: str) -> str:
        return ".".join(filter(None, (place, field)))

    if form is None:
        if not isinstance(item, str):
            yield Fault(place, "is not text")
    elif isinstance(form, str):
        # A bundle repeats its protocol and its environment beside every run.
        if (text := form + json.dumps(item)) not in valid:
            valid.add(text)
            for fault in _manifest_faults(item, form):
                valid.discard(text)
                yield Fault(within(fault.field), fault.cause)
    elif not isinstance(item, dict):
        yield Fault(place, f"is not an object with {', '.join(form)}")
    else:
        for name in form | item:
            if name not in form:
                yield Fault(within(brief(name)), "is an unknown field")
            elif name not in item:
                yield Fault(within(name), "is missing")
            else:
                yield from _item_faults(item[name], form[name], within(name), valid)


def faults(data: dict[str, Any]) -> Iterator[Fault]:
    valid: set[str] = set()
    if is_bare(data):
        yield from _item_faults(data, LISTS["runs"], "", valid)
    elif not any(data.get(name) for name in LISTS):
        yield Fault("", "holds neither a bundle's manifests nor run, protocol and environment")
    else:
        for name, items in data.items():
            if name not in LISTS:
                yield Fault(brief(name), f"is an unknown field; a bundle has {', '.join(LISTS)}")
            elif not isinstance(items, list):
                yield Fault(name, "is not a list")
            else:
                for i, item in enumerate(items):
                    yield from _item_faults(item, LISTS[name], f"{name}[{i}]", valid)
