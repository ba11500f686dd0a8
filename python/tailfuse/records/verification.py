"""Whether a well-formed record agrees with itself: digests, links and statistics."""

import itertools
import math
import re
from collections.abc import Iterator

from tailfuse.records import digests, samples
from tailfuse.records.runs import Document, Run
from tailfuse.records.validation import Fault

_UNRESOLVED = "matches no {} in this bundle, nor a published one that tailfuse knows"
_ORDER = (
    ("minimum", "p05", "median", "p95", "maximum"),
    ("minimum", "mean", "maximum"),
)
_NATIVE = {"mean_ms": "mean", "min_ms": "minimum", "max_ms": "maximum"}
_PRINTED_DIGEST = re.compile(
    r"^[ \t]*(comparison key\s*)?(sha256:[0-9a-f]+)(?:…|\.\.\.)[ \t]*$", re.M
)


def _bundle_faults(document: Document) -> Iterator[Fault]:
    data = document.data
    slugs = {digests.slug(project["metadata"]["name"]) for project in data.get("projects", ())}
    links = {
        f"workloads[{i}].spec.operationSpecDigest": workload["spec"]["operationSpecDigest"]
        for i, workload in enumerate(data.get("workloads", ()))
    }
    for i, entry in enumerate(data.get("implementations", ())):
        if entry["projectSlug"] not in slugs:
            yield Fault(f"implementations[{i}].projectSlug", "names no project in this bundle")
        operation = entry["manifest"]["spec"]["operation"]["specDigest"]
        links[f"implementations[{i}].manifest.spec.operation.specDigest"] = operation
    for field, digest in links.items():
        if not document.find(digest, "OperationSpec"):
            yield Fault(field, _UNRESOLVED.format("operation"))
    taken: dict[str, str] = {}
    for i, operation in enumerate(data.get("operations", ())):
        digest = digests.digest(operation)
        if taken.setdefault(digests.slug(operation["metadata"]["name"]), digest) != digest:
            yield Fault(f"operations[{i}].metadata.name", "is the name of another operation")


def _link_faults(run: Run, *, bare: bool) -> Iterator[Fault]:
    for part, beside in (("protocol", run.protocol), ("environment", run.environment)):
        if run.spec[f"{part}Digest"] != (actual := digests.digest(beside)):
            yield Fault(f"{part}Digest", f"the {part} beside the run has the digest {actual}")
    for part, found in (("implementation", run.implementation), ("workload", run.workload)):
        if found is None and not bare:
            yield Fault(f"{part}Digest", _UNRESOLVED.format(part))
    if run.implementation and run.workload:
        operation = run.implementation["spec"]["operation"]["specDigest"]
        if operation != run.workload["spec"]["operationSpecDigest"]:
            yield Fault("implementationDigest", "implements another operation than the workload's")


def _result_faults(run: Run) -> Iterator[Fault]:
    measurements = run.spec.get("measurements", ())
    if run.status == "passed" and not (run.timing or measurements):
        yield Fault("timing", "a passed run needs timing or a measurement")
    seen = set()
    for i, each in enumerate(measurements):
        if (pair := (each["metric"], each["statistic"])) in seen:
            yield Fault(f"measurements[{i}]", f"repeats the {pair[1]} of {pair[0]}")
        seen.add(pair)
        if each["metric"] == "latency" and each["value"] < 0:
            yield Fault(f"measurements[{i}].value", "is a negative latency")
    policy = run.workload["spec"]["correctness"] if run.workload else {}
    matched = run.spec.get("correctness", {}).get("matchedRatio", 1)
    exceeded = _is_ours(run) and (matched < 1 or (run.measured("tolerance_used") or 0) > 1)
    if run.status == "passed" and (exceeded or matched < policy.get("requiredMatchedRatio", 0)):
        yield Fault("status", "is passed, but the run's own errors are outside the tolerance")


def _is_ours(run: Run) -> bool:
    family = run.protocol["spec"].get("comparability", {}).get("family", "")
    return bool(family.startswith("tailfuse_"))


def _is_kernelbenchs(run: Run) -> bool:
    return bool(run.spec.get("sourceNative", {}).get("source") == "kernelbench")


def _expected_interval(run: Run) -> list[int] | None:
    """None unless the run's convention is known, and it gives all that the formula needs."""
    mean, count = run.latency.get("mean"), run.timing.get("samples")
    deviation = run.measured("latency", "std")
    if not (_is_ours(run) or _is_kernelbenchs(run)) or mean is None or not count:
        return None
    if deviation is None or not 0 <= deviation < 2**53:
        return None
    return samples.interval(mean, deviation, count, run.latency.get("minimum", 0))


