"""What starting costs: the first compiled call beside aot_eager's, and planning a new shape.

Each first call has a fresh process. At batch 1, the arithmetic hides little of the cost.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch

from tailfuse.bench import problems
from tailfuse.bench.torch_model import to_module

REPEATS = 3


def seconds(call: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    call(*args)
    return time.perf_counter() - start


def compiled(problem: str, backend: str, batch: int) -> tuple[Callable[..., object], torch.Tensor]:
    graph = problems.find(problem, batch)
    model, (x,) = to_module(graph, problems.draw_inputs(graph))
    torch._dynamo.maybe_mark_dynamic(x, 0)
    return torch.compile(model, backend=backend), x


def first_call(problem: str, backend: str) -> float:
    """Less a warm call, so that tailfuse gets no credit for running faster."""
    model, x = compiled(problem, backend, 1)
    return seconds(model, x) - min(seconds(model, x) for _ in range(REPEATS))


def new_shape(problem: str) -> float:
    """What a call at a new batch size spends on binding and planning, at the published size."""
    from tailfuse.torch.cpu_region import CpuRegion

    model, x = compiled(problem, "tailfuse", problems.batch_of(problems.find(problem)) or 1)
    make_plan, spent = CpuRegion._make_plan, []

    def timed(region: CpuRegion, key: tuple[object, ...], args: tuple[object, ...]) -> object:
        start = time.perf_counter()
        plan = make_plan(region, key, args)
        plan.chosen.explain()  # Makes the core choose its stages and tiles.
        spent.append(time.perf_counter() - start)
        return plan

    CpuRegion._make_plan = timed
    for fewer in range(1 + REPEATS):
        model(x[fewer:])
    return statistics.median(spent[1:])


def in_fresh_process(*words: str) -> float:
    return float(subprocess.check_output([sys.executable, __file__, *words]))


def main() -> None:
    if len(sys.argv) > 1:
        with torch.no_grad():
            print(first_call(*sys.argv[1:]) if len(sys.argv) > 2 else new_shape(sys.argv[1]))
        return
    print("problem  first call, s: tailfuse  aot_eager   new shape, ms")
    for problem in problems.HEADLINE:
        ours, theirs = (
            statistics.median(in_fresh_process(problem, backend) for _ in range(REPEATS))
            for backend in ("tailfuse", "aot_eager")
        )
        print(f"{problem:>7} {ours:24.2f} {theirs:10.2f} {in_fresh_process(problem) * 1e3:15.1f}")


if __name__ == "__main__":
    main()
