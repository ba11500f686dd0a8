"""The answers to a problem's five sets of inputs, found in a worker."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from tailfuse import _core, _graphs
from tailfuse.bench import answers, cases, check, devices, float_types, problems
from tailfuse.bench.answers import Answer, Errors, Sampled
from tailfuse.bench.protocol import CHECKS, Protocol, check_seeds
from tailfuse.bench.sizing import Problem

_FEW_POINTS = 256


@dataclass
class Reference:
    answers: Sequence[Answer]
    eager: Errors | None = None  # What a problem with 16 bits is held to, in place of a tolerance.


def runs_without_torch(problem: Problem, protocol: Protocol) -> bool:
    return problem.graph_text is not None and protocol.device == "cpu"


def uses_torch(problem: Problem, protocol: Protocol) -> bool:
    if not runs_without_torch(problem, protocol):
        return True
    return problem.has_16_bits and find_spec("torch") is not None


@contextlib.contextmanager
def torch_session(protocol: Protocol) -> Iterator[Callable[[int], object]]:
    """Yields the function that seeds whatever a call draws, such as dropout's mask."""
    import torch

    torch.set_num_threads(protocol.threads)
    with torch.no_grad():
        yield torch.manual_seed


def _sampled(case: cases.GraphCase, graph: _core.Graph, threads: int) -> list[Sampled]:
    """`graph` is evaluated in float64, on the case's sources and at the case's positions."""
    problem = case.problem
    drawn = [node.op == "input" for node in graph.sources()]
    sample = check.sample_positions(case.graph)
    forms = [(y.shape, y.dtype) for y in _graphs.outputs(graph)]

    def share(points: list[int], trial: int) -> list[int]:
        """Where each point has its own cost, the five inputs divide the sample between them."""
        whole = problem.reference_bytes or len(points) <= _FEW_POINTS
        return points if whole else points[trial::CHECKS]

    def answer(trial: int, seed: int) -> Sampled:
        positions = [share(points, trial) for points in sample]
        pairs = zip(case.arrays, drawn, strict=True)
        arrays = [np.empty_like(x) if fresh else x for x, fresh in pairs]
        problems.redraw_inputs(case.graph, arrays, seed)
        return Sampled(forms, positions, check.expected_values(graph, arrays, positions))

    room = problems.available_bytes() // (2 * problem.bytes_needed(torch_copies=0))
    with ThreadPoolExecutor(max(1, min(threads, CHECKS, room))) as pool:
        return list(pool.map(answer, range(CHECKS), check_seeds()))


def _errors_of_eager(case: cases.Case, exact: Sequence[Answer], protocol: Protocol) -> Errors:
    errors = Errors()
    with torch_session(protocol):
        for seed, answer in zip(check_seeds(), exact, strict=True):
            case.draw(seed)
            answer.judge(case.model(*case.tensors()), errors)
    return errors


def _of_graph(problem: Problem, protocol: Protocol) -> Reference:
    case = cases.GraphCase(problem, devices.open_device(protocol).place)
    exact = _sampled(case, case.graph, protocol.threads)
    if not problem.has_16_bits:
        return Reference(exact)
    if uses_torch(problem, protocol):
        with contextlib.suppress(NotImplementedError, _core.Error):  # Eager lacks one of its ops.
            return Reference(exact, _errors_of_eager(case, exact, protocol))
    errors = Errors()
    rounded = _sampled(case, float_types.rounding_each_op(case.graph), protocol.threads)
    for answer, stand_in in zip(exact, rounded, strict=True):
        answer.compare(stand_in, errors)
    return Reference(exact, errors)


def _of_module(problem: Problem, protocol: Protocol, folder: Path) -> Reference:
    """Eager PyTorch's results, as in KernelBench. Those of 16 bits are measured against float64."""
    from tailfuse.bench.model_file import converted

    found: list[Answer] = []
    errors = Errors() if problem.has_16_bits else None
    with torch_session(protocol) as reseed:
        case = cases.open_case(problem, devices.open_device(protocol).place)
        model = case.model
        exact: Any = errors and copy.deepcopy(model).double()
        for trial, seed in enumerate(check_seeds()):
            case.draw(seed)
            wide = converted(case.tensors(), "float64") if errors else []
            reseed(seed)
            results = model(*case.tensors())
            if errors is None:
                found.append(answers.Stored.of(results, folder, trial))
                continue
            reseed(seed)
            found.append(answers.Stored.of(exact(*wide), folder, trial, like=results))
            found[-1].judge(results, errors)
    return Reference(found, errors)


def find(problem: Problem, protocol: Protocol, folder: Path) -> Reference:
    if problem.graph_text is not None and (protocol.device == "cpu" or problem.has_16_bits):
        return _of_graph(problem, protocol)
    return _of_module(problem, protocol, folder)
