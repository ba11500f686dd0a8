"""`tailfuse explain` and `tailfuse info`."""

import argparse
import platform
import re
from pathlib import Path

from tailfuse import __version__, _core, _cuda
from tailfuse._options import Options
from tailfuse.bench import problems


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    found = re.search(
        r"^model name\s*: (.+)", listing.read_text() if listing.exists() else "", re.M
    )
    return found[1] if found else platform.machine()


def _gpu() -> str:
    try:
        device = _core.cuda_device(0)
        return f"{device.name}, {device.architecture}, through {_core.cuda_compiler()}"
    except _core.Error as error:
        return f"none in use: {error}"


def explain(arguments: argparse.Namespace) -> int:
    graph = problems.find(arguments.problem, arguments.batch)
    program = Options(precision=arguments.precision).compile(graph, freeze=False)
    text = _cuda.explain(program, graph) if arguments.device == "cuda" else program.explain()
    print(graph.text(), text, sep="\n", end="")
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
        "GPU": _gpu(),
        "problems": " ".join(problems.built_in()),
    }
    for name, value in rows.items():
        print(f"{name:<10} {value}")
    return 0
