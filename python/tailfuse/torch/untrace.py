"""Restores what tracing loses of eager's ops: their strides, their random draws, or their names."""

import operator
import re
from typing import Any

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


def _spelling(value: Any, x: fx.Node, depth: int = 3) -> Any:
    """An expression as nested tuples, down to `x`."""
    if not isinstance(value, fx.Node) or value is x or depth == 0 or value.op != "call_function":
        return value
    name = getattr(value.target, "__name__", "").partition(".")[0]
    return (name, *(_spelling(each, x, depth - 1) for each in value.args))


def _erase_unused(node: fx.Node) -> None:
    if node.op == "call_function" and not node.users and not node._erased:
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for each in inputs:
            _erase_unused(each)


def restore_shrinks(graph: fx.Graph) -> None:
    """Tracing spells hardshrink with `where`, and in some releases softshrink too."""
    for choice in graph.find_nodes(op="call_function", target=aten.where.self):
        match choice.args[0]:
            case fx.Node(args=(fx.Node(args=(fx.Node() as x,)), int() | float() as limit)):
                pass
            case _:
                continue
        hard = [("le", ("abs", x), limit), ("scalar_tensor", 0), x]
        soft = [("gt", ("abs", x), limit), ("sub", x, ("mul", ("sign", x), limit)), ("mul", x, 0)]
        found = [_spelling(each, x) for each in choice.args]
        parts = choice.all_input_nodes
        scaled = any("alpha" in part.kwargs for part in parts)
        dtypes = {getattr(node.meta.get("val"), "dtype", None) for node in (x, choice)}
        if found not in (hard, soft) or limit < 0 or scaled or dtypes != {torch.float32}:
            continue
        choice.target = aten.hardshrink.default if found == hard else aten.softshrink.default
        choice.args = x, limit
        for part in parts:
            _erase_unused(part)


def _step_as_number(step: Any) -> Any:
    """With a symbolic extent n, tracing computes `n / (factor * n)` in scalar tensors."""
    if not isinstance(step, fx.Node) or not isinstance(step.meta.get("val"), torch.Tensor):
        return step
    match step.args:
        case (fx.Node(args=(fx.Node() as extent, _)) as quotient, torch.float32):
            match _spelling(quotient, extent):
                case ("true_divide", _, ("mul", ("scalar_tensor", float() as factor), same)):
                    return 1 / factor if same is extent else None
    return None


def _sampling(index: Any) -> tuple[Any, float, Any] | None:
    """The count, shift and step of `((arange(count) + shift) * step).long()`, maybe unsqueezed."""
    while getattr(index, "target", None) is aten.unsqueeze.default:
        index = index.args[0]
    found = []
    for target in (aten._to_copy.default, aten.mul.Tensor, aten.add.Tensor, aten.arange.default):
        if getattr(index, "target", None) is not target:
            return None
        found.append(index.args[-1])
        index = index.args[0]
    _, step, shift, count = found
    step = _step_as_number(step)
    return None if step is None else (count, shift, step)


def restore_upsampling(graph: fx.Graph) -> None:
    """Tracing spells nearest upsampling as indexing, with indices that nothing else makes."""
    for node in graph.find_nodes(op="call_function", target=aten._unsafe_index.Tensor):
        x, indices = node.args
        samplings = [each for each in map(_sampling, indices[2:]) if each is not None]
        if indices[:2] != [None, None] or not 0 < len(samplings) == node.meta["val"].dim() - 2:
            continue
        counts, shifts, steps = zip(*samplings, strict=True)
        name = {0: "upsample_nearest", 0.5: "_upsample_nearest_exact"}.get(shifts[0])
        if name is None or not node.meta["val"].is_floating_point():
            continue
        scales = []
        for step in steps:
            if isinstance(step, fx.Node):
                with graph.inserting_before(node):
                    scales.append(graph.call_function(operator.truediv, (1.0, step)))
                scales[-1].meta["val"] = 1.0 / step.meta["val"]
            else:
                scales.append(1 / step)
        parts = node.all_input_nodes
        node.target = getattr(aten, f"{name}{len(counts)}d").default
        node.args = x, list(counts), *scales
        for part in parts:
            _erase_unused(part)
