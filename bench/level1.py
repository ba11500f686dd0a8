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
from torch._dynamo.utils import counters

import tailfuse
from tailfuse import _files
from tailfuse.bench.model_file import ModelFile
from tailfuse.torch.recording import current_report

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


class Level(NamedTuple):
    number: int = 1
    opening: str = _OPENING
    budget: shrinking.Budget = shrinking.SINGLE_OPS
    is_training: bool = True  # As KernelBench builds its models.

    def method(self) -> str:
        flops, nbytes, least_gain = self.budget
        exception = (
            f"\n  A halving that saves less than {least_gain:.0%} is not made, so a few stay over."
        )
        return f"""
## Method

- Each problem is shrunk by one rule. The largest of the sizes that its file names is halved, until
  a call has at most {flops / 1e9:g} GFLOP, and its inputs, weights and largest \
result fit in {nbytes >> 20} MiB.
  The batch counts sixteen-fold, and the model's own sizes, such as its channels, go last.\
{exception if least_gain else ""}
- The engine runs all of a problem, a part of it or none of it. PyTorch runs the rest.
- Each result must agree with eager's within the [tolerance](accuracy.md). Failing that, it must be
  within the tolerance of float64's, or within four times eager's own error.
- Both share a process and take turns. Its allocator keeps freed memory, so eager does not pay for
  page faults. A time is the least, over three rounds, of the median in a turn.
- `python bench/level{self.number}.py CHECKOUT 19 conv` times only problem 19 and those with \
`conv` in their
  names, and `--tsv FILE` appends each row to a file as it is measured."""


LEVEL = Level()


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
    """Each call starts from the same state, as a model may keep one, or draw."""
    torch.manual_seed(0)
    eager = copy.deepcopy(model)(*inputs)
    if (got.shape, got.dtype) != (eager.shape, eager.dtype):
        raise tailfuse.Error(f"its result is {got.dtype}{list(got.shape)}, unlike eager's")
    if torch.allclose(got, eager, TOLERANCE, TOLERANCE, equal_nan=True):
        return
    wide = (x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs)
    torch.manual_seed(0)
    exact = copy.deepcopy(model).double()(*wide)
    ours, eagers = (((y - exact).abs() / (1 + exact.abs())).max() / TOLERANCE for y in (got, eager))
    if not ours <= (4 * eagers if eagers > 1 else 1):
        raise tailfuse.Error(f"its error is {ours:.2f} times the tolerance, eager's {eagers:.2f}")


@torch.no_grad()
def time_problem(path: Path, seconds: float, level: Level = LEVEL) -> Row:
    torch.compiler.reset()
    file = ModelFile(str(path))
    shrinking.shrink(file, level.budget)
    model, inputs = file.build().train(level.is_training), file.inputs()
    fused = torch.compile(model, backend="tailfuse", dynamic=False)
    untouched, breaks = copy.deepcopy(model), counters["graph_break"].total()
    token = current_report.set(report := tailfuse.Report())  # `explain` would compile it again.
    try:
        torch.manual_seed(0)
        got = fused(*inputs)
    finally:
        current_report.reset(token)
    is_cut = report.fallback_ops or counters["graph_break"].total() > breaks
    engine = "none" if not report._regions else "part" if is_cut else "all"
    require_accuracy(got, untouched, inputs)
    del untouched
    calls = {"eager": lambda: model(*inputs), "tailfuse": lambda: fused(*inputs)}
    shapes = ", ".join("x".join(map(str, x.shape)) for x in inputs if torch.is_tensor(x))
    return Row(title_of(path), shapes, engine, **harness.best_turns(calls, seconds))


def summary(title: str, rows: list[Row]) -> list[str]:
    mean = statistics.geometric_mean(row.ratio for row in rows)
    return [title, str(len(rows)), str(sum(row.ratio < SLOW for row in rows)), f"**{mean:.2f}x**"]


def print_page(rows: list[Row], failures: list[str], level: Level = LEVEL) -> None:
    print(level.opening, harness.setting("torch"), sep="\n")
    groups = {
        "all": rows,
        "those with nothing left to PyTorch": [row for row in rows if row.engine == "all"],
        "those that the engine runs, in whole or in part": [
            row for row in rows if row.engine != "none"
        ],
    }
    summaries = [summary(title, group) for title, group in groups.items() if group]
    print(harness.table(["problems"], ["count", f"under {SLOW}x", "geometric mean"], summaries))
    print(harness.table(WORDS, FIGURES, map(Row.cells, rows)))
    if failures:
        print("\nThese problems failed, and are not counted:\n", *failures, sep="\n- ")
    print(level.method())


def chosen(checkout: Path, words: list[str], level: Level = LEVEL) -> list[Path]:
    folder = f"KernelBench/level{level.number}"
    files = {
        int(number): path
        for path in (checkout / folder).glob("*_*.py")
        if (number := path.name.partition("_")[0]).isdecimal()
    }
    if not files:
        raise tailfuse.Error(f"{checkout}: it has no problems in {folder}")
    numbers: set[int] = set()
    for word in words or [""]:
        named = {number for number, path in files.items() if word.lower() in path.stem.lower()}
        if not (found := {int(word)} & files.keys() if word.isdecimal() else named):
            raise tailfuse.Error(
                f"{checkout}: no problem in {folder} has the number or name {word}"
            )
        numbers |= found
    return [files[number] for number in sorted(numbers)]


def _run(level: Level, description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("checkout", type=Path, help="a checkout of KernelBench")
    add("words", nargs="*", help="the problems' numbers, or parts of their names (default: all)")
    add("--tsv", type=Path, metavar="FILE", help="append each row to this file")
    add("--seconds", type=float, default=0.1, help="the length of a turn (default: %(default)s)")
    arguments = parser.parse_intermixed_args()
    paths = chosen(arguments.checkout, arguments.words, level)
    if arguments.tsv:
        _files.require_writable(arguments.tsv)
    rows, failures = [], []
    with harness.warm_process() as worker:
        for path in paths:
            outcome = worker.submit(time_problem, path, arguments.seconds, level)
            if error := outcome.exception():
                failures.append(f"{title_of(path)}: {error}".splitlines()[0])
                print(failures[-1], file=sys.stderr, flush=True)
                continue
            rows.append(row := outcome.result())
            print(*row.cells(), sep="  ", file=sys.stderr, flush=True)
            harness.append_row(arguments.tsv, [*WORDS, *FIGURES], row.cells())
    print_page(rows, failures, level)
    if failures:
        sys.exit(f"{len(failures)} of {len(paths)} problems failed")


def main(level: Level, description: str | None) -> None:
    try:
        _run(level, description)
    except tailfuse.Error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(LEVEL, __doc__)
