"""A benchmark in KernelIndex's terms."""

import functools
import math
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import tailfuse
from tailfuse import _core
from tailfuse._program import is_onnx
from tailfuse.bench import check, jobs, machine, references
from tailfuse.bench.contenders import Contender
from tailfuse.bench.devices import Limits
from tailfuse.bench.problems import SEED
from tailfuse.bench.protocol import CHECKS, FEWEST_TRIALS, FLUSH_BYTES, MOST_TRIALS, Protocol
from tailfuse.bench.sizing import Problem, Tensor
from tailfuse.records import digests, published, samples
from tailfuse.records.bundle import Setup
from tailfuse.records.digests import Manifest, manifest, slug
from tailfuse.records.text import brief, printable

METHOD_VERSION = 1  # A change to how runs are measured, or to their metrics, needs a new one.
_COMPARATOR = "elementwise_close"
_POLICY = {
    "comparator": _COMPARATOR,
    "maxAbsoluteError": check.TOLERANCE,
    "maxRelativeError": check.TOLERANCE,
    "requiredMatchedRatio": 1,
    "nanPolicy": "exact_match",
    "infinityPolicy": "exact_match",
}
_RMS_COMPARATOR = "rms_error_against_eager"
# By package: the project's name, its repository and its licence.
_PROJECTS = {
    "torch": ("PyTorch", "https://github.com/pytorch/pytorch", "BSD-3-Clause"),
    "onnxruntime": ("ONNX Runtime", "https://github.com/microsoft/onnxruntime", "MIT"),
    "openvino": ("OpenVINO", "https://github.com/openvinotoolkit/openvino", "Apache-2.0"),
}
_INTERFACES = {"eager": "torch_eager", "inductor": "torch_compile_inductor"}


def _text(value: object, most: int = 190) -> str:
    return brief(printable(value), most)


def _name(*parts: object) -> str:
    return "-".join(filter(None, (slug(str(part))[:60].strip("-") for part in parts)))[:200]


def short_name(problem: Problem) -> str:
    return _text(Path(problem.name).stem, 90)


def _published(problem: Problem) -> published.Published | None:
    """By its number if it is built in, and by its contents if it is a file. All are in float32."""
    for each in () if problem.has_16_bits else published.problems():
        source = each.operation["spec"]["reference"]["artifact"]["digest"]
        if problem.name == each.number or problem.source_digest == source:
            shape = each.workload["spec"]["tensors"]["input_1"]["shape"]
            if [x.shape[1:] for x in problem.inputs] == [shape[1:]]:
                return each
    return None


def _axis_names(tensor: Tensor) -> list[str]:
    return [f"{tensor.name}_{axis}" for axis in range(len(tensor.shape))]


def _language(problem: Problem) -> str:
    return "python" if problem.graph_text is None else "onnx" if is_onnx(problem.name) else "tfg"


def _operation(problem: Problem) -> Manifest:
    def argument(tensor: Tensor, shape: list[Any]) -> dict[str, Any]:
        if not shape:
            return {"name": tensor.name, "scalar": {"dtype": tensor.dtype}}
        return {"name": tensor.name, "tensor": {"shape": shape, "dtype": tensor.dtype}}

    spec = {
        "family": "fused",
        "axes": {name: {"role": "variable", "type": "integer"} for name in _axes(problem)},
        "inputs": [
            argument(x, ["batch_size", *x.shape[1:]] if x.batched else x.shape)
            for x in problem.inputs
        ],
        "outputs": [argument(y, _axis_names(y)) for y in problem.outputs],
        "semantics": {"mutation": "none", "determinism": "unspecified"},
        "reference": {
            "language": _language(problem),
            "artifact": {"uri": f"urn:{problem.source_digest}", "digest": problem.source_digest},
        },
    }
    name = _name("tailfuse", short_name(problem), digests.of_bytes(digests.canonical(spec))[7:15])
    return manifest("OperationSpec", {"name": name, "title": short_name(problem)}, spec)


def _axes(problem: Problem) -> dict[str, int]:
    axes = {} if problem.batch is None else {"batch_size": problem.batch}
    for y in problem.outputs:
        axes |= dict(zip(_axis_names(y), y.shape, strict=True))
    return axes


