"""Shrinks a KernelBench-style file to a budget, through the sizes that it names at its top."""

import contextlib
from typing import Any, NamedTuple

import torch

from tailfuse import Error
from tailfuse.bench import model_trace
from tailfuse.bench.model_file import ModelFile

_BATCH_WEIGHT = 16  # So that images stay large beside their batch.
_SMALLEST_HALVED = 4


class Budget(NamedTuple):
    flops: float = 2e9
    nbytes: int = 64 << 20
    # If set, a halving must save this share of what is furthest over, or the file stays over.
    least_gain: float = 0

    def excess(self, cost: tuple[float, int]) -> float:
        return max(cost[0] / self.flops, cost[1] / self.nbytes)

    def prefers(self, lower: tuple[float, int], cost: tuple[float, int]) -> bool:
        if not self.least_gain:
            return lower < cost
        return self.excess(lower) < (1 - self.least_gain) * self.excess(cost)


SINGLE_OPS = Budget()


def _cost(file: ModelFile) -> tuple[float, int]:
    """FLOPs and bytes, found without any values."""
    try:
        with torch.device("meta"):
            model = file.build()
    except Error:  # Its constructor reads values.
        model = file.build().to("meta")
    with torch.device("meta"):
        inputs = file.inputs()
        _, flops, largest = model_trace.trace(model, inputs)
    sources = [x for x in (*inputs, *model.parameters()) if torch.is_tensor(x)]
    return flops, largest + sum(x.nbytes for x in sources)


def _extent(value: Any) -> int:
    """Of a whole number, a shape with one axis, or a list of equal widths. Else it is 0."""
    if isinstance(value, list) and value and value.count(value[0]) == len(value):
        return _extent(value[0])
    number = value[0] if isinstance(value, tuple) and len(value) == 1 else value
    return number if type(number) is int else 0


def _halved(value: Any) -> Any:
    return type(value)(map(_halved, value)) if isinstance(value, tuple | list) else value // 2


def _candidates(file: ModelFile) -> list[str]:
    """The largest first, but those that define the model, such as its channels, last."""
    arguments = file.init_inputs()

    def rank(name: str) -> tuple[bool, int]:
        value = file.names[name]
        file.names[name] = _halved(value)
        defines_model = file.init_inputs() != arguments
        file.names[name] = value
        return defines_model, -_extent(value) * (_BATCH_WEIGHT if name == "batch_size" else 1)

    return sorted((k for k, v in file.names.items() if _extent(v) >= _SMALLEST_HALVED), key=rank)


def _halve_one(
    file: ModelFile, cost: tuple[float, int], budget: Budget
) -> tuple[float, int] | None:
    """Halve the first size that lowers the cost, with its equals if they must match."""
    sizes = {name: file.names[name] for name in _candidates(file)}
    for name, size in sizes.items():
        for group in ([name], [other for other in sizes if _extent(sizes[other]) == _extent(size)]):
            file.names |= {each: _halved(sizes[each]) for each in group}
            with contextlib.suppress(RuntimeError, ValueError, AssertionError):
                if budget.prefers(lower := _cost(file), cost):
                    return lower
            file.names |= sizes
    if budget.least_gain:
        return None
    raise Error(f"{file.path}: no size is left to halve, at {cost[0]:g} FLOPs and {cost[1]} bytes")


def shrink(file: ModelFile, budget: Budget = SINGLE_OPS) -> None:
    cost: tuple[float, int] | None = _cost(file)
    while cost and budget.excess(cost) > 1:
        cost = _halve_one(file, cost, budget)
