"""What only a new process shows. It prints a line of JSON.

fresh.py start tailfuse|onnxruntime FILE SHAPES   # Seconds to the first result, in two parts.
fresh.py memory tailfuse|onnxruntime FILE SHAPES  # Bytes: after the first shape, and at the most.

SHAPES is a JSON file with a list of calls, each a list of its inputs' shapes.
"""

import importlib
import json
import math
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

Call = Sequence[Sequence[int]]


def _open(engine: ModuleType, path: str) -> Any:
    options = getattr(engine, "SessionOptions", SimpleNamespace)()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    return engine.InferenceSession(path, options)


def _run(session: Any, values: np.ndarray, call: Call) -> None:
    ports = zip(session.get_inputs(), call, strict=True)
    session.run(None, {x.name: values[: math.prod(shape)].reshape(shape) for x, shape in ports})


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def start(name: str, path: str, values: np.ndarray, calls: list[Call]) -> list[float]:
    """The second session shows what the first spent on imports and on starting threads."""
    times = []
    for _ in range(2):
        before = time.perf_counter()
        _run(_open(importlib.import_module(name), path), values, calls[0])
        times.append(time.perf_counter() - before)
    return times


def memory(name: str, path: str, values: np.ndarray, calls: list[Call]) -> list[int]:
    session, sizes = _open(importlib.import_module(name), path), []
    for call in [calls[0], *calls]:
        _run(session, values, call)
        sizes.append(_resident())
    return [sizes[1], max(sizes)]


if __name__ == "__main__":
    what, name, path, shapes = sys.argv[1:]
    calls = json.loads(Path(shapes).read_text())
    values = np.random.default_rng(0).random(max(map(math.prod, calls[0])), np.float32)
    print(json.dumps({"start": start, "memory": memory}[what](name, path, values, calls)))
