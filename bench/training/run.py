"""Times steps of training, and measures their memory: run.py [NAME...]

It prints the tables of docs/training-speed.md, for all networks or for these.
"""

import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

sys.path += [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "networks")]
import harness
import steps
from tasks import HEADLINE, TASKS

_OPENING = """\
# The speed of training

`make bench-training` writes this page. A step is the forward pass, a cross-entropy and the backward
pass, in float32 and in training mode, without an optimiser. The ResNets, MobileNetV3, ConvNeXt, ViT
and distilgpt2 have their published weights, and inputs are random. The 3D U-Net is MONAI's `UNet`.
All contenders of a row share a process and take turns, and a speed-up is over the faster peer.
"""
# Every tensor gets pages of its own and gives them back, which favours eager: with the usual
# allocator its peak is higher.
_RETURN_MEMORY = {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=65536"}


def _peak(name: str, contender: str) -> int:
    with (
        mock.patch.dict(os.environ, _RETURN_MEMORY),
        ProcessPoolExecutor(1, get_context("spawn")) as worker,
    ):
        return worker.submit(steps.peak_bytes, name, contender).result()


def main(names: list[str]) -> None:
    timed, held, gains = [], [], {}
    for name in names:
        print(name, file=sys.stderr, flush=True)
        with harness.warm_process() as worker:
            times, errors = worker.submit(steps.time_steps, name).result()
            forgotten = worker.submit(steps.share_without_no_grad, name).result()
        gains[name] = min(times[peer] for peer in steps.PEERS) / times["tailfuse"]
        title, shape = TASKS[name].title, " x ".join(map(str, TASKS[name].shape))
        each = (f"{1e3 * seconds:.0f}" for seconds in times.values())
        timed.append([title, shape, *each, f"{gains[name]:.2f}x", f"{forgotten:.2f}"])
        eager, ours = (_peak(name, contender) for contender in ("eager", "tailfuse"))
        megabytes = f"{eager / 1e6:.0f}", f"{ours / 1e6:.0f}", f"{ours / eager:.2f}"
        held.append([title, *megabytes, f"{errors['eager']:.0e}", f"{errors['tailfuse']:.0e}"])
    if names[: len(HEADLINE)] == list(HEADLINE):
        mean = statistics.geometric_mean(gains[name] for name in HEADLINE)
        timed.insert(len(HEADLINE), ["geometric mean", *[""] * 4, f"**{mean:.2f}x**", ""])

    print(_OPENING, harness.setting("torch"), sep="\n")
    print("""
## Time

Times are in ms. The last column is about inference, in eval mode: it has the speed of a call with
gradients enabled, as a share of its speed under `no_grad`.""")
    figures = ["eager", "inductor", "tailfuse", "speed-up", "without `no_grad`"]
    print(harness.table(["network", "input"], figures, timed))
    print("""
## Memory and error

The memory is what three steps add to the resident peak, in MB, with an allocator that returns freed
pages at once. It includes the gradients and all of the engine's pool. The error is that of all
gradients together against float64, relative to their norm. Where it is above 1e-4, it comes from
[gates at their edges](accuracy.md#gradients).""")
    figures = ["eager", "tailfuse", "share", "eager's error", "tailfuse's error"]
    print(harness.table(["network"], figures, held))


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(TASKS):
        sys.exit(f"{__doc__}The networks are {', '.join(TASKS)}.")
    main(sys.argv[1:] or list(TASKS))
