"""The digests by which manifests name each other, as KernelIndex computes them."""

import hashlib
import re
from typing import Any

from tailfuse._core import Error

API_VERSION = "kernelindex.dev/v1alpha1"
Manifest = dict[str, Any]

_NANOSECONDS = {"ns": 1, "us": 1e3, "µs": 1e3, "ms": 1e6, "s": 1e9}
_LARGEST_INTEGER = 2**53 - 1


def manifest(kind: str, metadata: dict[str, Any], spec: dict[str, Any]) -> Manifest:
    """Unknown values, given as None, are left out."""

    def known(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: known(item) for key, item in value.items() if item is not None}
        return [known(item) for item in value] if isinstance(value, list) else value

    return {
        "apiVersion": API_VERSION,
        "kind": kind,
        "metadata": known(metadata),
        "spec": known(spec),
    }


def slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:100]


def of_bytes(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def canonical(value: Any) -> bytes:
    import rfc8785

    return rfc8785.dumps(value)


def nanoseconds(duration: float | str) -> int:
    """A string is scaled in floating point, as the registry does, so "8.29 ms" is refused."""
    if not isinstance(duration, str):
        return int(duration)
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)\s?(ns|us|µs|ms|s)", duration)
    value = float(found[1]) * _NANOSECONDS[found[2]] if found else None
    if value is None or value > _LARGEST_INTEGER or not value.is_integer():
        raise Error("is not a whole number of nanoseconds in floating point; write an integer")
    return int(value)


def normalised_spec(of: Manifest) -> dict[str, Any]:
    spec = dict(of["spec"])
    if of["kind"] == "BenchmarkRun" and "timing" in spec:
        latency = {
            name: list(map(nanoseconds, value)) if isinstance(value, list) else nanoseconds(value)
            for name, value in spec["timing"]["latencyNs"].items()
        }
        spec["timing"] = spec["timing"] | {"latencyNs": latency}
    elif of["kind"] == "BenchmarkProtocol" and "warmupDuration" in spec["measurement"]:
        duration = nanoseconds(spec["measurement"]["warmupDuration"])
        spec["measurement"] = spec["measurement"] | {"warmupDuration": duration}
    elif of["kind"] == "ImplementationRevision":
        spec["support"] = {
            name: sorted(set(items), key=lambda item: item.encode("utf-16-be"))
            for name, items in spec["support"].items()
        }
    return spec


def digest(of: Manifest) -> str:
    identity = {"apiVersion": of["apiVersion"], "kind": of["kind"], "spec": normalised_spec(of)}
    return of_bytes(canonical(identity))


def comparison_key(run: Manifest, workload: Manifest, metric: str) -> str:
    parts = {
        "v": 1,
        "operation": workload["spec"]["operationSpecDigest"],
        "workload": run["spec"]["workloadDigest"],
        "protocol": run["spec"]["protocolDigest"],
        "environment": run["spec"]["environmentDigest"],
        "correctness": of_bytes(canonical({"correctness": workload["spec"]["correctness"]})),
        "metric": metric,
    }
    return of_bytes(canonical(parts))
