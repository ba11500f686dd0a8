"""What runs in a worker: sizing a file, the reference, and one contender's checks and trials."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tailfuse import _core, _graphs
from tailfuse._report import Report
from tailfuse.bench import answers, cases, check, devices, engines, problems, sizing, timing, worker
from tailfuse.bench.answers import Answer, Errors
from tailfuse.bench.contenders import Contender
from tailfuse.bench.launcher import Failure
from tailfuse.bench.protocol import CHECKS, Protocol, check_seeds
from tailfuse.bench.sizing import Problem

_FEW_POINTS = 256


@dataclass
class Outcome:
    status: str = "passed"
    remarks: list[str] = field(default_factory=list)
    errors: Errors = field(default_factory=Errors)
    nanoseconds: list[int] = field(default_factory=list)  # Empty unless it passed.
    first_call_ns: int | None = None
    peak_bytes: int | None = None
    workspace_bytes: int | None = None


def fit_file(path: str, budget: sizing.Budget) -> Problem:
    from tailfuse.bench import model_trace

    return model_trace.fit(path, budget)


def judged_in_float64(problem: Problem, protocol: Protocol) -> bool:
    """Otherwise eager PyTorch is the reference, as in KernelBench."""
    return problem.graph_text is not None and protocol.device == "cpu"


@contextlib.contextmanager
def _torch_session(protocol: Protocol) -> Iterator[Callable[[int], object]]:
    """Yields the function that seeds whatever a call draws, such as dropout's mask."""
    import torch

    torch.set_num_threads(protocol.threads)
    with torch.no_grad():
        yield torch.manual_seed


def _float64_answers(problem: Problem, protocol: Protocol) -> list[Answer]:
    network = problem.network()
    graph = network.graph
    params = problems.draw_inputs(graph, network.weights, params_only=True)
    drawn = [node.op == "input" for node in graph.sources()]
    sample = check.sample_positions(graph)
    forms = [(y.shape, y.dtype) for y in _graphs.outputs(graph)]

    def share(points: list[int], trial: int) -> list[int]:
        """Where each point has its own cost, the five inputs divide the sample between them."""
        whole = problem.reference_bytes or len(points) <= _FEW_POINTS
        return points if whole else points[trial::CHECKS]

    def answer(trial: int, seed: int) -> Answer:
        positions = [share(points, trial) for points in sample]
        arrays = [np.empty_like(x) if fresh else x for x, fresh in zip(params, drawn, strict=True)]
        problems.redraw_inputs(graph, arrays, seed)
        return answers.Sampled(forms, positions, check.expected_values(graph, arrays, positions))

    room = problems.available_bytes() // (2 * problem.bytes_needed(torch_copies=0))
    with ThreadPoolExecutor(max(1, min(protocol.threads, CHECKS, room))) as pool:
        return list(pool.map(answer, range(CHECKS), check_seeds()))


def reference(problem: Problem, protocol: Protocol, folder: Path) -> list[Answer]:
    if judged_in_float64(problem, protocol):
        return _float64_answers(problem, protocol)
    found: list[Answer] = []
    with _torch_session(protocol) as reseed:
        case = cases.open_case(problem, devices.open_device(protocol).place)
        model = case.model
        for trial, seed in enumerate(check_seeds()):
            case.draw(seed)
            reseed(seed)
            found.append(answers.Stored.of(model(*case.tensors()), folder, trial))
    return found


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
    expected: Sequence[Answer],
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

    for trial, (seed, answer) in enumerate(zip(seeds, expected, strict=True)):
        if trial > 0:
            del call, results
            entry.case.draw(seed)
            call = bind()
            reseed(seed)
            watched = trial == 1 and entry.contender.is_ours
            results = _observed(call, entry, outcome) if watched else call()
            device.synchronize()
        answer.judge(results, outcome.errors)
        if outcome.errors.ratio > 1:
            raise Failure("incorrect_numerical", f"wrong result on input {trial + 1} of {CHECKS}")
    del results
    outcome.nanoseconds = timing.time_calls(call, device, entry.protocol)


def contend(
    problem: Problem,
    contender: Contender,
    protocol: Protocol,
    expected: Sequence[Answer],
    folder: Path,
) -> Outcome:
    outcome, device = Outcome(), devices.open_device(protocol)
    uses_torch = not (contender.is_ours and judged_in_float64(problem, protocol))
    if uses_torch:
        engines.import_for(contender)
    device.start_peak()
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        case = cases.open_case(problem, device.place)
        entry = engines.Entry(contender, case, protocol, scratch, uses_torch)
        reseed = stack.enter_context(_torch_session(protocol)) if uses_torch else lambda _: None
        try:
            _check_and_time(entry, device, expected, reseed, outcome)
        except Failure as failure:
            outcome.status, outcome.remarks = failure.status, [str(failure)]
    outcome.peak_bytes = device.peak_bytes()
    return outcome
