"""Shrinks a KernelBench-style file to a budget, through the sizes that it names at its top."""

import contextlib
from typing import Any

import torch

from tailfuse import Error
from tailfuse.bench import model_trace
from tailfuse.bench.model_file import ModelFile

MOST_FLOPS = 2e9
MOST_BYTES = 64 << 20
_BATCH_WEIGHT = 16  # So that images stay large beside their batch.
_SMALLEST_HALVED = 4


def _cost(file: ModelFile) -> tuple[float, int]:
    """FLOPs and bytes, found without any values."""
    with torch.device("meta"):
        model, inputs = file.build(), file.inputs()
        _, flops, largest = model_trace.trace(model, inputs)
    sources = [x for x in (*inputs, *model.parameters()) if torch.is_tensor(x)]
    return flops, largest + sum(x.nbytes for x in sources)


def _extent(value: Any) -> int:
    """Of a whole number, or of a shape with one axis. Else it is 0."""
    number = value[0] if isinstance(value, tuple) and len(value) == 1 else value
    return number if type(number) is int else 0


def _halved(value: Any) -> Any:
    return (value[0] // 2,) if isinstance(value, tuple) else value // 2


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


def _halve_one(file: ModelFile, cost: tuple[float, int]) -> tuple[float, int]:
    """Halve the first size that lowers the cost, with its equals if they must match."""
    sizes = {name: file.names[name] for name in _candidates(file)}
    for name, size in sizes.items():
        for group in ([name], [other for other in sizes if _extent(sizes[other]) == _extent(size)]):
            file.names |= {each: _halved(sizes[each]) for each in group}
            with contextlib.suppress(RuntimeError, ValueError):
                if (lower := _cost(file)) < cost:
                    return lower
            file.names |= sizes
    raise Error(f"{file.path}: no size is left to halve, at {cost[0]:g} FLOPs and {cost[1]} bytes")


def shrink(file: ModelFile) -> None:
    cost = _cost(file)
    while cost[0] > MOST_FLOPS or cost[1] > MOST_BYTES:
        cost = _halve_one(file, cost)
