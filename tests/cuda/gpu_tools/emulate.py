"""Runs a problem's CUDA kernels in the emulator. Exits with 0 only if they match the reference."""

import argparse
import os
import sys
import tempfile
import warnings
from collections.abc import Sequence

from gpu_tools import emulation, graphs
from tailfuse import Error, _cuda
from tailfuse._options import Options
from tailfuse.bench import float_types, problems


def _error_ratio(arguments: argparse.Namespace) -> tuple[float, int]:
    most_flops = arguments.gflop * 1e9
    if arguments.problem.endswith(".py"):
        from gpu_tools import kernelbench

        return kernelbench.error_ratio(arguments.problem, arguments.precision, most_flops)
    graph = graphs.shrink(
        problems.network(arguments.problem, dtype=arguments.dtype).graph, most_flops
    )
    print("inputs:", *(node.shape for node in graph.sources() if node.op == "input"))
    print(_cuda.explain(Options(arguments.precision).compile(graph, freeze=False), graph), end="")
    return graphs.error_ratio(graph, arguments.precision or "fp32")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="emulate", description=__doc__)
    parser.add_argument("problem", help="a built-in number, a .tfg graph or a KernelBench .py file")
    parser.add_argument("--gpu", choices=emulation.GPUS, default="sm_90")
    parser.add_argument(
        "--precision", choices=("fp32", "tf32"), help="default: fp32, or PyTorch's flags for a .py"
    )
    parser.add_argument("--dtype", choices=float_types.FLOATS, help="of all floats of a graph")
    parser.add_argument(
        "--gflop", type=float, default=0.3, help="shrink the input to about this (default: 0.3)"
    )
    arguments = parser.parse_args(argv)
    if arguments.dtype and arguments.problem.endswith(".py"):
        parser.error("--dtype is for a built-in problem or a .tfg graph")

    os.environ.update(emulation.environment())
    # A kernel that fails its first-use check is replaced with a warning, and must not pass here.
    warnings.filterwarnings("error", "tailfuse: .*failed its first-use check")
    try:
        with tempfile.TemporaryDirectory() as cache, emulation.gpu(arguments.gpu):
            os.environ["TAILFUSE_CACHE_DIR"] = cache
            ratio, count = _error_ratio(arguments)
    except (Error, OSError, RuntimeWarning) as error:
        print(f"emulate: error: {error}", file=sys.stderr)
        return 1
    verdict = "match" if ratio <= 1 else "MISMATCH"
    print(f"{verdict}: the largest error in {count} elements is {ratio:.3g} of the tolerance")
    return 0 if ratio <= 1 else 1


if __name__ == "__main__":
    sys.exit(main())
