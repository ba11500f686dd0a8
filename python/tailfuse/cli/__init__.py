"""The `tailfuse` command."""

import argparse
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tailfuse import __version__
from tailfuse._core import Error
from tailfuse._options import FALLBACK
from tailfuse.bench.float_types import FLOATS
from tailfuse.bench.protocol import Protocol
from tailfuse.cli import bench, convert, describe, profile, records, run, terminal

_Add = Callable[..., object]  # A command's `add_argument`.

_INTERRUPTED = 130
_DEVICES = ("cpu", "cuda")
_PRECISIONS = ("fp32", "tf32")
_FORCE = "also replace a file that this command reads, or did not write"
_PROBLEM = (
    "a KernelBench level-2 number, a KernelBench-style .py file, a .tfg graph or an .onnx model"
)


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 1 << 48:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2^48")
    return int(text)


def _amount(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _extent(text: str) -> tuple[str, int]:
    name, _, extent = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=N")
    return name, _positive(extent)


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.rpartition("=")
    try:
        if name:
            return name, json.loads(
                f"[{value}]" if "," in value and "[" not in value else value.lower()
            )
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} is not NAME=VALUE, with a number, a list, true or false"
    )


def _command(
    commands: Any, name: str, action: Callable[[argparse.Namespace], None], purpose: str
) -> _Add:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=purpose)
    parser.set_defaults(action=action)
    return parser.add_argument


def _add_sizes(add: _Add, batch: str = "its own, or else 1") -> None:
    add("--batch", type=_positive, metavar="N", help=f"batch size (default: {batch})")
    add(
        "--dim",
        type=_extent,
        action="append",
        default=[],
        metavar="NAME=N",
        help="the size of a symbolic dimension",
    )
    add(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="the value of an ONNX model's setting, such as sr=16000 or scales=1,1,2,2",
    )


def _add_dtype(add: _Add) -> None:
    add("--dtype", choices=FLOATS, help="the type of all its floats (default: their own)")


def _add_fallback(add: _Add) -> None:
    add(
        "--fallback",
        choices=[FALLBACK],
        help="what runs the ops of an ONNX model that tailfuse lacks",
    )


def _add_bench(add: _Add) -> None:
    add(
        "problems",
        nargs="*",
        metavar="PROBLEM",
        help=f"{_PROBLEM}, or all (default: 3 5 82 94 100)",
    )
    add(
        "--against",
        action="append",
        default=[],
        metavar="PEERS",
        help="any of eager,inductor,onnxruntime,openvino,tailfuse-float32, "
        "and .py files that define ModelNew",
    )
    add("--freeze", action="store_true", help="also time tailfuse with its weights packed once")
    add("--device", choices=_DEVICES, default="cpu", help="default: cpu")
    add("--precision", choices=_PRECISIONS, help="on a GPU (default: PyTorch's TF32 flags)")
    _add_sizes(add)
    _add_dtype(add)
    add("--gflop", type=_amount, metavar="X", help="halve each batch until a call is this small")
    add("--trials", type=_positive, metavar="N", help="timed calls (default: up to 100)")
    add(
        "--seconds",
        type=_amount,
        default=Protocol.seconds,
        metavar="X",
        help="on a CPU, the time for each contender's trials (default: %(default)g)",
    )
    add(
        "--timeout",
        type=_positive,
        default=1800,
        metavar="N",
        help="seconds after which a contender is stopped (default: %(default)s)",
    )
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--record", metavar="FILE.json", help="save a KernelIndex bundle, or resume from it")
    add("--report", metavar="FILE.html", help="write a page with charts")


def _add_records(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", dest="verb", required=True)
    for name, action, purpose in (
        ("show", records.show, "print each run"),
        ("verify", records.verify, "recompute digests, links and intervals"),
        ("compare", records.compare, "rank the runs that are comparable"),
        ("report", records.write_report, "write a page with charts"),
    ):
        add = _command(commands, name, action, purpose)
        add("files", nargs="+", metavar="FILE", help="a bundle, a bare record or a record's page")
    commands.choices["report"].add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help=f"a .html page, or a .svg of its speed-ups alone (default: {records.REPORT})",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tailfuse", description="Run a convolution or linear layer and its tail as one kernel."
    )
    parser.add_argument("--version", action="version", version=f"tailfuse {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    _add_bench(_command(commands, "bench", bench.main, "check and time problems"))
    _add_records(commands.add_parser("records", help="read, verify and compare benchmark records"))

    add = _command(commands, "explain", describe.explain, "show how a problem would run")
    add("problem", metavar="PROBLEM", help=_PROBLEM)
    _add_sizes(add)
    _add_dtype(add)
    add("--device", choices=_DEVICES, default="cpu", help="without a GPU, cuda means an H100")
    add("--precision", choices=(*_PRECISIONS, "bf16"), help="default: fp32")
    _add_fallback(add)

    add = _command(commands, "profile", profile.main, "time each stage of a problem on the CPU")
    add("problem", metavar="PROBLEM", help=_PROBLEM)
    _add_sizes(add)
    _add_dtype(add)
    add("--freeze", action="store_true", help="pack the weights once, not in each call")
    _add_fallback(add)
    add("--trace", metavar="FILE.json", help="also write one call in Chrome's trace format")
    add("--force", action="store_true", help="also replace a file that this command did not write")

    add = _command(commands, "run", run.main, "run a graph on tensors from files")
    add("graph", metavar="FILE", help="a .tfg graph or an .onnx model")
    add(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="NAME=FILE.npy, FILE.npy in the graph's order, or FILE.safetensors",
    )
    add(
        "-o",
        "--output",
        metavar="FILE",
        help="a .npy or .safetensors file (default: print the result)",
    )
    _add_fallback(add)
    add("--force", action="store_true", help=_FORCE)

    add = _command(
        commands, "convert", convert.main, "write an ONNX model as a graph and its weights"
    )
    add("model", metavar="FILE.onnx")
    add("graph", metavar="FILE.tfg", help="FILE.safetensors goes beside it")
    _add_sizes(add, "any, if the model takes any")
    add("--force", action="store_true", help=_FORCE)

    _command(
        commands, "info", describe.info, "show the CPU, any GPU, the kernels and the measured peak"
    )
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Like `parse_args`, but files and problems may also follow an option."""
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    lists = (getattr(arguments, name, None) for name in ("inputs", "problems", "files"))
    listed = next((each for each in lists if each is not None), None)
    if listed is not None and not any(word.startswith("-") for word in rest):
        listed += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    terminal.spell_out_unencodable()
    arguments = _parse(argv)
    try:
        arguments.action(arguments)
        sys.stdout.flush()
        return 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # The reader has gone; keep Python from flushing again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (Error, MemoryError) as error:
        cause = str(error) or "out of memory"
    terminal.warn(f"tailfuse: error: {cause}")
    return 1
