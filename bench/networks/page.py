"""Writes the page of results from the files that run.py leaves: page.py FOLDER PAGE.md"""

import json
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from models import NETWORKS

from tailfuse import _core
from tailfuse.bench import machine

Row = dict[str, Any]
PEERS = ("eager", "inductor", "onnxruntime", "openvino")
OURS = ("tailfuse-frozen", "tailfuse-onnx", "tailfuse")
_PAGE = """\
# Whole networks

`make bench-networks` writes this page. [Will it help my model?](will-it-help.md) reads it for you.

Hardware: {processor}, with {kernels} kernels on {threads} threads.
Versions: PyTorch {torch}, ONNX Runtime {onnxruntime}, OpenVINO {openvino}.

## Speed

Times are in ms. A speed-up is over the fastest of the four peers, which is in bold. **Frozen** is
`torch.compile` with [`freeze`](options.md#freeze), **ONNX** is `tailfuse.load` on the file that
ONNX Runtime and OpenVINO get, and **default** is `torch.compile` with no options, which folds and
packs the weights in every call.

| network | batch | eager | inductor | ONNX Runtime | OpenVINO | frozen | ONNX | default |
|---|---|---|---|---|---|---|---|---|
{speeds}
| geometric mean | | | | | | {means} |

## Memory, start and error

With `freeze`. Memory is in MB, and leaves out the weights and their packed copies.

| network | batch | memory | eager's | share | first result, s | inductor's | share \
| error | eager's |
|---|---|---|---|---|---|---|---|---|---|
{costs}

## Method

- The networks come unmodified from timm, MONAI, diffusers and transformers, but for DCGAN and
  ESRGAN. The ResNets are pretrained, and the others have random weights. `bench/networks/models.py`
  gives their sizes.
- All contenders share a process and take turns, in up to five rounds. A time is the median over
  the rounds of the median in a turn. glibc gives them huge pages and keeps freed memory.
- Inductor freezes the weights, unless it then fails to compile. OpenVINO is held to float32.
- **Memory** is how far one warm call raises the resident memory, in another process, where all
  idle memory goes back to the system.
- **The first result** includes Dynamo's tracing. tailfuse goes first, and inductor has an empty
  cache.
- **Error** is the largest on the first sample against float64, as a share of the
  [tolerance](accuracy.md). This page is not written if one of tailfuse's is beyond
  both that and four times eager's error.
"""


def line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def fastest_peer(row: Row) -> float:
    return min(row["seconds"][name] for name in PEERS)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f}"


def speeds(row: Row) -> str:
    best, times = fastest_peer(row), row["seconds"]
    cells = [NETWORKS[row["network"]].title, row["batch"]]
    for name in PEERS:
        bold = "**" * (times[name] == best)
        cells.append(f"{bold}{milliseconds(times[name])}{bold}")
    for name in OURS:
        cells.append(f"{milliseconds(times[name])} ({best / times[name]:.2f}x)")
    return line(cells)


def mean_speedup(rows: list[Row], name: str) -> str:
    mean = statistics.geometric_mean(fastest_peer(row) / row["seconds"][name] for row in rows)
    return f"**{mean:.2f}x**"


def costs(row: Row) -> str:
    ours, eager = (row["peak_bytes"][name] / 1e6 for name in ("tailfuse", "eager"))
    memory = [f"{ours:.1f}", f"{eager:.1f}", f"{ours / eager:.2f}"]
    first, cold = (row["first_seconds"][name] for name in ("tailfuse-frozen", "inductor"))
    # At the second batch size, inductor's cache is no longer empty.
    start = (
        [f"{first:.1f}", f"{cold:.1f}", f"{first / cold:.2f}"] if row["batch"] == 1 else [""] * 3
    )
    errors = [f"{row['share_of_tolerance'][name]:.3f}" for name in ("tailfuse-frozen", "eager")]
    return line([NETWORKS[row["network"]].title, row["batch"], *memory, *start, *errors])


def require_right(row: Row) -> None:
    for name in OURS:
        within = row["share_of_tolerance"][name] <= 1
        if not (within or row["error"][name] <= 4 * row["error"]["eager"]):
            raise SystemExit(f"{name} is wrong on {row['network']} at batch {row['batch']}")


def page(rows: list[Row]) -> str:
    for row in rows:
        require_right(row)
    cpu = _core.machine()
    return _PAGE.format(
        processor=machine.generation(),
        kernels=cpu.kernels,
        threads=cpu.threads,
        **{name: machine.version(name) for name in ("torch", "onnxruntime", "openvino")},
        speeds="\n".join(map(speeds, rows)),
        means=" | ".join(mean_speedup(rows, name) for name in OURS),
        costs="\n".join(map(costs, rows)),
    )


if __name__ == "__main__":
    folder, target = map(Path, sys.argv[1:])
    files = (folder / f"{name}.json" for name in NETWORKS)
    target.write_text(page([row for file in files for row in json.loads(file.read_text())]))
