"""What ran when, in one call that is being profiled."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from tailfuse import _core

Namer = Callable[[int, _core.Node], str]  # The user's name for a graph's node, given its id.
Owners = Mapping[int, Sequence[str]]  # The paths of the modules that hold a weight, by its `id`.

WARM_UPS = 2  # The first plans and packs, and the second finds the pool's buffers in place.
_FEWEST_CALLS, _MOST_CALLS = 3, 9
_ENOUGH_SECONDS = 2


class Span(NamedTuple):
    """One run of a stage, or of what PyTorch or ONNX Runtime does, with region and stage 0."""

    ops: str
    start: float  # From the start of the call.
    seconds: float
    region: int = 0
    stage: int = 0
    names: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    algorithm: str = ""
    flops: float = 0
    bytes: float = 0
    thread: int = -1  # Which took this part of a split batch. With -1, all threads shared it.
    abreast: int = 1  # The threads that took such parts side by side.
    library: str = "pytorch"  # That ran it, if it is no stage.


class _Run(NamedTuple):
    start: float
    profile: _core.Profile
    graph: _core.Graph
    name: Namer


class Timeline:
    """Makes the call. Meanwhile it only collects, so that it adds little to the time."""

    def __init__(self, call: Callable[[], object], owners: Owners | None = None) -> None:
        self.owners = owners or {}
        self.outside: list[Span] = []
        self._runs: list[_Run] = []
        token = current_timeline.set(self)
        try:
            self._start = time.perf_counter()
            call()
            self.seconds = time.perf_counter() - self._start
        finally:
            current_timeline.reset(token)

    def begin_run(self, graph: _core.Graph, name: Namer) -> _core.Profile:
        """For the engine to fill, in a run of `graph` that starts now."""
        self._runs.append(_Run(time.perf_counter() - self._start, _core.Profile(), graph, name))
        return self._runs[-1].profile

    @contextlib.contextmanager
    def timing(self, ops: str, library: str) -> Iterator[None]:
        """For work outside the engine."""
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self.outside.append(Span(ops, start - self._start, seconds, library=library))

    @property
    def threads(self) -> int:
        return max((run.profile.threads for run in self._runs), default=0)

    def spans(self) -> Iterator[Span]:
        for region, run in enumerate(self._runs, 1):
            nodes, stages = run.graph.nodes(), run.profile.stages
            abreast = len({stage.thread for stage in stages} - {-1})
            for stage in stages:
                contraction_first = sorted(stage.values, key=lambda i: nodes[i].flops == 0)
                names = (run.name(i, nodes[i]) for i in contraction_first)
                yield Span(
                    ops=stage.ops or "copy",
                    start=run.start + stage.start,
                    seconds=stage.seconds,
                    region=region,
                    stage=stage.stage,
                    names=tuple(dict.fromkeys(filter(None, names))),
                    shape=tuple(stage.shape),
                    algorithm=stage.algorithm,
                    flops=stage.flops,
                    bytes=stage.bytes,
                    thread=stage.thread,
                    abreast=1 if stage.thread < 0 else abreast,
                )
        yield from self.outside


current_timeline: ContextVar[Timeline | None] = ContextVar("tailfuse_timeline", default=None)


def repeat(make: Callable[[], Timeline]) -> list[Timeline]:
    """An odd number of calls, so that one of them is the median."""
    calls = [make() for _ in range(_FEWEST_CALLS)]
    while len(calls) < _MOST_CALLS and sum(call.seconds for call in calls) < _ENOUGH_SECONDS:
        calls += [make(), make()]
    return calls
