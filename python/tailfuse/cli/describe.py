"""`tailfuse explain` and `tailfuse info`."""

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tailfuse
from tailfuse import __version__, _core, _cuda
from tailfuse._core import Error
from tailfuse._graphs import Network
from tailfuse._options import Options
from tailfuse.bench import contenders, machine, problems, sizing
from tailfuse.cli import fallback, terminal


def _gpu() -> str:
    try:
        device = _core.cuda_device(0)
        return f"{device.name}, {device.architecture}, through {_core.cuda_compiler()}"
    except Error as error:
        return f"none in use: {error}"


@contextlib.contextmanager
def model_case(arguments: argparse.Namespace, place: str) -> Iterator[tuple[Any, Sequence[Any]]]:
    """A KernelBench-style file's model and inputs. The file is blamed for what then fails."""
    path = arguments.problem
    problems.refuse_sizes(path, arguments.dim, arguments.set)
    contenders.require(["torch"], path)
    from tailfuse.bench import cases, devices, model_trace, worker
    from tailfuse.bench.protocol import Protocol

    device = devices.open_device(Protocol(place))
    budget = sizing.Budget(arguments.batch, None, device.free_bytes(), torch_copies=2)
    problem = model_trace.fit(path, budget, arguments.dtype)
    if problem.reduced:
        terminal.warn(f"{path}: {problem.reduced}")
    try:
        sizing.require_room(problem, budget)
        case = cases.open_case(problem, device.place)
        case.draw(problems.SEED)
        yield case.model, case.tensors()
    except Exception as error:
        raise Error(f"{path}: {worker.failure(error)}") from error
    print("inputs:", *(f"{x.dtype}{x.shape}" for x in problem.inputs))


def network_of(arguments: argparse.Namespace) -> Network:
    sizes = arguments.batch, dict(arguments.dim), dict(arguments.set)
    return problems.network(arguments.problem, *sizes, arguments.dtype)


def _explain_file(arguments: argparse.Namespace) -> None:
    """The backend plans a region as it first runs it, so this makes one call."""
    with model_case(arguments, arguments.device) as (model, inputs):
        report = tailfuse.explain(model, *inputs, options={"precision": arguments.precision})
    print(report)


def _explain_split(arguments: argparse.Namespace) -> None:
    if arguments.device != "cpu":
        raise Error("--fallback is for the CPU")
    with terminal.interruptible():
        options = Options(precision=arguments.precision, fallback=arguments.fallback)
        program, inputs = fallback.example_call(arguments, options)
        program(*inputs)
    print(program.explain(), end="")


def explain(arguments: argparse.Namespace) -> None:
    if arguments.fallback:
        _explain_split(arguments)
        return
    if contenders.is_model_file(arguments.problem):
        _explain_file(arguments)
        return
    with terminal.interruptible():
        network = network_of(arguments)
        graph = network.graph
        program = Options(precision=arguments.precision).compile(graph, freeze=network.is_frozen)
        text = _cuda.explain(program, graph) if arguments.device == "cuda" else program.explain()
    print(graph.text(), text, sep="\n", end="")


def info(_: argparse.Namespace) -> None:
    cpu = _core.machine()
    rows = {
        "version": __version__,
        "processor": machine.processor(),
        "caches": f"L1 {cpu.l1_bytes >> 10} KiB, L2 {cpu.l2_bytes >> 10} KiB",
        "kernels": f"{cpu.kernels} (this CPU runs {', '.join(cpu.supported)})",
        "threads": cpu.threads,
        "FMA peak": f"{_core.measure_peak() / 1e9:.0f} GFLOP/s, measured",
        "GPU": _gpu(),
        "problems": " ".join(problems.built_in()),
    }
    for name, value in rows.items():
        print(f"{name:<10} {value}")
