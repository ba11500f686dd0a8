"""Fits the cost model's coefficients to timings from every processor that has been measured.

It first measures this processor, for each set of kernels that has no table in bench/costs yet.
"""

import argparse
import os
import re
import subprocess
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from tailfuse import _core
from tailfuse._files import write_text
from tailfuse.bench import machine

ROOT = Path(__file__).resolve().parent.parent
TABLES = ROOT / "bench/costs"
HEADER = ROOT / "src/cpu/cost/coefficients.h"
COEFFICIENT = re.compile(r"(double \w+ = )([\d.e+-]+);")
# A layer's methods and tiles compete with each other, so their common error matters less.
WEIGHT_OF_A_LAYERS_MEAN = 0.3
# Doubling a coefficient counts like a miss of 10% in one timing. So those that the timings say
# nothing about stay as they are.
WEIGHT_OF_A_CHANGE = 0.14


class Table:
    """The timings of one processor and one set of kernels, with the model that predicts them."""

    def __init__(self, path: Path, program: str) -> None:
        self.name = path.stem
        layers, fitted, cycles = [], [], []
        for number, line in enumerate(path.read_text().splitlines()[1:]):
            first = line.partition("\t")[0]
            if not first.isdigit():
                layer, is_fitted = number, first == "fitted"
                continue
            layers.append(layer)
            fitted.append(is_fitted)
            cycles.append(float(first))
        self.layers, self.fitted, self.cycles = map(np.array, (layers, fitted, cycles))
        self._model = subprocess.Popen(
            [program, "predict", path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def predict(self, values: np.ndarray) -> np.ndarray:
        print(*values, file=self._model.stdin, flush=True)
        return np.array(self._model.stdout.readline().split(), float)

    def misses(self, values: np.ndarray) -> np.ndarray:
        """The logarithms of predicted over measured time, less most of each layer's mean."""
        logs = np.log(self.predict(values) / self.cycles)
        used = np.isfinite(logs) & self.fitted
        logs, layers = logs[used] - logs[used].mean(), self.layers[used]
        means = np.bincount(layers, logs)[layers] / np.bincount(layers)[layers]
        return logs - (1 - WEIGHT_OF_A_LAYERS_MEAN) * means

    def regrets(self, values: np.ndarray, fitted: bool) -> np.ndarray:
        """For each layer, the time of what the model would choose, over the best that was timed."""
        predicted = self.predict(values)
        used = np.isfinite(predicted) & (self.fitted == fitted)
        groups = [used & (self.layers == layer) for layer in np.unique(self.layers[used])]
        return np.array(
            [self.cycles[own][predicted[own].argmin()] / self.cycles[own].min() for own in groups]
        )


def measure(program: str) -> None:
    processor = re.sub(r"\W+", "-", machine.generation().lower()).strip("-")
    for kernels in sorted(set(_core.machine().supported) - {"baseline"}):
        if not (path := TABLES / f"{processor}-{kernels}.tsv").exists():
            print("measuring", path.name, flush=True)
            environment = os.environ | {"TAILFUSE_ISA": kernels}
            write_text(
                path, subprocess.check_output([program, "measure"], env=environment, text=True)
            )


def fit(tables: list[Table], start: np.ndarray) -> np.ndarray:
    def residuals(changes: np.ndarray) -> np.ndarray:
        misses = [table.misses(start * np.exp(changes)) for table in tables]
        return np.concatenate([*misses, WEIGHT_OF_A_CHANGE * changes])

    changes = least_squares(
        residuals, np.zeros(len(start)), loss="soft_l1", f_scale=0.1, x_scale=1.0, max_nfev=25
    ).x
    return np.array([float(f"{value:.3g}") for value in start * np.exp(changes)])


def report(tables: list[Table], candidates: dict[str, np.ndarray]) -> None:
    print("The time of the model's choice over the best timed: mean, worst, layers within 10%")
    for table in tables:
        for fitted in (True, False):
            print(f"{table.name}, {'fitted' if fitted else 'unseen'} layers")
            for name, values in candidates.items():
                regrets = table.regrets(values, fitted)
                close = f"{(regrets <= 1.1).sum()} of {len(regrets)}"
                print(f"  {name:8} {regrets.mean():.3f}  {regrets.max():.2f}  {close}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of tailfuse_costs")
    parser.add_argument("--write", action="store_true", help=f"put the fit into {HEADER.name}")
    arguments = parser.parse_args()
    measure(arguments.program)
    tables = [Table(path, arguments.program) for path in sorted(TABLES.glob("*.tsv"))]
    header = HEADER.read_text()
    present = np.array([float(value) for _, value in COEFFICIENT.findall(header)])
    fitted = fit(tables, present)
    report(tables, {"present": present, "refitted": fitted})
    if arguments.write:
        values = iter(fitted)
        write_text(HEADER, COEFFICIENT.sub(lambda line: f"{line[1]}{next(values):g};", header))


if __name__ == "__main__":
    main()