def _operation_and_workload(problem: Problem) -> tuple[Manifest, Manifest]:
    tensors = {x.name: {"shape": x.shape or [1], "dtype": x.dtype} for x in problem.inputs}
    if known := _published(problem):
        operation, spec = known.operation, known.workload["spec"]
        if spec["tensors"] == tensors:
            return operation, known.workload
        spec = spec | {"axes": spec["axes"] | {"batch_size": problem.batch}}
    else:
        operation = _operation(problem)
        spec = {"operationSpecDigest": digests.digest(operation), "axes": _axes(problem)}
    metadata = {
        "name": f"{operation['metadata']['name']}-batch-{problem.batch or 1}",
        "title": operation["metadata"]["title"],
        "description": problem.reduced,
    }
    policy = {"comparator": _RMS_COMPARATOR} if problem.has_16_bits else _POLICY
    spec = spec | {"tensors": tensors, "correctness": policy}
    return operation, manifest("WorkloadCase", metadata, spec)


def _protocol(protocol: Protocol, *, has_16_bits: bool) -> Manifest:
    on_gpu = protocol.device == "cuda"
    trials = f"{protocol.fixed_trials} trials."
    if protocol.fixed_trials is None:
        trials = (
            f"Trials stop at {MOST_TRIALS}, or once there are {FEWEST_TRIALS} and they total "
            f"{protocol.seconds:g} s; each run gives its count."
        )
    tf32 = {
        None: "allowed in convolutions and off in matrix products, as PyTorch's defaults have it",
        "fp32": "off",
        "tf32": "allowed",
    }[protocol.precision if on_gpu else "fp32"]
    cache = f"{FLUSH_BYTES >> 20} MiB are filled before each trial" if on_gpu else "warm"
    bound, comparator = f"{check.TOLERANCE:g} + {check.TOLERANCE:g} |reference|", _COMPARATOR
    if has_16_bits:
        bound, comparator = f"{check.MOST_RMS_RATIO:g} times eager's RMS error", _RMS_COMPARATOR
    notes = (
        f"After KernelBench. Random seed {SEED}. Each contender has its own process. It is checked "
        f"on {CHECKS} fresh inputs, within {bound}, "
        "and those calls count as warm-up. It is then timed on the last input, without gradients, "
        f"output allocation included. {trials} Cache: {cache}. TF32: {tf32}. The interval is "
        "[max(mean - h, minimum), mean + h] with h = 1.96 std / sqrt(n)."
    )
    reference = (
        "eager PyTorch on the same device, on every element; past 256 MiB, on a fifth of them for "
        "each input"
    )
    if has_16_bits:
        reference = (
            "float64: for a graph on a sample of elements, and for a Python model in PyTorch"
        )
    elif not on_gpu:
        reference = f"For a graph, float64 on a sample of elements. For a Python model, {reference}"
    spec = {
        "harness": {"name": "tailfuse bench", "version": tailfuse.__version__},
        "measurement": {
            "timer": "cuda_events" if on_gpu else "host_monotonic",
            "synchronization": "device_sync" if on_gpu else None,
            "compileIncluded": False,
            "setupIncluded": False,
            "warmupIterations": CHECKS + protocol.warmups,
            "samples": protocol.fixed_trials,
            "outlierPolicy": "The first trial is dropped, and no other.",
            "primaryStatistic": "mean",
        },
        "correctness": {"reference": reference, "comparator": comparator},
        "comparability": {"family": f"tailfuse_bench_v{METHOD_VERSION}", "notes": notes},
    }
    return manifest("BenchmarkProtocol", {"name": f"tailfuse-bench-{protocol.device}"}, spec)


@functools.cache
def _tree_digest() -> str:
    """Of the code that computes: a version number alone would let a resumed run mix two builds."""
    root = Path(tailfuse.__file__).parent
    files = [Path(_core.__file__), *sorted(root.glob("*.py"))]
    files += sorted([*root.glob("frontend/*.py"), *root.glob("torch/*.py")])
    return digests.of_bytes("".join(digests.of_bytes(x.read_bytes()) for x in files).encode())


