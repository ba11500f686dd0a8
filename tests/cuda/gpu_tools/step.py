"""One process of the GPU check. It appends each finding to $FINDINGS as a line of JSON."""

import argparse
import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpu_tools import emulation, extras, graphs, kernels, probes
from tailfuse import _core

Finding = dict[str, Any]


def _device() -> Iterator[Finding]:
    import torch

    if torch.cuda.is_available():  # Later processes find its libraries in the page cache.
        x = torch.ones(8, 8, 8, 8, device="cuda")
        (torch.conv2d(x, x).view(8, 8) @ x[0, 0]).cpu()
    device = _core.cuda_device(0)
    yield {
        "card": device.name,
        "architecture": device.architecture,
        "compiler": _core.cuda_compiler(),
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        "source_hash": _core.cuda_source_hash(),
    }


def _wrappers(side: str, folder: Path) -> Iterator[Finding]:
    """The values of both sides are kept, for the emulator to be corrected by."""
    expected = np.load(folder / "probes-emulator.npz") if side == "card" else None
    values: dict[str, Any] = {}
    for entry, got in probes.run():
        values[entry] = got
        np.savez_compressed(folder / f"probes-{side}.npz", **values)
        if expected is not None:
            count = probes.differences(entry, got, expected[entry])
            yield {"probe": entry, "differences": count, "passed": count == 0}


def _sanitizer(name: str) -> Iterator[Finding]:
    """Small, and without PyTorch, which would crawl there."""
    for title, graph in kernels.named(name, kernels.SANITIZED_FLOPS).items():
        error, _ = graphs.error_ratio(graph, "tf32", sample=True)
        yield {"problem": title, "error": error, "passed": error <= 1}


def _typed() -> Iterator[Finding]:
    kernels.compile_ahead(kernels.of_step("typed", []))
    for title, graph in extras.typed_graphs().items():
        error, _ = graphs.error_ratio(graph, "fp32")
        yield {"problem": title, "error": error, "passed": error <= 1}


def _findings(arguments: argparse.Namespace) -> Iterator[Finding]:
    step, own = arguments.step, arguments.own
    if step == "device":
        yield from _device()
    elif step == "wrappers":
        yield from _wrappers(own[0], arguments.folder)
    elif step == "typed":
        yield from _typed()
    elif step == "sanitizer":
        yield from _sanitizer(own[0])
    else:
        from gpu_tools import rig, torch_steps

        bench = rig.Rig(rehearsal=arguments.emulated)
        with bench.active():
            yield from getattr(torch_steps, step)(bench, *own)


def _compile(step: str, own: list[str]) -> None:
    if step != "wrappers":
        kernels.compile_ahead(kernels.of_step(step, own))
    elif own == ["card"]:
        _core.compile_cuda_probes(probes.source(wgmma=True), _core.CudaDevice())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step")
    parser.add_argument("own", nargs="*")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--emulated", action="store_true")
    parser.add_argument("--compile", action="store_true", help="only that, which needs no GPU")
    arguments = parser.parse_args()
    if arguments.compile:
        _compile(arguments.step, arguments.own)
        return
    with contextlib.ExitStack() as stack:
        if arguments.emulated or arguments.own == ["emulator"]:
            os.environ.update(emulation.environment())
            stack.enter_context(emulation.gpu())
        file = stack.enter_context(Path(os.environ["FINDINGS"]).open("a"))
        _core.trace_cuda_launches(True)
        for finding in _findings(arguments):
            # JSON has no infinity, which is the error of a NaN in the wrong place.
            plain = {key: "inf" if x == float("inf") else x for key, x in finding.items()}
            print(json.dumps(plain), file=file, flush=True)


if __name__ == "__main__":
    main()
