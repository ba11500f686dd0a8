"""Problems as PyTorch tensors and modules, on the GPU or, in a rehearsal, on the CPU."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from gpu_tools import emulation, graphs, models
from tailfuse import _core, _cuda, _graphs
from tailfuse._options import Options
from tailfuse.bench import problems, torch_model
from tailfuse.torch import gpu

_REHEARSAL_FLOPS = 2e7
_FLUSH_BYTES = 256 << 20  # More than any L2 cache.


class Case:
    def __init__(self, graph: _core.Graph, device: str) -> None:
        self.graph = graph
        arrays = problems.draw_inputs(graph)
        module, inputs = torch_model.to_module(graph, arrays)
        self.module = module.to(device)
        self.inputs = [x.to(device) for x in inputs]
        self._sources = [torch.from_numpy(array).to(device) for array in arrays]
        self._exact: dict[bool, Any] = {}

    def program(self, tf32: bool, **tuning: Any) -> _core.Program:
        chosen = _core.CudaTuning(falls_back=False, **tuning)
        return Options("tf32" if tf32 else "fp32").compile(self.graph, freeze=False, tuning=chosen)

    def runner(self, program: _core.Program) -> Callable[[], list[torch.Tensor]]:
        device = self._sources[0].device
        outputs = [
            torch.full(y.shape, torch.nan, device=device) for y in _graphs.outputs(self.graph)
        ]

        def run() -> list[torch.Tensor]:
            gpu.run(program, self._sources, outputs, None)
            return outputs

        return run

    def error_ratio(self, outputs: Any, tf32: bool) -> float:
        """Of every element, against PyTorch in float64."""
        if tf32 not in self._exact:
            self._exact = {tf32: models.exact(self.module, self.inputs, (tf32, tf32))}
        return models.error_ratio(outputs, self._exact[tf32])

    def compile_ahead(self, programs: Iterable[_core.Program]) -> list[str]:
        """Fill the kernel cache on all cores, and return the plans."""
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda program: _cuda.explain(program, self.graph), programs))


class Rig:
    def __init__(self, numbers: Sequence[str], *, rehearsal: bool) -> None:
        self.numbers = numbers
        self.rehearsal = rehearsal
        self.device = "cpu" if rehearsal else "cuda"

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self.rehearsal:
                stack.enter_context(emulation.cpu_tensors_as_cuda())
            yield

    def cases(self) -> Iterator[tuple[str, Case]]:
        for number in self.numbers:
            graph = (
                graphs.small(number, _REHEARSAL_FLOPS) if self.rehearsal else problems.find(number)
            )
            yield number, Case(graph, self.device)

    def milliseconds(self, call: Callable[[], object], trials: int = 20) -> float:
        """The median, each trial starting with a cold L2 cache, as in KernelBench."""
        call()
        if self.rehearsal:
            begun = time.perf_counter()
            call()
            return 1e3 * (time.perf_counter() - begun)
        flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=self.device)
        times = []
        for _ in range(trials):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.zero_()
            start.record()
            call()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        return float(statistics.median(times))
