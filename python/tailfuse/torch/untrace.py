"""Restores what tracing loses of eager's ops: their strides, their random draws, or their names."""

import re

import torch
from torch import fx

aten = torch.ops.aten


def _traced_from(node: fx.Node, name: str) -> bool:
    source = (node.meta.get("source_fn_stack") or [("",)])[-1][0]
    return re.fullmatch(rf"{name}(_\d+)?", source) is not None


def restore_max_pool1d(graph: fx.Graph) -> None:
    """Without gradients, eager has a 1-D kernel with a contiguous result. Tracing bypasses it."""
    for pool in graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices.default):
        if not _traced_from(pool, "max_pool1d"):
            continue
        x = pool.all_input_nodes[0]
        with graph.inserting_before(pool):
            dense = graph.call_function(
                aten.clone.default, (x,), {"memory_format": torch.contiguous_format}
            )
        dense.meta["val"] = x.meta["val"]
        pool.replace_input_with(x, dense)


def restore_draws_in_place(graph: fx.Graph) -> None:
    """`bernoulli_` fills memory in order, where its functional form fills a contiguous tensor."""
    for draw in graph.find_nodes(op="call_function", target=aten.bernoulli.p):
        if _traced_from(draw, "bernoulli"):
            continue
        x = draw.all_input_nodes[0]
        with graph.inserting_before(draw):
            blank = graph.call_function(aten.empty_like.default, (x,))
        blank.meta["val"] = x.meta["val"]
        draw.replace_input_with(x, blank)
        draw.target = aten.bernoulli_.float


def restore_hardshrink(graph: fx.Graph) -> None:
    """Tracing spells it `where(abs(x) <= limit, 0, x)`."""
    for choice in graph.find_nodes(op="call_function", target=aten.where.self):
        match choice.args:
            case (
                fx.Node(
                    target=aten.le.Scalar, args=(fx.Node() as size, int() | float() as limit)
                ) as small,
                fx.Node(target=aten.scalar_tensor.default, args=(0,)) as zero,
                fx.Node() as x,
            ) if (
                size.target is aten.abs.default
                and size.args == (x,)
                and x.meta["val"].dtype == choice.meta["val"].dtype == torch.float32
            ):
                choice.target, choice.args = aten.hardshrink.default, (x, limit)
                for part in (small, size, zero):
                    if not part.users:
                        graph.erase_node(part)