def _timing_faults(run: Run) -> Iterator[Fault]:
    latency, method = run.latency, run.protocol["spec"]["measurement"]
    if run.nanoseconds is None:
        yield Fault("timing.primaryStatistic", f"latencyNs has no {run.statistic}")
    for name in ("samples", "primaryStatistic"):
        if name in method and run.timing.get(name, method[name]) != method[name]:
            yield Fault(f"timing.{name}", f"the protocol says {method[name]}")
    for order in _ORDER:
        given = [name for name in order if name in latency]
        for low, high in itertools.pairwise(given):
            if latency[low] > latency[high]:
                yield Fault(f"timing.latencyNs.{low}", f"is above the {high}")

    if run.interval:
        field, (start, end) = "timing.latencyNs.confidence95", run.interval
        expected = _expected_interval(run)
        if start > end:
            yield Fault(field, "its ends are in the wrong order")
        elif run.nanoseconds is not None and not start <= run.nanoseconds <= end:
            yield Fault(field, f"does not hold the {run.statistic}")
        elif expected and max(abs(start - expected[0]), abs(end - expected[1])) > 1:
            yield Fault(field, f"the mean, the deviation and the count give {expected}")

    native = run.spec["sourceNative"].get("metrics", {}) if _is_kernelbenchs(run) else {}
    for theirs, ours in _NATIVE.items():
        both = theirs in native and ours in latency
        if both and not math.isclose(native[theirs] * 1e6, latency[ours], abs_tol=1):
            yield Fault(f"timing.latencyNs.{ours}", f"sourceNative has {theirs} {native[theirs]}")


def _sample_faults(run: Run) -> Iterator[Fault]:
    if (times := samples.embedded(run.timing)) is None:
        if _is_ours(run) and run.timing.get("rawSamples", {}).get("uri", "").startswith("data:"):
            yield Fault("timing.rawSamples.uri", "does not hold a plain list of whole nanoseconds")
        return
    if samples.embed(times) != run.timing["rawSamples"]:
        yield Fault("timing.rawSamples.digest", "is not the digest of the samples")
    if run.timing.get("samples", len(times)) != len(times):
        yield Fault("timing.samples", f"rawSamples holds {len(times)}")
    if not _is_ours(run):
        return
    for name, value in samples.latency(times).items():
        if run.latency.get(name) != value:
            yield Fault(f"timing.latencyNs.{name}", f"the raw samples give {value}")
    if run.measured("latency", "std") != (deviation := samples.deviation(times)):
        yield Fault("measurements", f"the raw samples give a deviation of {deviation}")


def _page_faults(page: str, run: Run) -> Iterator[Fault]:
    """A page prints the leading digits of the run's digest and of its comparison key."""
    for label, printed in _PRINTED_DIGEST.findall(page):
        what, actual = ("key", run.key) if label else ("digest", run.digest)
        if actual and not actual.startswith(printed):
            yield Fault("run.spec", f"its {what} is {actual}, but the page prints {printed}")


def verify(document: Document) -> list[Fault]:
    """Return every fault, and leave each run's own in its `faults`."""
    faults = list(_bundle_faults(document))
    for run in document.runs:
        found = [*_link_faults(run, bare=document.bare), *_result_faults(run)]
        if run.timing:
            found += [*_timing_faults(run), *_sample_faults(run)]
        run.faults = [Fault(f"{run.place}run.spec.{field}", cause) for field, cause in found]
        if document.bare:
            run.faults += _page_faults(document.page, run)
        faults += run.faults
    return faults


def unchecked(document: Document) -> Iterator[Fault]:
    """What the record does not give the means to check."""
    for run in document.runs:
        for part, found in (("implementation", run.implementation), ("workload", run.workload)):
            if found is None and document.bare:
                yield Fault(f"run.spec.{part}Digest", f"a bare record does not hold its {part}")
        if "rawSamples" in run.timing and samples.embedded(run.timing) is None:
            field = f"{run.place}run.spec.timing.rawSamples"
            yield Fault(field, "its link does not hold a plain list of whole nanoseconds")
        if run.interval and not _expected_interval(run):
            field = f"{run.place}run.spec.timing.latencyNs.confidence95"
            yield Fault(field, "its method or its deviation is unknown")
