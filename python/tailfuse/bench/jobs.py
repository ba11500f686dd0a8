"""What runs in a worker: sizing a file, and one contender's checks and trials."""

import contextlib
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tailfuse import _core
from tailfuse._report import Report
from tailfuse.bench import cases, devices, engines, references, sizing, timing, worker
from tailfuse.bench.answers import Errors
from tailfuse.bench.contenders import Contender
from tailfuse.bench.launcher import Failure
from tailfuse.bench.protocol import CHECKS, Protocol, check_seeds
from tailfuse.bench.references import Reference
from tailfuse.bench.sizing import Problem


@dataclass
class Outcome:
    status: str = "passed"
    remarks: list[str] = field(default_factory=list)
    errors: Errors = field(default_factory=Errors)
    nanoseconds: list[int] = field(default_factory=list)  # Empty unless it passed.
    first_call_ns: int | None = None
    peak_bytes: int | None = None
    workspace_bytes: int | None = None
    rms_ratio: float | None = None  # Its error over eager's, for a problem with 16 bits.


def fit_file(path: str, budget: sizing.Budget, dtype: str | None) -> Problem:
    from tailfuse.bench import model_trace

    return model_trace.fit(path, budget, dtype)


def _observed(call: engines.Call, entry: engines.Entry, outcome: Outcome) -> Any:
    """One of tailfuse's calls, noting its workspace, or what it leaves to PyTorch."""
    if not entry.uses_torch:
        _core.memory_use()  # Starts a new peak.
        results = call()
        memory = _core.memory_use()
        outcome.workspace_bytes = memory.peak_in_use - memory.in_use
        return results
    from tailfuse.torch.recording import current_report

    token = current_report.set(report := Report())
    try:
        results = call()
    finally:
        current_report.reset(token)
    if not report._regions:
        outcome.remarks.append("no op runs in tailfuse, so this times PyTorch")
    elif report.fallback_ops:
        outcome.remarks.append(f"left to PyTorch: {', '.join(dict.fromkeys(report.fallback_ops))}")
    return results


def _check_and_time(
    entry: engines.Entry,
    device: devices.Device,
    expected: Reference,
    reseed: Callable[[int], object],
    outcome: Outcome,
) -> None:
    seeds = check_seeds()
    if entry.uses_torch and entry.contender.path is None and not entry.onnx_file:
        _ = entry.case.model  # Drawing its weights is no part of a first call.
    entry.case.draw(seeds[0])
    device.synchronize()
    start = time.perf_counter_ns()
    try:
        call = (bind := engines.ENGINES[entry.contender.engine](entry))()
        reseed(seeds[0])
        results = call()
        device.synchronize()
    except Exception as error:
        interpreted = entry.contender.engine in ("eager", "model_new")
        raise worker.failure(error, "runtime_error" if interpreted else "compile_error") from error
    outcome.first_call_ns = time.perf_counter_ns() - start

    for trial, (seed, answer) in enumerate(zip(seeds, expected.answers, strict=True)):
        if trial > 0:
            del call, results
            entry.case.draw(seed)
            call = bind()
            reseed(seed)
            watched = trial == 1 and entry.contender.is_ours
            results = _observed(call, entry, outcome) if watched else call()
            device.synchronize()
        answer.judge(results, outcome.errors, widened=entry.contender.widened)
        if expected.eager is None and outcome.errors.ratio > 1:
            raise Failure("incorrect_numerical", f"wrong result on input {trial + 1} of {CHECKS}")
    del results
    if expected.eager is not None:
        outcome.rms_ratio = outcome.errors.hold_to(expected.eager)
        if outcome.errors.ratio > 1:
            cause = f"its RMS error is {outcome.rms_ratio:.3g} times eager's"
            raise Failure("incorrect_numerical", cause)
    outcome.nanoseconds = timing.time_calls(call, device, entry.protocol)


def contend(
    problem: Problem,
    contender: Contender,
    protocol: Protocol,
    expected: Reference,
    folder: Path,
) -> Outcome:
    outcome, device = Outcome(), devices.open_device(protocol)
    uses_torch = not (contender.is_ours and references.runs_without_torch(problem, protocol))
    if uses_torch:
        engines.import_for(contender)
    device.start_peak()
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        case = cases.open_case(problem, device.place, widened=contender.widened)
        entry = engines.Entry(contender, case, protocol, scratch, uses_torch)
        session = references.torch_session(protocol)
        reseed = stack.enter_context(session) if uses_torch else lambda _: None
        try:
            _check_and_time(entry, device, expected, reseed, outcome)
        except Failure as failure:
            outcome.status, outcome.remarks = failure.status, [str(failure)]
    outcome.peak_bytes = device.peak_bytes()
    return outcome
