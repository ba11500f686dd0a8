"""Has PyTorch write in place again where tracing has made an op copy its whole operand."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from tailfuse.torch import strides, support
from tailfuse.torch.passes import is_view
from tailfuse.torch.region import Region
from tailfuse.torch.rules import STORES

aten = torch.ops.aten

_LEAST_SPARED = 1 << 15  # Elements. Copying fewer costs less than ending a region.
_VIEW_OF = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}


def _example_elements(node: fx.Node) -> int:
    value = node.meta.get("val")
    return math.prod(strides.example_layout(value).shape) if isinstance(value, torch.Tensor) else 0


def _place(node: Any) -> tuple[Any, ...]:
    """A tensor, and the slices and selections that lead from it to this one."""
    if node.target not in _VIEW_OF.values() or node.kwargs:
        return (node,)
    return *_place(node.args[0]), node.target, node.args[1:]


def _nest(node: Any) -> list[fx.Node]:
    """A store, and those within it: `x[a, b] = y` stores into `x[a]`, and that into `x`."""
    if node.target in _VIEW_OF and not node.kwargs:
        x, inner, *where = node.args
        place = *_place(x), _VIEW_OF[node.target], tuple(where)
        if inner.target in STORES and len(inner.users) == 1 and _place(inner.args[0]) == place:
            return [node, *_nest(inner)]
    return [node]


def stores_little(node: fx.Node) -> bool:
    """Whether it changes a small part of a large tensor, all of which the engine would copy."""
    if node.target not in STORES:
        return False
    whole = _example_elements(node)
    written = map(_example_elements, _nest(node)[-1].all_input_nodes[1:])
    return whole > _LEAST_SPARED + 4 * max(written, default=whole)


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


def _is_last_read(nest: list[fx.Node], x: fx.Node) -> bool:
    """Whether nothing reads `x` once the innermost store has begun to write."""
    aliases, first = _aliases(x), nest[-1]
    operands = pytree.tree_leaves((first.args[1:], first.kwargs))
    if any(each in aliases for each in operands if isinstance(each, fx.Node)):
        return False
    readers = {user for each in aliases for user in each.users if not is_view(user)}
    return all(
        user < first
        or user in nest
        or (support.writes(user) and user.args[0] is x and user.args[1] not in aliases)
        for user in readers
    )


def restore(graph: fx.Graph) -> None:
    """An op overwrites its operand if that is the graph's to change, and nothing reads it later."""
    for_inputs = _lead_to_stored_inputs(graph)
    chosen: list[fx.Node] = []
    for node in graph.nodes:
        if node in for_inputs or node.target in STORES:
            x, nest = node.args[0], _nest(node)
            is_ours = node in for_inputs or _owns_its_result(x)
            if is_ours and _form(x) and _form(x) == _form(node):
                chosen += next((each for each in (nest, [node]) if _is_last_read(each, x)), [])
    for node in chosen:
        node.target = _in_place_form(node.target) or node.target
