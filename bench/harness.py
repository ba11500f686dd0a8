"""What the benchmarks that print a page share: a process, a way of timing, and tables."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from tailfuse import _core
from tailfuse.bench import launcher, machine

Call = Callable[[], Any]
Times = dict[str, float]  # Seconds for a call, by contender.

PLAIN = dict(os.environ)  # For a process with the usual allocator.
_TITLES = {"torch": "PyTorch", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
_SECONDS_TO_SETTLE = 0.01


def warm_process() -> ProcessPoolExecutor:
    """Its allocator keeps freed memory, so no contender pays for page faults in each call."""
    os.environ |= launcher.environment()  # Only a new process takes up the allocator's options.
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _turn(call: Call, seconds: float) -> float:
    call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def best_turns(calls: Mapping[str, Call], seconds: float, rounds: int = 3) -> Times:
    """The least, over the rounds, of the median of the warm calls in a turn of this length."""
    turns: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if name == "onnxruntime":  # It has threads of its own, and OpenMP's spin for a while.
                time.sleep(_SECONDS_TO_SETTLE)
            turns[name].append(_turn(call, seconds))
    return {name: min(times) for name, times in turns.items()}


def resident_growth(call: Call) -> int:
    """The bytes by which a call raises the resident memory, at its peak."""

    def status(field: str) -> int:
        with open("/proc/self/status", encoding="utf-8") as lines:
            return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))

    Path("/proc/self/clear_refs").write_text("5", encoding="utf-8")  # This resets the peak.
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def setting(*packages: str) -> str:
    cpu = _core.machine()
    versions = ", ".join(f"{_TITLES[name]} {machine.version(name)}" for name in packages)
    hardware = f"{machine.generation()}, with {cpu.kernels} kernels on {cpu.threads} threads"
    return f"Hardware: {hardware}.\nVersions: {versions}."


def table(words: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """In Markdown, after an empty line."""
    lines = ["| " + " | ".join(cells) + " |" for cells in ([*words, *figures], *rows)]
    return "\n".join(["", lines[0], "|" + "---|" * len(words) + "--:|" * len(figures), *lines[1:]])


def append_row(path: Path | None, columns: Sequence[str], cells: Sequence[str]) -> None:
    """To a file of tab-separated values, if there is one. A new file gets the headings first."""
    if path:
        with path.open("a") as file:
            for row in [cells] if file.tell() else [columns, cells]:
                print(*row, sep="\t", file=file)
