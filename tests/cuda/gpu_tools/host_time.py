"""Times what a warm call of `torch.compile` spends on the host, with a driver that runs nothing.

The floor is `aot_eager` without its ops: Dynamo's guards and AOTAutograd's wrappers around a graph
that returns at once.
"""

import ctypes
import os
import tempfile
import timeit
from collections import deque
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from gpu_tools import emulation, graphs, rig
from tailfuse.bench import problems
from tailfuse.torch import gpu

_CALLS = 200
_ROUNDS = 25


def _measure(number: str) -> list[float]:
    case = rig.Case(graphs.small(number, 1e7), "cpu")
    result = case.module(*case.inputs)
    nothing = aot_autograd(fw_compiler=lambda *_: make_boxed_func(lambda *_: [result]))
    launch = gpu.launch
    emulator = emulation.library()

    def best(backend: Any, warmed: Callable[[], None], **named: Any) -> float:
        torch.compiler.reset()
        model = torch.compile(case.module, backend=backend, **named)
        model(*case.inputs)
        warmed()
        times = []
        for _ in range(_ROUNDS):
            times.append(timeit.timeit(lambda: model(*case.inputs), number=_CALLS))
            emulator.cuStreamSynchronize(None)
        return 1e6 * min(times) / _CALLS

    def go_idle() -> None:
        for entry in (b"tailfuse_pack_weights", b"tailfuse_convolution", b"tailfuse_linear"):
            emulator.tailfuse_emulator_excerpt(entry, 1, 0)
        gpu.launch = launch

    real = gpu.allocator(torch.device("cpu"))
    latest: deque[tuple[object, int]] = deque(maxlen=4)

    def allocate(size: int) -> tuple[object, int]:
        latest.append(real(size))  # The first call's kernels do run, and only after it.
        return latest[-1]

    with (
        emulation.gpu(),
        emulation.cpu_tensors_as_cuda(),
        mock.patch.object(gpu, "allocator", return_value=allocate),
    ):
        return [best("tailfuse", go_idle, options={"strict": True}), best(nothing, lambda: None)]


def main() -> None:
    os.environ.update(emulation.environment())
    # All memory passes for the GPU's, so that no call has to say so of its tensors.
    emulation.library().tailfuse_emulator_adopt(ctypes.c_void_p(16), ctypes.c_size_t(1 << 56))
    print("problem  tailfuse, us  floor, us  difference")
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        os.environ["TAILFUSE_CACHE_DIR"] = cache
        for number in problems.HEADLINE:
            ours, floor = _measure(number)
            print(f"{number:>7}  {ours:12.1f}  {floor:9.1f}  {ours - floor:10.1f}")


if __name__ == "__main__":
    main()
