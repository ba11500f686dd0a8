"""KernelBench's level-2 problems as PyTorch modules, at reduced sizes.

level2.json holds facts about the problems and none of their code: the shapes and ATen calls that
`torch.export` traced in training mode, from commit 423217d9 of KernelBench (Stanford's Scaling
Intelligence Lab, MIT licence). Among an op's `args`, "%3" is the result of op 3 and "%x" the tensor
named x. `gflop` counts the contractions at full size, and `small` holds the reduced shapes.
"""

import functools
import json
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

Record = dict[str, Any]


@functools.cache
def problems() -> dict[int, Record]:
    """Every problem's record by number. The records are shared: do not modify them."""
    text = Path(__file__).with_suffix(".json").read_text(encoding="utf-8")
    return {record["number"]: record for record in json.loads(text)}


def _draw(shape: list[int], init: list[Any], rng: torch.Generator) -> torch.Tensor:
    kind, *values = init
    tensor = torch.empty(shape, dtype=torch.float32)
    if kind == "uniform":
        return tensor.uniform_(*values, generator=rng)
    if kind == "normal":
        return tensor.normal_(*values, generator=rng)
    if kind == "constant":
        return tensor.fill_(*values)
    if kind == "counter":
        return torch.zeros(shape, dtype=torch.int64)
    raise ValueError(f"unknown initialiser {kind!r}")


def _target(op: str) -> Callable[..., Any]:
    if op == "getitem":
        return operator.getitem
    return operator.attrgetter(op)(torch.ops.aten)


def _graph(record: Record, attributes: list[str]) -> fx.Graph:
    graph = fx.Graph()
    values = {spec["name"]: graph.placeholder(spec["name"]) for spec in record["inputs"]}
    values |= {name: graph.get_attr(name) for name in attributes}

    def resolve(arg: Any) -> Any:
        if isinstance(arg, list):
            return [resolve(item) for item in arg]
        if isinstance(arg, str) and arg.startswith("%"):
            return values[arg[1:]]
        return arg

    for index, op in enumerate(record["ops"]):
        values[str(index)] = graph.call_function(_target(op["op"]), tuple(resolve(op["args"])))
    graph.output(resolve(record["output"]["value"]))
    return graph


def load(number: int) -> tuple[nn.Module, list[torch.Tensor]]:
    """The module and its inputs, which are signed. Parameters that start as constants get noise.

    Training mode is part of the graph, so `eval()` has no effect.
    """
    record = problems()[number]
    rng = torch.Generator().manual_seed(0)
    shrunk = {spec["name"]: spec for spec in record["small"].get("parameters", [])}

    state: dict[str, torch.Tensor] = {}
    for spec in record["parameters"]:
        spec = shrunk.get(spec["name"], spec)
        value = _draw(spec["shape"], spec["init"], rng)
        if spec["init"][0] == "constant":
            value += _draw(spec["shape"], ["normal", 0.0, 0.5], rng)
        state[spec["name"]] = nn.Parameter(value)
    for spec in record["buffers"] + record["constants"]:
        state[spec["name"]] = _draw(spec["shape"], spec["init"], rng)

    module = fx.GraphModule(state, _graph(record, list(state)), f"Level2Problem{number}")
    inputs = [_draw(shape, ["uniform", -1.0, 1.0], rng) for shape in record["small"]["inputs"]]
    return module, inputs
