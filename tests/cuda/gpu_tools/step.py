"""One step of the GPU check, in a process of its own. Each finding is a line of JSON."""

import argparse
import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpu_tools import emulation, extras, graphs, probes
from tailfuse import _core

_SANITIZED_FLOPS = 1e8


def _findings(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    fixtures = arguments.output.with_name("probes.npz")
    if arguments.step == "device":
        device = _core.cuda_device(0)
        yield {
            "card": device.name,
            "architecture": device.architecture,
            "compiler": _core.cuda_compiler(),
            "source_hash": _core.cuda_source_hash(),
        }
    elif arguments.step == "emulated_wrappers":
        np.savez(fixtures, allow_pickle=False, **probes.record())
    elif arguments.step == "wrappers":
        expected = np.load(fixtures)
        for entry, got in probes.record().items():
            count = probes.differences(entry, got, expected[entry])
            yield {"probe": entry, "differences": count, "passed": count == 0}
    elif arguments.step == "sanitizer":  # Small, and without PyTorch, which would crawl there.
        cases = {n: graphs.small(n, _SANITIZED_FLOPS) for n in arguments.problems}
        for name, graph in (cases | extras.graphs()).items():
            error, _ = graphs.error_ratio(graph, "tf32", sample=True)
            yield {"problem": name, "error": error, "passed": error <= 1}
    else:
        from gpu_tools import rig, torch_steps

        bench = rig.Rig(arguments.problems, rehearsal=arguments.emulated)
        with bench.active():
            yield from getattr(torch_steps, arguments.step)(bench)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step")
    parser.add_argument("output", type=Path)
    parser.add_argument("problems", nargs="*")
    parser.add_argument("--emulated", action="store_true")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        if arguments.emulated:
            os.environ.update(emulation.environment())
            stack.enter_context(emulation.gpu())
        file = stack.enter_context(arguments.output.open("w"))
        for finding in _findings(arguments):
            # JSON has no infinity, which is the error of a NaN in the wrong place.
            plain = {key: "inf" if x == float("inf") else x for key, x in finding.items()}
            print(json.dumps(plain), file=file, flush=True)


if __name__ == "__main__":
    main()
