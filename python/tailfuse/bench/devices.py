"""What differs between a CPU and a GPU in a benchmark: the clock, the memory and the limits."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tailfuse import _core
from tailfuse._core import Error
from tailfuse.bench import problems
from tailfuse.bench.protocol import FLUSH_BYTES, Protocol

_COPY_BYTES = 256 << 20
_MATRIX = 8192
_BURSTS = 4


class Limits(NamedTuple):
    """The roof of a roofline plot, as measured."""

    flops: float
    bandwidth: float  # Bytes read and written in a second.


class Device:
    """The CPU."""

    place = "cpu"  # Where PyTorch puts tensors.

    def __init__(self, protocol: Protocol) -> None:
        self._threads = protocol.threads
        self._floor = 0

    def synchronize(self) -> None:
        """A CPU has nothing to wait for."""

    def release_cache(self) -> None:
        """A CPU's allocators stay warm."""

    def time(self, call: Callable[[], object]) -> int:
        """The result is freed outside the timed span."""
        start = time.perf_counter_ns()
        result = call()
        end = time.perf_counter_ns()
        del result
        return max(end - start, 1)

    def start_peak(self) -> None:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Brings the peak down to the present.
        self._floor = problems.proc_bytes("self/status", "VmRSS") or 0

    def peak_bytes(self) -> int | None:
        """The most that this process has had resident, beyond what it had at `start_peak`."""
        peak = problems.proc_bytes("self/status", "VmHWM")
        return peak and max(peak - self._floor, 0)

    def free_bytes(self) -> int:
        return problems.available_bytes()

    def limits(self) -> Limits:
        size = min(_COPY_BYTES, self.free_bytes() // 4) // self._threads
        source, target = np.ones((2, self._threads, size), np.uint8)
        with ThreadPoolExecutor(self._threads) as pool:
            copy = self._fastest(lambda: list(pool.map(np.copyto, target, source)))
        return Limits(_core.measure_peak(), 2 * source.nbytes / copy)

    def _fastest(self, call: Callable[[], object]) -> float:
        return min(self.time(call) for _ in range(_BURSTS)) / 1e9


class Gpu(Device):
    """PyTorch's current CUDA device, and its current stream."""

    place = "cuda"

    def __init__(self, protocol: Protocol) -> None:
        import torch

        super().__init__(protocol)
        if not torch.cuda.is_available():
            raise Error("--device cuda needs a GPU, and PyTorch finds none")
        self._torch: Any = torch
        if protocol.precision:
            self._torch.backends.cudnn.allow_tf32 = protocol.precision == "tf32"
            self._torch.backends.cuda.matmul.allow_tf32 = protocol.precision == "tf32"
        self._flush: Any = None
        self._peak = 0

    def synchronize(self) -> None:
        self._torch.cuda.synchronize()

    def release_cache(self) -> None:
        self._torch.cuda.empty_cache()

    def time(self, call: Callable[[], object]) -> int:
        torch = self._torch
        if self._flush is None:
            self._peak = torch.cuda.max_memory_allocated()
            self._flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=self.place)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.synchronize()
        self._flush.fill_(1)  # Evicts L2. The first event is queued behind it.
        start.record()
        result = call()
        end.record()
        self.synchronize()
        del result
        return max(round(float(start.elapsed_time(end)) * 1e6), 1)

    def peak_bytes(self) -> int | None:
        """The most that PyTorch's allocator has handed out, the flush buffer aside."""
        flush = 0 if self._flush is None else FLUSH_BYTES
        return int(max(self._peak, self._torch.cuda.max_memory_allocated() - flush))

    def free_bytes(self) -> int:
        return int(self._torch.cuda.mem_get_info()[0])

    def limits(self) -> Limits:
        """The arithmetic rate is that of a large matrix product with TF32 allowed."""
        torch = self._torch
        before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
        try:
            a, b = torch.rand(2, _MATRIX, _MATRIX, device=self.place)
            product = self._fastest(lambda: a @ b)
        finally:
            torch.backends.cuda.matmul.allow_tf32 = before
        return Limits(2 * _MATRIX**3 / product, 2 * a.nbytes / self._fastest(lambda: a.copy_(b)))


def open_device(protocol: Protocol) -> Device:
    return Gpu(protocol) if protocol.device == "cuda" else Device(protocol)
