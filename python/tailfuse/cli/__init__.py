"""The `tailfuse` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from tailfuse import __version__
from tailfuse._core import Error
from tailfuse.cli import bench, describe, run

_INTERRUPTED = 130


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 1 << 48:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2^48")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tailfuse", description="Run a convolution or linear layer and its tail as one kernel."
    )
    parser.add_argument("--version", action="version", version=f"tailfuse {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    problem = "a KernelBench level-2 number or a .tfg graph"

    command = commands.add_parser("bench", help="check and time problems")
    command.add_argument(
        "problems", nargs="*", metavar="PROBLEM", help=f"{problem} (default: 3 5 82 94 100)"
    )
    command.add_argument(
        "--against", default="", metavar="PEERS", help="any of eager,inductor,onnxruntime,openvino"
    )
    command.add_argument(
        "--batch", type=_positive, metavar="N", help="batch size (default: the graph's, if it fits)"
    )
    command.add_argument(
        "--trials", type=_positive, default=5, metavar="N", help="timed calls (default: 5)"
    )
    command.add_argument("--json", action="store_true", help="print JSON instead of a table")
    command.set_defaults(action=bench.main)

    command = commands.add_parser("explain", help="show how a problem would run")
    command.add_argument("problem", metavar="PROBLEM", help=problem)
    command.add_argument("--batch", type=_positive, metavar="N", help="batch size")
    command.add_argument(
        "--device", choices=("cpu", "cuda"), default="cpu", help="without a GPU, cuda means an H100"
    )
    command.add_argument("--precision", choices=("fp32", "tf32"), help="default: fp32")
    command.set_defaults(action=describe.explain)

    command = commands.add_parser("run", help="run a graph on tensors from files")
    command.add_argument("graph", metavar="FILE", help="a .tfg graph")
    command.add_argument(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="NAME=FILE.npy, FILE.npy in the graph's order, or FILE.safetensors",
    )
    command.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="a .npy or .safetensors file (default: print the result)",
    )
    command.set_defaults(action=run.main)

    command = commands.add_parser(
        "info", help="show the CPU, any GPU, the kernels and the measured peak"
    )
    command.set_defaults(action=describe.info)
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Like `parse_args`, but files and problems may also follow an option."""
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    listed = getattr(arguments, "inputs", getattr(arguments, "problems", None))
    if listed is not None and not any(word.startswith("-") for word in rest):
        listed += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    try:
        status: int = arguments.action(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # The reader has gone; keep Python from flushing again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (Error, MemoryError) as error:
        cause = str(error) or "out of memory"
    else:
        return status
    print(f"tailfuse: error: {cause}", file=sys.stderr)
    return 1
