"""One problem: check every contender's result, then time it."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tailfuse import _core
from tailfuse._core import Error
from tailfuse._options import Options
from tailfuse._program import Program
from tailfuse.bench import check, peers, problems, timing


@dataclass
class Run:
    contender: str
    error: float | None = None  # As a share of the tolerance.
    seconds: list[float] = field(default_factory=list)  # Empty after any failure.
    failure: str | None = None

    @property
    def median(self) -> float | None:
        return statistics.median(self.seconds) if self.seconds else None


@dataclass
class Measurement:
    problem: str
    batch: int | None
    flops: float
    checked: int  # How many elements were compared with the reference.
    workspace_bytes: int
    ours: Run
    peers: list[Run]

    def speedup_over(self, peer: Run) -> float | None:
        return peer.median / self.ours.median if peer.median and self.ours.median else None

    @property
    def speedup(self) -> float | None:
        """Over the fastest peer that was right."""
        return min(filter(None, map(self.speedup_over, self.peers)), default=None)


def _judged(contender: str, values: Sequence[float], expected: Sequence[float]) -> Run:
    error = check.error_ratio(values, expected)
    return Run(contender, error, failure=None if error <= 1 else "wrong result")


def measure(
    problem: str,
    graph: _core.Graph,
    variants: Sequence[str],
    trials: int,
    advance: Callable[[str], None],
) -> Measurement:
    """Calls `advance` with what comes next, `steps(variants, trials)` times."""
    inputs = problems.draw_inputs(graph)
    positions = check.sample_positions(graph)
    expected = check.expected_values(graph, inputs, positions)
    program = Program(graph, Options())

    _core.memory_use()  # Starts a new peak.
    results = program(*inputs)
    memory = _core.memory_use()
    ours = _judged("tailfuse", check.pick(results, positions), expected)
    del results
    advance("timing")
    if ours.failure is None:
        ours.seconds = timing.time_calls(
            lambda: program(*inputs), trials, lambda: advance("timing")
        )
    inputs.clear()
    _core.empty_cache()

    job = {
        "graph": graph.text(),
        "positions": positions,
        "trials": trials,
        "threads": _core.machine().threads,
    }
    others = []
    for variant in variants:
        advance(variant)
        try:
            answer = peers.run(job | {"variant": variant})
        except Error as error:
            others.append(Run(variant, failure=str(error)))
            continue
        others.append(_judged(variant, answer["values"], expected))
        if others[-1].failure is None:
            others[-1].seconds = answer["seconds"]

    flops = sum(node.flops for node in graph.nodes())
    workspace = memory.peak_in_use - memory.in_use
    return Measurement(
        problem, problems.batch_of(graph), flops, len(expected), workspace, ours, others
    )


def steps(variants: Sequence[str], trials: int) -> int:
    return 1 + trials + len(variants)