def _implementation(
    contender: Contender,
    operation: Manifest,
    architecture: str,
    dtypes: list[str],
    *,
    through_torch: bool,
) -> tuple[Manifest, Manifest]:
    """And its project."""
    interface = _INTERFACES.get(contender.engine, contender.engine)
    repository = licence = source = None
    revision: dict[str, Any] = {}
    if contender.path:
        code = Path(contender.path).read_bytes()
        project = f"ModelNew in {_text(Path(contender.path).name, 90)}"
        source = {"contentDigest": digests.of_bytes(code), "sizeBytes": len(code) or None}
        source["fileName"] = _text(Path(contender.path).name)
    elif contender.is_ours:
        project, licence = "tailfuse", "Apache-2.0"
        revision = {"version": tailfuse.__version__, "treeDigest": _tree_digest()}
        interface = "torch_compile_tailfuse" if through_torch else "tailfuse_program"
    else:
        project, repository, licence = _PROJECTS[contender.packages[-1]]
        revision = {"version": machine.version(contender.packages[-1]), "repository": repository}
    interface += "_frozen" * contender.frozen + "_float32" * contender.widened
    spec = {
        "projectRevision": revision,
        "operation": {"specDigest": digests.digest(operation)},
        "callable": {
            "language": "cpp" if contender.is_ours else "python",
            "symbol": "ModelNew.forward" if contender.path else None,
            "interface": interface,
        },
        "support": {"hardwareArchitectures": [architecture], "dtypes": dtypes},
        "source": source,
        "licensing": {"declared": licence},
    }
    name = _name(operation["metadata"]["name"], contender.name)
    return (
        manifest("ImplementationRevision", {"name": name, "title": _text(contender.name)}, spec),
        manifest(
            "SoftwareProject", {"name": slug(project)}, {"name": project, "repository": repository}
        ),
    )


def setup(
    problem: Problem, contender: Contender, protocol: Protocol, environment: dict[str, Any]
) -> Setup:
    operation, workload = _operation_and_workload(problem)
    hardware = environment["hardware"]
    narrow = sorted({x.dtype for x in (*problem.inputs, *problem.outputs)} & {"bf16", "fp16"})
    implementation, project = _implementation(
        contender,
        operation,
        hardware["architecture"],
        ["fp32"] if contender.widened else narrow or ["fp32"],
        through_torch=not references.runs_without_torch(problem, protocol),
    )
    host = manifest("ExecutionEnvironment", {"name": slug(hardware["product"])}, environment)
    method = _protocol(protocol, has_16_bits=problem.has_16_bits)
    return Setup(project, operation, workload, implementation, method, host)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _without_folders(remark: str) -> str:
    """A record is for publishing, and an exception may name the user's own folders."""
    return re.sub(r"(?<![\w:/.])/(?:[^\s/'\"]+/)+", "", remark)


def run(
    setup: Setup, problem: Problem, contender: Contender, outcome: jobs.Outcome, limits: Limits
) -> Manifest:
    times, errors = outcome.nanoseconds, outcome.errors
    spec: dict[str, Any] = {"status": outcome.status, **setup.links()}
    if errors.checked:
        spec["correctness"] = {
            "comparator": _RMS_COMPARATOR if problem.has_16_bits else _COMPARATOR,
            "maximumAbsoluteError": _finite(errors.absolute),
            "maximumRelativeError": _finite(errors.relative),
            "matchedRatio": errors.matched / errors.checked,
        }
        if problem.has_16_bits:  # No single element passes or fails.
            del spec["correctness"]["matchedRatio"]
    if times:
        spec["timing"] = {
            "primaryStatistic": "mean",
            "samples": len(times),
            "latencyNs": samples.latency(times),
            "rawSamples": samples.embed(times),
        }
    measurements = (
        ("latency", "std", "ns", samples.deviation(times) if times else None),
        ("first_call", "single", "ns", outcome.first_call_ns),
        ("peak_memory", "max", "bytes", outcome.peak_bytes),
        ("workspace", "max", "bytes", outcome.workspace_bytes),
        ("tolerance_used", "max", "ratio", _finite(errors.ratio) if errors.checked else None),
        ("rms_error_ratio", "max", "ratio", outcome.rms_ratio and _finite(outcome.rms_ratio)),
        ("checked_elements", "total", "count", errors.checked or None),
        ("work", "total", "flop", problem.flops),
        ("least_traffic", "total", "bytes", problem.source_bytes + problem.output_bytes),
        ("machine_rate", "max", "flop_per_second", round(limits.flops)),
        ("machine_bandwidth", "max", "bytes_per_second", round(limits.bandwidth)),
    )
    spec["measurements"] = [
        {"metric": metric, "statistic": statistic, "unit": unit, "value": value}
        for metric, statistic, unit, value in measurements
        if value is not None
    ]
    spec["observedAt"] = datetime.now(UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
    labels = {"problem": short_name(problem), "contender": _text(contender.name, 90)}
    metadata = {
        "name": _name(*labels.values(), spec["observedAt"]),
        "title": " · ".join(labels.values()),
        "description": _text(_without_folders("; ".join(outcome.remarks)), 1000) or None,
        "labels": labels,
    }
    return manifest("BenchmarkRun", metadata, spec)
