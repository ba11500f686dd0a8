"""Counts what the kernels of the five problems cost on an H100, without one.

It fails if a count is above its budget, or above the one in budget.json.
"""

import argparse
import contextlib
import ctypes
import json
import math
import multiprocessing
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from gpu_tools import emulation, kernels, machine_code
from tailfuse import _core, _graphs
from tailfuse._tensors import bits, dtype_named
from tailfuse.bench import problems

Counts = dict[str, float]

COMMITTED = Path(__file__).with_name("budget.json")
# Counts are for this many results of 64 channels, or of a linear layer's 128 rows, whatever the
# tile is.
_UNITS = {"3": 256, "5": 192, "82": 256, "94": 256, "100": 192}
# In 16 bits a row has half as many sectors, and two stores may share one at each of its ends.
# Problem 82 stores so little that to fill its sectors gains nothing on an H100.
_BUDGETS: dict[str, Counts] = {
    "3": {"slots": 1500, "sectors": 1.05},
    "5": {"slots": 2000, "sectors": 1.05},
    "82": {"slots": 700, "sectors": 1.9},
    "94": {"sectors": 1.05},
    "100": {"slots": 1400, "sectors": 1.05},
    "3 bfloat16": {"slots": 1500, "sectors": 1.2},
    "5 bfloat16": {"slots": 2000, "sectors": 1.2},
    "82 bfloat16": {"slots": 750, "sectors": 3.7},
    "94 bfloat16": {"sectors": 1.2},
    "100 bfloat16": {"slots": 1500, "sectors": 1.2},
}
_SAMPLED_BLOCKS = 60
_TILES_PER_BLOCK = 6  # So few that none is drawn.


def _graph(name: str) -> _core.Graph:
    number, _, dtype = name.partition(" ")
    return problems.network(number, dtype=dtype or None).graph


def _unit(name: str) -> int:
    return _UNITS[name.partition(" ")[0]]


def _program(graph: _core.Graph) -> _core.Program:
    return kernels.program(graph, kernels.default_rule(graph))


def _plan(graph: _core.Graph) -> str:
    inputs, outputs = (
        [(0, node.shape, ()) for node in nodes]
        for nodes in (graph.sources(), _graphs.outputs(graph))
    )
    return _core.explain_cuda(_program(graph), inputs, outputs, _core.CudaDevice())


def _entry(plan: str) -> str:
    return "tailfuse_linear" if "tailfuse_linear" in plan else "tailfuse_convolution"


def _find(pattern: str, text: str) -> str:
    (found,) = re.findall(pattern, text)
    return str(found)


def disassemble(graph: _core.Graph) -> tuple[str, str]:
    """The plan of a graph of one stage, and its machine code."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TAILFUSE_CACHE_DIR"] = cache
        plan = _plan(graph)
        if "not compiled" in plan:
            raise _core.Error(plan)
        (entry,) = Path(cache).iterdir()  # See src/cuda/jit/disk_cache.cpp.
        header, rest = entry.read_bytes().split(b"\0", 1)
        entry.write_bytes(rest[: int(header.split()[3])])
        tool = Path(sysconfig.get_path("purelib")) / "nvidia/cu13/bin/nvdisasm"
        return plan, subprocess.check_output([tool, "--print-code", entry], text=True)


def _instructions(name: str) -> Counts:
    plan, listing = disassemble(_graph(name))
    chunks = int(_find(r"(\d+) chunks? of", plan))
    if "features" in plan:  # Two consumers share the tile, and four loading warps each chunk.
        size = int(_find(r"(\d+) features", plan))
        consumers, team, pieces = 2, 4, int(_find(r"in (\d+) pieces", plan))
    else:
        size = math.prod(json.loads(_find(r"channels x (\[.*?\])", plan)))
        consumers, team, pieces = 1, 1, 1
    tile = machine_code.count_tile(listing, _entry(plan), machine_code.Trips(chunks, pieces))
    counts: Counts = {
        key: round(n * (team if key == "loader" else consumers) * _unit(name) / size)
        for key, n in tile.items()
    }
    slots = counts["loader"] + counts["products"] + counts["tail"]
    return counts | {"slots": slots, "launches": plan.count("  launch ")}


def _sectors(name: str) -> float:
    """Runs the first blocks of the real kernel in the emulator, from a wider grid."""
    os.environ.update(emulation.environment())
    graph = _graph(name)
    with tempfile.TemporaryDirectory() as cache, emulation.gpu(multiprocessors=132):
        os.environ["TAILFUSE_CACHE_DIR"] = cache
        plan = _plan(graph)
        tiles = int(_find(r"(\d+) tiles of", plan))
        emulator = emulation.library()
        blocks = tiles if "features" in plan else tiles // _TILES_PER_BLOCK // 2 * 2
        count = 1 if "features" in plan else _SAMPLED_BLOCKS
        emulator.tailfuse_emulator_excerpt(_entry(plan).encode(), blocks, count)
        buffers, views = [], []
        for node in graph.sources() + _graphs.outputs(graph):
            size, dtype = math.prod(node.shape), dtype_named(node.dtype)
            buffers.append(_core.CudaBuffer(0, dtype.itemsize * size, 0))
            buffers[-1].write(bits(np.ones(min(size, 1 << 24), dtype)))
            views.append((buffers[-1].address, node.shape, ()))
        # The first-use check finds the tiles that were left out.
        with contextlib.suppress(_core.KernelMismatch):
            _core.run_cuda(_program(graph), views[:-1], views[-1:], 0, None, None)
        emulator.tailfuse_emulator_sector_ratio.restype = ctypes.c_double
        return round(float(emulator.tailfuse_emulator_sector_ratio()), 3)


def measure(names: Sequence[str]) -> dict[str, Counts]:
    # A process loads one compiler, so each job has its own.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=spawn, max_tasks_per_child=1) as pool:
        sectors = pool.map(_sectors, names)
        counts = pool.map(_instructions, names)
        rows = zip(names, counts, sectors, strict=True)
        return {name: own | {"sectors": ratio} for name, own, ratio in rows}


def excesses(measured: dict[str, Counts], committed: dict[str, Counts]) -> list[str]:
    found = []
    for name, counts in measured.items():
        budgets = _BUDGETS[name]
        for key, count in counts.items():
            for kind, limit in (("budget", budgets.get(key)), ("committed", committed[name][key])):
                if limit is not None and not count <= limit:
                    found.append(f"problem {name}: {key} is {count}, above the {kind} {limit}")
    return found


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpu-budget", description=__doc__)
    parser.add_argument("--update", action="store_true", help="write the counts to budget.json")
    arguments = parser.parse_args(argv)

    measured = measure(list(_BUDGETS))
    columns = ("cycles", "slots", "loader", "products", "tail", "sectors", "launches")
    print(f"{'problem':<12}", *(f"{title:>9}" for title in (*columns, "budget")))
    for name, counts in measured.items():
        cells = (*(counts[title] for title in columns), _BUDGETS[name].get("slots", ""))
        print(f"{name:<12}", *(f"{cell:>9}" for cell in cells))

    record: dict[str, Any] = {"format_version": 1, "compiler": _core.cuda_compiler()}
    if arguments.update:
        COMMITTED.write_text(json.dumps(record | {"problems": measured}, indent=1) + "\n")
    committed = json.loads(COMMITTED.read_text())
    found = excesses(measured, committed["problems"])
    print(*found, sep="\n", end="\n" if found else "")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
