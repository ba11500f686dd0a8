"""`tailfuse explain` and `tailfuse info`."""

import argparse
import platform
import re
from pathlib import Path

from tailfuse import __version__, _core
from tailfuse._options import Options
from tailfuse._program import Program
from tailfuse.bench import problems


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    found = re.search(
        r"^model name\s*: (.+)", listing.read_text() if listing.exists() else "", re.M
    )
    return found[1] if found else platform.machine()


def explain(arguments: argparse.Namespace) -> int:
    graph = problems.find(arguments.problem, arguments.batch)
    print(graph.text(), Program(graph, Options()).explain(), sep="\n", end="")
    return 0


def info(_: argparse.Namespace) -> int:
    machine = _core.machine()
    rows = {
        "version": __version__,
        "processor": processor(),
        "caches": f"L1 {machine.l1_bytes >> 10} KiB, L2 {machine.l2_bytes >> 10} KiB",
        "kernels": f"{machine.kernels} (this CPU runs {', '.join(machine.supported)})",
        "threads": machine.threads,
        "FMA peak": f"{_core.measure_peak() / 1e9:.0f} GFLOP/s, measured",
        "problems": " ".join(problems.built_in()),
    }
    for name, value in rows.items():
        print(f"{name:<10} {value}")
    return 0
