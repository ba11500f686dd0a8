"""Has PyTorch write in place again where tracing has made an op copy its whole operand."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from tailfuse.torch import strides, support
from tailfuse.torch.region import Region
from tailfuse.torch.rules import STORES

aten = torch.ops.aten

_LEAST_SPARED = 1 << 15  # Elements. Copying fewer costs less than ending a region.


def _example_elements(node: fx.Node) -> int:
    value = node.meta.get("val")
    return math.prod(strides.example_layout(value).shape) if isinstance(value, torch.Tensor) else 0


def stores_little(node: fx.Node) -> bool:
    """Whether it changes a small part of a large tensor, all of which the engine would copy."""
    if node.target not in STORES:
        return False
    whole, *others = map(_example_elements, node.all_input_nodes)
    return whole > _LEAST_SPARED + 4 * max(others, default=whole)


def _store_slice(x: torch.Tensor, source: torch.Tensor, *where: Any, **named: Any) -> torch.Tensor:
    aten.slice.Tensor(x, *where, **named).copy_(source)
    return x


def _store_selected(x: torch.Tensor, source: torch.Tensor, dim: int, index: int) -> torch.Tensor:
    x.select(dim, index).copy_(source)
    return x


_BY_VIEW = {aten.slice_scatter.default: _store_slice, aten.select_scatter.default: _store_selected}


def _in_place_form(op: Any) -> Callable[..., Any] | None:
    if not support.is_aten(op) or not (op in STORES or torch.Tag.pointwise in op.tags):
        return None
    found = getattr(getattr(aten, f"{op._opname}_", None), op._overloadname, None)
    return _BY_VIEW.get(op, found)


def _owns_its_result(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _owns_its_result(node.all_input_nodes[0])
    op: Any = node.target
    if not support.is_aten(op):
        return isinstance(op, Region)
    return op not in support.ALIASING and not any(x.alias_info for x in op._schema.returns)


def _aliases(node: fx.Node) -> set[fx.Node]:
    """It, and whatever might share its memory."""
    views = (x for x in node.users if not _owns_its_result(x) and not support.writes(x))
    return {node}.union(*map(_aliases, views))


def _form(node: fx.Node) -> object:
    """By its symbols, as comparing those would add guards. None unless it is a dense tensor."""
    x = node.meta.get("val")
    if not isinstance(x, torch.Tensor) or not strides.has_example(x):
        return None
    is_dense = strides.is_dense(strides.example_layout(x))
    return (x.dtype, str(x.shape), str(x.stride())) if is_dense else None


def _lead_to_stored_inputs(graph: fx.Graph) -> set[fx.Node]:
    """The ops that make an input's new value from its old one, step by step."""
    found: set[fx.Node] = set()
    for store in graph.find_nodes(op="call_function", target=aten.copy_.default):
        chain: list[fx.Node] = []
        node: Any = store.args[1]
        while isinstance(node, fx.Node) and _in_place_form(node.target):
            chain.append(node)
            node = node.args[0]
        readers = {user for link in chain for x in _aliases(link) for user in x.users}
        escapes = any(x.op == "output" or support.writes(x) for x in readers - {store})
        if node is store.args[0] and not escapes:
            found.update(chain)
    return found


def restore(graph: fx.Graph) -> None:
    """An op overwrites its operand if that is the graph's to change, and nothing reads it later."""
    position = {node: i for i, node in enumerate(graph.nodes)}
    for_inputs = _lead_to_stored_inputs(graph)
    chosen = {}
    for node in graph.nodes:
        if node not in for_inputs and node.target not in STORES:
            continue
        x, *others = pytree.tree_leaves((node.args, node.kwargs))
        is_ours = node in for_inputs or _owns_its_result(x)
        if not is_ours or _form(x) is None or _form(x) != _form(node):
            continue
        aliases = _aliases(x)
        later = [user for each in aliases for user in each.users if position[user] > position[node]]
        is_last_read = all(
            support.writes(user) and user.args[0] is x and user.args[1] not in aliases
            for user in later
        )
        if is_last_read and not any(
            each in aliases for each in others if isinstance(each, fx.Node)
        ):
            chosen[node] = _in_place_form(node.target)
    for node, target in chosen.items():
        node.target = target or node.target
