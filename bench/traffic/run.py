"""Times traffic whose shapes change: run.py FOLDER [PART...]

FOLDER holds the files of shipped.py. It prints the page docs/traffic.md, or these parts of it.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

sys.path += [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "networks")]
import applications
import files
import harness
from shipped import MODELS, Shape, span

ENGINES = ("onnxruntime", "tailfuse")
OCR = ("detector", "recogniser", "classifier")
SHAPES_FOR_MEMORY = 10_000
LARGEST = {"recogniser": (3, 3, 48, 640), "classifier": (12, 3, 48, 320)}
_STARTS = 21
_OPENING = """\
# Traffic whose shapes change

`make bench-traffic` writes this page. It times the [shipped ONNX files](shipped.md) and three
published programs with inputs as they come to a server, where few shapes repeat. Times are in ms.
"""
_METHOD = f"""
## Method

- Contenders take turns in one process, in float32, and must first agree: within the
  [tolerance](accuracy.md), or on the text or the tokens. A shape is *seen* on its second call.
- For an ONNX file, a time is the median over {files.PASSES} passes of the mean in a pass. For each
  pass, every contender is loaded afresh and called once at the shape of [that page](shipped.md).
- RapidOCR reads {applications.PAGES} generated pages of different sizes, with 4 to 16 lines each.
  Only its session class is replaced, and the time includes its own work on the pictures.
- MiniLM encodes sentences of {applications.LENGTHS} lengths from 8 to 200 tokens, and distilgpt2
  generates {applications.TOKENS} tokens after each of three prompts. Both are compiled with
  `dynamic=True` and `freeze`.
- A start is the median of {_STARTS} new processes that have imported NumPy, with the file in the
  page cache. Memory is the resident size of a whole process, with the usual allocator."""


def _path(folder: Path, name: str) -> Path:
    return MODELS[name].source.obtain(folder, MODELS[name].shape)


def _in_warm_process(function: Callable[..., harness.Times], *arguments: Any) -> harness.Times:
    with harness.warm_process() as worker:
        return worker.submit(function, *arguments).result()


def _in_new_process(what: str, engine: str, path: Path, calls: list[list[Shape]]) -> list[float]:
    with tempfile.NamedTemporaryFile("w") as shapes:
        print(json.dumps(calls), file=shapes, flush=True)
        command = [sys.executable, Path(__file__).with_name("fresh.py"), what, engine, path]
        return json.loads(subprocess.check_output([*command, shapes.name], env=harness.PLAIN))


def _ms(times: harness.Times, names: Sequence[str]) -> list[str]:
    return [f"{1e3 * times[name]:.2f}" for name in names]


def shapes(folder: Path) -> None:
    rows, speedups = [], {}
    for name, given in files.SHAPES.items():
        times = _in_warm_process(files.time_new_shapes, name, _path(folder, name))
        speedups[name] = times["onnxruntime"] / times["tailfuse"]
        cells = _ms(times, ["onnxruntime", "openvino", "tailfuse", "seen"])
        rows.append([MODELS[name].title, span(given), *cells, f"{speedups[name]:.2f}x"])
    figures = ["ONNX Runtime", "OpenVINO", "tailfuse", "a seen shape", "over ONNX Runtime"]
    print(harness.table(["a new shape on every call", "input"], figures, rows))
    ocr, every = map(statistics.geometric_mean, (map(speedups.get, OCR), speedups.values()))
    print(f"\nThe geometric mean is **{ocr:.2f}x** for RapidOCR's three, and {every:.2f}x for all.")


def programs(_: Path) -> None:
    rows = []
    for title, peer, function in (
        ("RapidOCR, from a picture to its text", "ONNX Runtime", applications.time_pages),
        ("MiniLM, for a sentence", "eager", applications.time_sentences),
        ("distilgpt2's `generate`, for a token", "eager", applications.time_tokens),
    ):
        times = _in_warm_process(function)
        theirs = next(iter(times))
        seen = _ms(times, ["seen"]) if "seen" in times else [""]
        speedup = f"{times[theirs] / times['tailfuse']:.2f}x"
        rows.append([title, peer, *_ms(times, [theirs, "tailfuse"]), *seen, speedup])
    figures = ["its time", "tailfuse", "a seen shape", "speed-up"]
    print(harness.table(["program", "peer"], figures, rows))
    theirs, ours = (1e6 * each for each in _in_warm_process(applications.time_warm_call).values())
    print(f"\nA warm call of a tiny layer takes {ours:.1f} µs, and {theirs:.1f} with `aot_eager`.")


def start(folder: Path) -> None:
    rows = []
    for name in files.SHAPES:
        model, path = MODELS[name], _path(folder, name)
        call = [model.shape, *model.states]
        runs = [
            [_in_new_process("start", engine, path, [call]) for engine in ENGINES]
            for _ in range(_STARTS)
        ]
        cells = [
            f"{1e3 * statistics.median(run[engine][session] for run in runs):.0f}"
            for session in (0, 1)
            for engine in (0, 1)
        ]
        rows.append([model.title, *cells])
    figures = ["ONNX Runtime", "tailfuse", "ONNX Runtime, again", "tailfuse, again"]
    print(harness.table(["import, load and first result"], figures, rows))
    print("\n*Again* is a second session in the same process, which has nothing left to import.")


def memory(folder: Path) -> None:
    rows, rng = [], random.Random(0)
    for name, largest in LARGEST.items():
        batch, channels, height, width = largest
        calls = [[largest]] + [
            [(rng.randint(1, batch), channels, height, rng.randint(16, width))]
            for _ in range(SHAPES_FOR_MEMORY)
        ]
        sizes = [_in_new_process("memory", each, _path(folder, name), calls) for each in ENGINES]
        cells = [f"{first / 1e6:.0f}, then {most / 1e6:.0f}" for first, most in sizes]
        rows.append([MODELS[name].title, span([largest]), *cells])
    words = [f"MB at the largest shape, then over {SHAPES_FOR_MEMORY:,} random ones", "largest"]
    print(harness.table(words, ["ONNX Runtime", "tailfuse"], rows))


def main(folder: Path, names: list[str]) -> None:
    parts = {part.__name__: part for part in (shapes, programs, start, memory)}
    if unknown := set(names) - set(parts):
        sys.exit(f"unknown part {', '.join(sorted(unknown))}; choose from {', '.join(parts)}")
    print(_OPENING, harness.setting("torch", "onnxruntime", "openvino"), sep="\n")
    for name in names or parts:
        parts[name](folder)
    print(_METHOD)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:])
