"""A benchmark's results as the data that `--json` prints and the table shows."""

import statistics
from typing import Any

from tailfuse import __version__, _core
from tailfuse.bench import machine
from tailfuse.bench.measure import Benchmark, Measurement, Result
from tailfuse.records import ranking

FORMAT_VERSION = 2


def _seconds(nanoseconds: float | None) -> float | None:
    return None if nanoseconds is None else nanoseconds / 1e9


def _whole(value: float | None) -> int | None:
    return None if value is None else int(value)


def _speedup(measurement: Measurement, result: Result) -> ranking.Speedup | None:
    """On a peer's row, tailfuse's over it. On one of tailfuse's, over the fastest right peer."""
    if not result.contender.is_ours or result.contender.widened:
        return ranking.speedup(measurement.results[0].run, result.run)
    peers = [each.run for each in measurement.results if not each.contender.is_ours]
    found = filter(None, (ranking.speedup(result.run, peer) for peer in peers))
    return min(found, key=lambda each: each.value, default=None)


def _run(measurement: Measurement, result: Result, peak: float) -> dict[str, Any]:
    run, speedup = result.run, _speedup(measurement, result)
    rate = measurement.problem.flops / run.nanoseconds * 1e9 if run.nanoseconds else None
    passed = run.status == "passed"
    return {
        "contender": result.contender.name,
        "status": run.status,
        "failure": None if passed else run.remark or run.status,
        "remark": run.remark if passed else None,
        "resumed": result.resumed,
        "trials": run.timing.get("samples", 0),
        "seconds": list(map(_seconds, result.nanoseconds)),
        **{
            f"{name}_seconds": _seconds(run.latency.get(name))
            for name in ("mean", "median", "minimum", "maximum")
        },
        "deviation_seconds": _seconds(run.measured("latency", "std")),
        "interval_seconds": run.interval and list(map(_seconds, run.interval)),
        "first_call_seconds": _seconds(run.measured("first_call")),
        "peak_memory_bytes": _whole(run.measured("peak_memory")),
        "gflops": None if rate is None else rate / 1e9,
        "share_of_peak": None if rate is None else rate / peak,
        "error": run.measured("tolerance_used"),
        "rms_error_ratio": run.measured("rms_error_ratio"),
        "speedup": speedup and speedup.value,
        "speedup_interval": speedup and speedup.interval,
    }


def _problem(measurement: Measurement, peak: float) -> dict[str, Any]:
    problem, ours = measurement.problem, measurement.results[0].run
    return {
        "problem": problem.name,
        "batch": problem.batch,
        "dtype": problem.dtype,
        "reduced": problem.reduced,
        "workload_digest": ours.spec["workloadDigest"],
        "gflop": problem.flops / 1e9,
        "checked_elements": _whole(ours.measured("checked_elements")),
        "workspace_bytes": _whole(ours.measured("workspace")),
        "runs": [_run(measurement, result, peak) for result in measurement.results],
    }


def summarise(benchmark: Benchmark) -> dict[str, Any]:
    results = [result for each in benchmark.measurements for result in each.results]
    limits, protocol = benchmark.machine.limits, benchmark.protocol
    peak = max([limits.flops, *(x.run.measured("machine_rate") or 0 for x in results)])
    problems = [_problem(each, peak) for each in benchmark.measurements]
    speedups = [problem["runs"][0]["speedup"] for problem in problems]
    packages = dict.fromkeys(x.contender.packages[-1] for x in results if x.contender.packages)
    on_cpu = protocol.device == "cpu"
    return {
        "format_version": FORMAT_VERSION,
        "versions": {"tailfuse": __version__}
        | {package: machine.version(package) or "unknown" for package in packages},
        "machine": {
            "device": protocol.device,
            "processor": benchmark.machine.environment["hardware"]["product"],
            "kernels": _core.machine().kernels if on_cpu else "cuda",
            "threads": protocol.threads,
            "peak_gflops": peak / 1e9,
            "copy_gb_per_second": limits.bandwidth / 1e9,
        },
        "problems": problems,
        "mean_speedup": statistics.geometric_mean(speedups) if speedups and all(speedups) else None,
    }
