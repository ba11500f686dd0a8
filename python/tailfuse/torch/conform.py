"""Gives each value in a graph the order of axes that tracing recorded, whoever computes it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tailfuse.torch import strides
from tailfuse.torch.builder import Value

aten = torch.ops.aten

DOUBTFUL = "tailfuse_doubtful"  # In a node's `meta`: PyTorch's result needs checking.
# Likewise: only the engine reads the value, so it lies with its channels innermost, as this does.
INNER = "tailfuse_inner"


def traced_order(traced: Any) -> list[int] | None:
    if not isinstance(traced, torch.Tensor) or not strides.has_example(traced):
        return None
    layout = strides.example_layout(traced)
    return strides.order(layout) if strides.is_dense(layout) else None


def as_traced(result: Any, traced: Any) -> Any:
    """A rule's result. Its strides are the traced ones at the example's sizes, but not at all."""
    if isinstance(result, tuple):
        return tuple(map(as_traced, result, traced or [None] * len(result)))
    if not isinstance(result, Value) or (order := traced_order(traced)) is None:
        return result
    wanted = strides.dense(result.shape, order)
    return result if strides.has(result.layout, wanted) else result.with_strides(wanted)


def _in_order(x: torch.Tensor, outer_to_inner: list[int]) -> torch.Tensor:
    if x.permute(outer_to_inner).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, outer_to_inner, dtype=x.dtype, device=x.device).copy_(x)


def _reshape_unseen(x: torch.Tensor, shape: Sequence[int]) -> Any:
    """Autograd would not let the caller change a result that it knew for a view."""
    try:
        return aten._unsafe_view.default(x, shape)
    except RuntimeError:
        return aten._unsafe_view.default(x.contiguous(), shape)


def _casts_number(node: fx.Node) -> bool:
    is_cast = node.target is torch.ops.prims.convert_element_type.default
    return is_cast and not node.meta["val"].dim()


def _number_as(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype, copy=True)


def _draw_in_place(x: torch.Tensor, p: float, **named: Any) -> torch.Tensor:
    return torch.empty_like(x).bernoulli_(p, **named)


def copy_node(graph: fx.Graph, node: fx.Node, moved: dict[fx.Node, fx.Node]) -> fx.Node:
    """For PyTorch to run."""
    # Dynamo has two casts for each Python float that may change, and the first changes nothing.
    if _casts_number(node) and all(map(_casts_number, node.users)):
        source = node.all_input_nodes[0]
        if source.meta["val"].dtype == node.meta["val"].dtype:
            return moved[source]
    copy = graph.node_copy(node, moved.__getitem__)
    # The copy of an input with gaps is dense, and tracing cannot be corrected for every op.
    if copy.target is aten.view.default:
        copy.target = torch.reshape
    elif copy.target is aten._unsafe_view.default:
        copy.target = _reshape_unseen
    elif _casts_number(node):
        copy.target = _number_as  # PyTorch's own runs in Python, and slowly.
    is_doubtful = DOUBTFUL in node.meta or (INNER in node.meta and node.op == "placeholder")
    if not is_doubtful or (order := traced_order(node.meta.get("val"))) is None:
        return copy
    # `bernoulli_` fills memory in order, where its functional form fills a contiguous tensor.
    if copy.target is aten.bernoulli.p and order != sorted(order, reverse=True):
        copy.target = _draw_in_place
    return graph.call_function(_in_order, (copy, order[::-1]))


def for_pytorch(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    moved: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        moved[node] = copy_node(copy, node, moved)
    return copy
