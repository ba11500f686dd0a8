"""A region's ATen ops as a graph of the engine's."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils import _pytree as pytree

from tailfuse import _core
from tailfuse.frontend.sizes import is_open
from tailfuse.torch import strides
from tailfuse.torch.builder import Builder, Form, Mask, Value
from tailfuse.torch.conform import INNER, as_traced
from tailfuse.torch.rules import RULES, VIEWS, WIDE
from tailfuse.torch.strides import Layout
from tailfuse.torch.support import SIZE_QUERIES

# The arithmetic that leaves a size open.
SIZE_ARITHMETIC = operator.add, operator.sub, operator.mul, operator.neg, operator.floordiv
_ON_SIZES: dict[Any, Any] = {
    **{op: op for op in (*SIZE_ARITHMETIC, operator.mod, operator.getitem, operator.eq)},
    **{op: op for op in (operator.ne, operator.lt, operator.le, operator.gt, operator.ge)},
    torch.sym_max: max,
    torch.sym_min: min,
    **SIZE_QUERIES,
}


class Role(NamedTuple):
    """A region's part in training. Gradients and saved values are judged by their norms."""

    is_backward: bool = False
    saved: int = 0  # So many of its results, at the end, are only for the backward pass.


@dataclass
class Plan:
    """The region at one set of sizes and strides."""

    graph: _core.Graph
    frozen: bool
    sources: list[Layout]  # The tensors among the arguments, then the masks.
    results: list[Form | Mask | int | float]
    masks: list[Mask]
    origins: dict[int, int]  # For each op in the graph, its node's position in the region.
    demands: dict[int, str]  # As the builder has them.
    chosen: Any = None  # What the device's region has made of it.

    def with_masks(self, results: list[Any], drawn: list[torch.Tensor]) -> list[Any]:
        """The backward pass asks for them."""
        return [drawn[self.masks.index(x)].bool() if isinstance(x, Mask) else x for x in results]


def described(argument: Any) -> Any:
    if not isinstance(argument, torch.Tensor):
        return argument
    return Form(Layout(tuple(argument.shape), argument.stride()), argument.dtype)


def _call(builder: Builder, node: fx.Node, operands: Any, named: Any) -> Any:
    target: Any = node.target
    if target in RULES:
        result = RULES[target](builder, *operands, **named)
        if target in WIDE:
            result = builder.cast_like(result, node.meta["val"])
        return result if target in VIEWS else as_traced(result, node.meta.get("val"))
    if target is operator.getitem and callable(make := operands[0][operands[1]]):
        return make() if node.users else None
    if target in _ON_SIZES:
        return _ON_SIZES[target](*operands, **named)
    return target(*pytree.tree_map(lambda x: int(x) if is_open(x) else x, operands), **named)


def _form(result: Any, node: fx.Node) -> Any:
    if not isinstance(result, Value):
        return result
    if INNER in node.meta:
        result = result.with_strides(strides.channels_last(result.shape))
    return result.form


def translate(
    graph: fx.Graph, builder: Builder, arguments: Sequence[Any], frozen: Collection[int]
) -> Plan:
    """A tensor among the arguments is its form."""
    values: dict[fx.Node, Any] = {}
    origins: dict[int, int] = {}

    def operand(node: fx.Node) -> Any:
        x = values[node]
        return builder.cast(x.value, torch.bool) if isinstance(x, Mask) else x

    for i, node in enumerate(graph.nodes):
        if node.op == "placeholder":
            x = arguments[i]
            values[node] = builder.source(x, frozen=i in frozen) if isinstance(x, Form) else x
            continue
        if node.op == "output":
            results: Any = fx.map_arg(node.args[0], values.__getitem__)
        else:
            values[node] = _call(builder, node, *fx.map_arg((node.args, node.kwargs), operand))
        origins |= dict.fromkeys(builder.applied[len(origins) :], i)
    for x in results:
        if isinstance(x, Value):
            builder.draft.output(x.id)
    forms = list(map(_form, results, graph.output_node().all_input_nodes))
    made = builder.draft.graph()
    return Plan(made, bool(frozen), builder.sources, forms, builder.masks, origins, builder.demands)
