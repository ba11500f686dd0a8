"""Times KernelBench's level 1, shrunk to fit, against eager, and prints docs/level1.md."""

import argparse
import copy
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

import harness
import shrinking
import torch
from torch import Tensor, nn

import tailfuse
from tailfuse import _files
from tailfuse.bench.model_file import ModelFile

WORDS = ("problem", "inputs", "engine")
FIGURES = ("eager", "tailfuse", "ratio")
TOLERANCE = 1e-4
SLOW = 0.9
_OPENING = """\
# KernelBench level 1

`make bench-level1 KERNELBENCH=CHECKOUT` writes this page from a checkout of KernelBench. Its level
1 has single ops, so there is little to fuse. Each problem runs through `torch.compile` with the
default options. Times are in ms for a call, and a ratio is eager's time over tailfuse's.
"""
_METHOD = f"""
## Method

- Each problem is shrunk by one rule. The largest of the sizes that its file names is halved, until
  a call has at most {shrinking.MOST_FLOPS / 1e9:g} GFLOP, and its inputs, weights and largest \
result fit in {shrinking.MOST_BYTES >> 20} MiB.
  The batch counts sixteen-fold, and the model's own sizes, such as its channels, go last.
- The engine runs all of a problem, a part of it or none of it. PyTorch runs the rest.
- Each result must agree with eager's within the [tolerance](accuracy.md). Failing that, it must be
  within the tolerance of float64's, or within four times eager's own error.
- Both share a process and take turns. Its allocator keeps freed memory, so eager does not pay for
  page faults. A time is the least, over three rounds, of the median in a turn.
- `python bench/level1.py CHECKOUT 19 conv` times only problem 19 and those with `conv` in their
  names, and `--tsv FILE` appends each row to a file as it is measured."""


class Row(NamedTuple):
    title: str
    inputs: str
    engine: str
    eager: float
    tailfuse: float

    @property
    def ratio(self) -> float:
        return self.eager / self.tailfuse

    def cells(self) -> list[str]:
        times = f"{1e3 * self.eager:.2f}", f"{1e3 * self.tailfuse:.2f}"
        return [self.title, self.inputs, self.engine, *times, f"{self.ratio:.2f}"]


def title_of(path: Path) -> str:
    return " ".join(filter(None, path.stem.split("_")))


def require_accuracy(got: Tensor, model: nn.Module, inputs: list[Any]) -> None:
    eager = model(*inputs)
    if (got.shape, got.dtype) != (eager.shape, eager.dtype):
        raise tailfuse.Error(f"its result is {got.dtype}{list(got.shape)}, unlike eager's")
    if torch.allclose(got, eager, TOLERANCE, TOLERANCE, equal_nan=True):
        return
    wide = (x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs)
    exact = copy.deepcopy(model).double()(*wide)
    ours, eagers = (((y - exact).abs() / (1 + exact.abs())).max() / TOLERANCE for y in (got, eager))
    if not ours <= (4 * eagers if eagers > 1 else 1):
        raise tailfuse.Error(f"its error is {ours:.2f} times the tolerance, eager's {eagers:.2f}")


@torch.no_grad()
def time_problem(path: Path, seconds: float) -> Row:
    torch.compiler.reset()
    file = ModelFile(str(path))
    shrinking.shrink(file)
    model, inputs = file.build(), file.inputs()
    report = tailfuse.explain(model, *inputs)
    engine = "none" if not report._regions else "part" if report.fallback_ops else "all"
    fused = torch.compile(model, backend="tailfuse", dynamic=False)
    require_accuracy(fused(*inputs), model, inputs)
    calls = {"eager": lambda: model(*inputs), "tailfuse": lambda: fused(*inputs)}
    shapes = ", ".join("x".join(map(str, x.shape)) for x in inputs if torch.is_tensor(x))
    return Row(title_of(path), shapes, engine, **harness.best_turns(calls, seconds))


def summary(title: str, rows: list[Row]) -> list[str]:
    mean = statistics.geometric_mean(row.ratio for row in rows)
    return [title, str(len(rows)), str(sum(row.ratio < SLOW for row in rows)), f"**{mean:.2f}x**"]


def print_page(rows: list[Row], failures: list[str]) -> None:
    print(_OPENING, harness.setting("torch"), sep="\n")
    groups = {
        "all": rows,
        "those that the engine runs, in whole or in part": [
            row for row in rows if row.engine != "none"
        ],
    }
    summaries = [summary(title, group) for title, group in groups.items() if group]
    print(harness.table(["problems"], ["count", f"under {SLOW}x", "geometric mean"], summaries))
    print(harness.table(WORDS, FIGURES, map(Row.cells, rows)))
    if failures:
        print("\nThese problems failed, and are not counted:\n", *failures, sep="\n- ")
    print(_METHOD)


def chosen(checkout: Path, words: list[str]) -> list[Path]:
    files = {
        int(number): path
        for path in (checkout / "KernelBench/level1").glob("*_*.py")
        if (number := path.name.partition("_")[0]).isdecimal()
    }
    if not files:
        raise tailfuse.Error(f"{checkout}: it has no problems in KernelBench/level1")
    numbers: set[int] = set()
    for word in words or [""]:
        named = {number for number, path in files.items() if word.lower() in path.stem.lower()}
        if not (found := {int(word)} & files.keys() if word.isdecimal() else named):
            raise tailfuse.Error(f"{checkout}: no problem of level 1 has the number or name {word}")
        numbers |= found
    return [files[number] for number in sorted(numbers)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("checkout", type=Path, help="a checkout of KernelBench")
    add("words", nargs="*", help="the problems' numbers, or parts of their names (default: all)")
    add("--tsv", type=Path, metavar="FILE", help="append each row to this file")
    add("--seconds", type=float, default=0.1, help="the length of a turn (default: %(default)s)")
    arguments = parser.parse_intermixed_args()
    paths = chosen(arguments.checkout, arguments.words)
    if arguments.tsv:
        _files.require_writable(arguments.tsv)
    rows, failures = [], []
    with harness.warm_process() as worker:
        for path in paths:
            outcome = worker.submit(time_problem, path, arguments.seconds)
            if error := outcome.exception():
                failures.append(f"{title_of(path)}: {error}".splitlines()[0])
                print(failures[-1], file=sys.stderr, flush=True)
                continue
            rows.append(row := outcome.result())
            print(*row.cells(), sep="  ", file=sys.stderr, flush=True)
            harness.append_row(arguments.tsv, [*WORDS, *FIGURES], row.cells())
    print_page(rows, failures)
    if failures:
        sys.exit(f"{len(failures)} of {len(paths)} problems failed")


if __name__ == "__main__":
    try:
        main()
    except tailfuse.Error as error:
        sys.exit(str(error))
