"""How time follows the threads and the batch, and what a call costs with no work in it.

Each ratio is a median over pairs of calls that follow each other, so a noisy spell cancels.
"""

import functools
import statistics
import time
from collections.abc import Callable

import torch

from tailfuse import _core
from tailfuse._options import Options
from tailfuse._program import Program
from tailfuse.bench import problems
from tailfuse.bench.torch_model import to_module

PAIRS = 7
TINY = b"x = input f32[1, 16]\nw = param f32[16, 16]\ny = linear(x, w)\nz = relu(y)\nreturn z"
Call = Callable[[], object]


def seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def ratio(slow: Call, fast: Call) -> float:
    return statistics.median(seconds(slow) / seconds(fast) for _ in range(PAIRS))


def loaded(graph: _core.Graph) -> Call:
    call = functools.partial(Program(graph, Options()), *problems.draw_inputs(graph))
    call()
    return call


def over_one_thread(graph: _core.Graph) -> float:
    model, (x,) = to_module(graph, problems.draw_inputs(graph))
    torch.compiler.reset()
    fused = torch.compile(model, backend="tailfuse")

    def on(threads: int) -> None:
        torch.set_num_threads(threads)
        fused(x)

    on(1)
    on(2)
    return ratio(lambda: on(1), lambda: on(2))


def main() -> None:
    print("problem  two threads over one  ten times the batch")
    for problem in problems.HEADLINE:
        batch = max((problems.batch_of(problems.find(problem)) or 1) // 10, 1)
        threads = over_one_thread(problems.find(problem, 2 * batch))
        tenfold = ratio(*(loaded(problems.find(problem, n)) for n in (10 * batch, batch)))
        print(f"{problem:>7} {threads:21.2f} {tenfold:20.1f}")
    tiny = loaded(_core.Graph.parse(TINY, "tiny"))
    print(f"a tiny call: {statistics.median(seconds(tiny) for _ in range(2000)) * 1e6:.0f} us")


if __name__ == "__main__":
    with torch.no_grad():
        main()
