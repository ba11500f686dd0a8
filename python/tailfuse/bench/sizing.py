"""A problem at one size, and the batch that the user, a budget of work and the memory allow."""

import contextlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from tailfuse import _core, _graphs, _tensors
from tailfuse._core import Error
from tailfuse._graphs import Network
from tailfuse.bench import check, float_types, problems
from tailfuse.records import digests

_LEAST_BUDGETED_BATCH = 2  # Batch norm needs two samples.
_TYPE_NAMES = {"float32": "fp32", "float64": "fp64", "float16": "fp16", "bfloat16": "bf16"}


def type_name(dtype: str) -> str:
    """As a record spells it."""
    return _TYPE_NAMES.get(dtype, dtype)


class Tensor(NamedTuple):
    name: str
    shape: list[int]
    dtype: str = "fp32"
    batched: bool = False


@dataclass(frozen=True)
class Problem:
    name: str  # As the user gave it.
    graph_text: str | None  # None for a KernelBench-style file.
    source_digest: str  # The same at every batch.
    batch: int | None
    inputs: list[Tensor]
    outputs: list[Tensor]
    flops: float
    source_bytes: int
    output_bytes: int
    largest_bytes: int
    reference_bytes: int = 0  # What the float64 reference needs beyond the inputs.
    has_model_new: bool = False
    reduced: str | None = None  # Why the batch is not the one asked for.
    has_weights: bool = False  # Of its own, in files that each worker reads.
    dims: Mapping[str, int] = field(default_factory=dict)  # An ONNX model's symbolic extents.
    settings: Mapping[str, Any] = field(default_factory=dict)
    dtype: str | None = None  # That all its floats were put into.
    has_16_bits: bool = False

    def network(self) -> Network:
        assert self.graph_text is not None
        if self.has_weights:
            return problems.network(self.name, self.batch, self.dims, self.settings, self.dtype)
        return Network(_core.Graph.parse(self.graph_text.encode(), "<problem>"))

    def bytes_needed(self, torch_copies: int) -> int:
        """An estimate. PyTorch holds up to four of the largest intermediate."""
        needed = self.source_bytes + max(self.output_bytes, self.reference_bytes) + (128 << 20)
        for_torch = torch_copies * self.source_bytes + 4 * self.largest_bytes + (1 << 30)
        return max(needed, for_torch) if torch_copies else needed


class Budget(NamedTuple):
    batch: int | None
    gflop: float | None
    free_bytes: int
    # Of the inputs and weights, in a contender that uses PyTorch. 0 if none does.
    torch_copies: int


def describe_graph(
    name: str,
    batch: int | None,
    dims: Mapping[str, int] | None = None,
    settings: Mapping[str, Any] | None = None,
    dtype: str | None = None,
) -> Problem:
    def size(nodes: list[_core.Node]) -> int:
        return sum(
            _tensors.dtype_named(node.dtype).itemsize * math.prod(node.shape) for node in nodes
        )

    source = problems.read(name)
    network = float_types.retyped(problems.sized(name, source, batch, dims, settings), dtype)
    graph = network.graph
    original = (
        source.graph.text().encode() if isinstance(source, Network) else Path(name).read_bytes()
    )
    if settings:  # Other values make another problem.
        original += json.dumps(settings, sort_keys=True).encode()
    sources, outputs = graph.sources(), _graphs.outputs(graph)
    batch = problems.batch_of(graph)
    inputs = [node for node in sources if node.op == "input"] or sources
    return Problem(
        name=name,
        graph_text=graph.text(),
        source_digest=digests.of_bytes(original),
        batch=batch,
        inputs=[
            Tensor(f"input_{i}", x.shape, type_name(x.dtype), batched=x.shape[:1] == [batch])
            for i, x in enumerate(inputs, 1)
        ],
        outputs=[
            Tensor(f"output_{i}", y.shape, type_name(y.dtype)) for i, y in enumerate(outputs, 1)
        ],
        flops=sum(node.flops for node in graph.nodes()),
        source_bytes=size(sources),
        output_bytes=size(outputs),
        largest_bytes=max((size([node]) for node in graph.nodes() if node.operands), default=0),
        reference_bytes=check.bytes_needed(graph),
        has_weights=bool(network.weights),
        dims=dims or {},
        settings=settings or {},
        dtype=dtype,
        has_16_bits=float_types.has_narrow(graph),
    )


def fit(describe: Callable[[int | None], Problem], budget: Budget) -> Problem:
    """Halve the batch until the work is within its budget, and then until the problem fits."""
    problem = describe(budget.batch)
    asked = problem.batch

    def halve_while(too_large: Callable[[Problem], bool], least: int, why: str) -> None:
        nonlocal problem
        with contextlib.suppress(Error):  # The problem has its batch built in, as in a reshape.
            while too_large(problem) and problem.batch is not None and problem.batch > least:
                half = describe(max(problem.batch // 2, least))
                problem = replace(half, reduced=f"{why}, so the batch is {half.batch}, not {asked}")

    if gflop := budget.gflop:
        why = f"the budget is {gflop:g} GFLOP"
        halve_while(lambda x: x.flops > gflop * 1e9, _LEAST_BUDGETED_BATCH, why)
    copies = budget.torch_copies
    halve_while(lambda x: x.bytes_needed(copies) > budget.free_bytes, 1, "memory is short")
    return problem


def require_room(problem: Problem, budget: Budget) -> None:
    if (needed := problem.bytes_needed(budget.torch_copies)) > budget.free_bytes:
        cause = f"about {needed >> 20} MiB are needed, but {budget.free_bytes >> 20} MiB are free"
        raise Error(f"does not fit in memory: {cause}")
