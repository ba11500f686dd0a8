"""Problems as PyTorch tensors and modules, on the GPU or, in a rehearsal, on the CPU."""

import contextlib
import statistics
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gpu_tools import emulation, kernels, models
from tailfuse import _core, _graphs
from tailfuse.bench import problems, torch_model
from tailfuse.torch import gpu

_REHEARSAL_FLOPS = 2e7
# Not the rule that the engine assumes, so that a rehearsal fails unless the rule is found out.
_REHEARSAL_RULE = "away"
_FLUSH_BYTES = 256 << 20  # More than any L2 cache.
_JUDGED_AT_ONCE = 1 << 25  # Results in float64.


class Case:
    def __init__(self, graph: _core.Graph, device: str) -> None:
        self.graph = graph
        arrays = problems.draw_inputs(graph)
        module, inputs = torch_model.to_module(graph, arrays)
        self.module = module.to(device)
        self.inputs = [x.to(device) for x in inputs]
        self._arrays = arrays

    def runner(self, program: _core.Program) -> Callable[[], list[torch.Tensor]]:
        device = self.inputs[0].device
        sources = [torch_model.to_tensor(array).to(device) for array in self._arrays]
        outputs = [
            torch.full(y.shape, torch.nan, dtype=getattr(torch, y.dtype), device=device)
            for y in _graphs.outputs(self.graph)
        ]
        call = _core.CudaCall(
            program, *([(x.shape, x.stride()) for x in xs] for xs in (sources, outputs))
        )
        allocate = gpu.allocator(device)

        def run() -> list[torch.Tensor]:
            gpu.launch(call, sources + outputs, allocate, None)
            return outputs

        return run

    def error_ratio(self, outputs: Sequence[torch.Tensor], tf32: bool) -> float:
        """Of every element, against PyTorch in float64.

        Large results are judged a few samples at a time. Those of the five do not depend on one
        another.
        """
        if outputs[0].numel() <= _JUDGED_AT_ONCE:
            return models.error_ratio(outputs, models.exact(self.module, self.inputs, (tf32, tf32)))
        parts = min(outputs[0].numel() // _JUDGED_AT_ONCE + 1, len(outputs[0]))
        pieces = [[x.tensor_split(parts) for x in xs] for xs in (self.inputs, outputs)]
        return max(
            models.error_ratio(
                [y[i] for y in pieces[1]],
                models.exact(self.module, [x[i] for x in pieces[0]], (tf32, tf32)),
            )
            for i in range(parts)
        )


class Rig:
    def __init__(self, *, rehearsal: bool) -> None:
        self.rehearsal = rehearsal
        self.device = "cpu" if rehearsal else "cuda"

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self.rehearsal:
                stack.enter_context(emulation.cpu_tensors_as_cuda(_REHEARSAL_RULE))
            yield

    def cases(self, *names: str) -> Iterator[tuple[str, Case]]:
        for name in names:
            size = _REHEARSAL_FLOPS if self.rehearsal else None
            for title, graph in kernels.named(name, size).items():
                yield title, Case(graph, self.device)

    def milliseconds(self, call: Callable[[], Any], trials: int = 20) -> float:
        """The median, each trial starting with a cold L2 cache, as in KernelBench."""
        call()
        _core.trace_cuda_launches(False)  # It waits for each kernel.
        try:
            if self.rehearsal:
                return 1e3 * timeit.timeit(call, number=1)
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
        finally:
            _core.trace_cuda_launches(True)
