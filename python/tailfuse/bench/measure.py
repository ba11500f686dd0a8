"""A whole benchmark: each problem's reference, then every contender, saved as it comes."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tailfuse import _core
from tailfuse._core import Error
from tailfuse.bench import (
    contenders,
    engines,
    jobs,
    machine,
    manifests,
    problems,
    references,
    sizing,
)
from tailfuse.bench.contenders import Contender
from tailfuse.bench.launcher import Failure, Launcher
from tailfuse.bench.protocol import Protocol
from tailfuse.bench.references import Reference
from tailfuse.bench.sizing import Budget, Problem
from tailfuse.records import samples
from tailfuse.records.bundle import Bundle
from tailfuse.records.runs import Run

# A record's run with any other status is tried again: its cause may have passed.
_SETTLED = ("passed", "incorrect_shape", "incorrect_dtype", "incorrect_numerical")


class Result(NamedTuple):
    contender: Contender
    run: Run
    nanoseconds: list[int]
    resumed: bool


@dataclass
class Measurement:
    problem: Problem
    results: list[Result] = field(default_factory=list)


def preloads(entrants: Sequence[Contender], problems: Sequence[str], device: str) -> list[str]:
    """What the workers inherit. Importing inductor starts CUDA, which no fork can then use."""
    tracer = ["torch._dynamo"] if any(map(contenders.is_model_file, problems)) else []
    peers = [each for each in entrants if not each.is_ours and device == "cpu"]
    shared = (engines.IMPORTS.get(each.engine, ()) for each in peers)
    return ["torch", "tailfuse.bench.jobs", *tracer, *(name for names in shared for name in names)]


class Benchmark:
    def __init__(
        self,
        protocol: Protocol,
        entrants: Sequence[Contender],
        launcher: Launcher,
        bundle: Bundle | None,
    ) -> None:
        self.protocol = protocol
        self.measurements: list[Measurement] = []
        self._entrants = entrants
        self._launcher = launcher
        self._bundle = bundle
        # This process stays off the GPU, whose memory is for the contenders.
        on_cpu = protocol.device == "cpu"
        self.machine = (
            machine.survey(protocol)
            if on_cpu
            else launcher.run(machine.survey, protocol, fork=True)
        )

    def budget(self, name: str, batch: int | None = None, gflop: float | None = None) -> Budget:
        with_peers = not all(each.is_ours and not each.widened for each in self._entrants)
        with_torch = with_peers or contenders.is_model_file(name) or self.protocol.device != "cpu"
        repacks = any(each.frozen or "onnxscript" in each.packages for each in self._entrants)
        copies = 0 if not with_torch else 4 if repacks else 2
        return Budget(batch, gflop, self.machine.free_bytes, copies)

    def fit(
        self,
        name: str,
        batch: int | None,
        gflop: float | None,
        dims: Mapping[str, int],
        settings: Mapping[str, Any],
        dtype: str | None = None,
    ) -> Problem:
        budget = self.budget(name, batch, gflop)
        if not contenders.is_model_file(name):
            return sizing.fit(
                lambda size: sizing.describe_graph(name, size, dims, settings, dtype), budget
            )
        problems.refuse_sizes(name, dims, settings)
        contenders.require(["torch"], name)
        Path(name).open("rb").close()  # For the usual error if it is missing.
        try:
            return self._launcher.run(jobs.fit_file, name, budget, dtype, fork=True)
        except Failure as failure:
            raise Error(f"{name}: {failure}" if name not in str(failure) else failure) from failure

    def entrants(self, problem: Problem) -> list[Contender]:
        named = any(x.path and Path(x.path) == Path(problem.name) for x in self._entrants)
        own = [contenders.from_file(problem.name)] if problem.has_model_new and not named else []
        return [*self._entrants, *own]

    def measure(self, problem: Problem, announce: Callable[[str], None]) -> None:
        """Calls `announce` before each contender."""
        measurement = Measurement(problem)
        expected: Reference | Failure | None = None
        with tempfile.TemporaryDirectory(prefix="tailfuse-") as folder:
            for contender in self.entrants(problem):
                announce(f"{problem.name}: {contender.name}")
                setup = manifests.setup(problem, contender, self.protocol, self.machine.environment)
                run = held = self._bundle.find(setup) if self._bundle else None
                if run and run["spec"]["status"] in _SETTLED:
                    times = samples.embedded(run["spec"].get("timing", {})) or []
                else:
                    expected = expected or self._reference(problem, Path(folder))
                    outcome = self._contend(problem, contender, expected, Path(folder))
                    times = outcome.nanoseconds
                    run = manifests.run(setup, problem, contender, outcome, self.machine.limits)
                    if self._bundle:
                        self._bundle.add(setup, run, replaces=held)
                if not measurement.results:
                    self.measurements.append(measurement)
                measurement.results.append(Result(contender, setup.view(run), times, run is held))
        if expected and self.protocol.device == "cpu":
            peak = max(self.machine.limits.flops, _core.measure_peak())  # Noise only lowers it.
            self.machine.limits = self.machine.limits._replace(flops=peak)

    def _reference(self, problem: Problem, folder: Path) -> Reference | Failure:
        try:
            sizing.require_room(problem, self.budget(problem.name))
        except Error as error:
            return Failure("resource_exceeded", str(error))
        fork = references.uses_torch(problem, self.protocol)
        try:
            return self._launcher.run(references.find, problem, self.protocol, folder, fork=fork)
        except Failure as failure:
            return Failure("invalid_reference", f"the reference failed: {failure}")

    def _contend(
        self, problem: Problem, contender: Contender, expected: Reference | Failure, folder: Path
    ) -> jobs.Outcome:
        if isinstance(expected, Failure):
            return jobs.Outcome(expected.status, [str(expected)])
        # A user's ModelNew may itself call the engine.
        fork = not contender.is_ours and contender.path is None
        for lean in (False, True):  # A heap that never shrinks can outgrow memory.
            job = problem, contender, self.protocol, expected, folder
            try:
                outcome = self._launcher.run(jobs.contend, *job, fork=fork, lean=lean)
            except Failure as failure:
                outcome = jobs.Outcome(failure.status, [str(failure)])
            if outcome.status != "resource_exceeded" or self.protocol.device != "cpu":
                break
        if lean and outcome.status == "passed":
            outcome.remarks.append("memory ran out, so it ran again with a heap that shrinks")
        return outcome
