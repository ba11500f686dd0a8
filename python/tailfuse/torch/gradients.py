"""Splits forward from backward so that the forward pass stays fused."""

import operator
from typing import Any

import torch
from torch import fx
from torch._functorch import partitioners

from tailfuse.torch import support
from tailfuse.torch.passes import DROPPED, Passes, is_number, is_tensor
from tailfuse.torch.saving import Saving

aten = torch.ops.aten


def _insert_after(last: fx.Node, like: fx.Node, target: Any, *args: Any) -> fx.Node:
    if last.op == "placeholder":
        last = last.graph.find_nodes(op="placeholder")[-1]
    with last.graph.inserting_after(last):
        made = last.graph.call_function(target, args)
    made.meta["val"] = like.meta["val"]
    return made


def _apply_masks(graph: fx.Graph) -> None:
    """Spell a dropout's result so that the backward pass can have it from the saved mask."""
    for draw in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        x, p, _ = draw.args
        parts = {user.args[1]: user for user in draw.users}
        if len(parts) == 2 and type(p) is float and support.why_unsupported(draw) is None:
            masked = aten.native_dropout_backward.default
            result = _insert_after(max(draw.users), parts[0], masked, x, parts[1], 1 / (1 - p))
            result.meta |= parts[0].meta | {DROPPED: True}
            parts[0].replace_all_uses_with(result)


def _snapshot(node: fx.Node) -> fx.Node:
    copy = _insert_after(node, node, support.snapshot, node)
    for user in list(node.users):
        if user is not copy and not (support.writes(user) and user.args[0] is node):
            user.replace_input_with(node, copy)
    return copy


def _restore_forward(graph: fx.Graph, results: int) -> None:
    """Those two edits were for the backward pass: the forward pass only hands it the copies."""
    output: Any = graph.output_node()
    for node in list(graph.nodes):
        if DROPPED in node.meta:
            node.target, node.args = operator.getitem, (node.args[1].args[0], 0)
        elif node.target is support.snapshot:
            saved = output.args[0][results:]
            node.replace_all_uses_with(node.args[0])
            output.args = ((*output.args[0][:results], *saved),)
            later = node  # As late as may be, or it would end a region.
            while later is not output and not support.writes(later):
                later = later.next
            later.prepend(node)


def split_for_recomputation(
    joint: fx.GraphModule, num_fwd_outputs: int
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Have the backward pass compute again, in PyTorch, most of what the engine runs.

    PyTorch's own partitioners weigh memory alone, and under a budget they repeat random draws.
    """
    _apply_masks(joint.graph)
    passes = Passes(joint.graph, num_fwd_outputs)
    passes.pin_draws()
    saving = Saving(passes)
    changing = {node: saving.may_change(node) for node in saving.saved()}
    saved = [_snapshot(node) if changes else node for node, changes in changing.items()]
    stores = filter(support.writes, joint.graph.nodes)
    written = [node.all_input_nodes[0] for node in stores if node not in passes.forward]
    saved += [node for node in dict.fromkeys(written) if changing.get(node)]  # Beside their copies.
    values = sorted((node for node in saved if not is_number(node)), key=is_tensor, reverse=True)
    forward, backward = partitioners._extract_fwd_bwd_modules(
        joint, values, list(filter(is_number, saved)), num_fwd_outputs=num_fwd_outputs
    )
    _restore_forward(forward.graph, num_fwd_outputs)
    forward.recompile()
    return forward, partitioners.reordering_to_mimic_autograd_engine(backward)
