"""Splits forward from backward so that no fused intermediate has to be saved."""

import operator
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

from tailfuse.torch.rules import RULES
from tailfuse.torch.support import is_random


def _keep_old_values(graph: fx.Graph) -> None:
    """Save a copy of each input that the call changes, such as a running mean.

    Recomputing needs its value from before the call.
    """
    described = graph.output_node().meta["desc"]
    changed = [each.mutated_input for each in described if hasattr(each, "mutated_input")]
    placeholders = graph.find_nodes(op="placeholder")
    for node in placeholders:
        if node.meta["desc"] not in changed:
            continue
        users = list(node.users)
        with graph.inserting_after(placeholders[-1]):
            copy = graph.call_function(torch.ops.aten.clone.default, (node,))
        with node.meta["val"].fake_mode:
            copy.meta["val"] = node.meta["val"].detach().clone()
        copy.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        for user in users:
            user.replace_input_with(node, copy)


def split_for_recomputation(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Have the backward pass compute again, in PyTorch, whatever the engine may run.

    What it lacks is saved as usual, and so is a dropout mask.
    """
    for node in joint.graph.nodes:
        source = node.args[0] if node.target is operator.getitem else node
        if source.target in RULES and not is_random(source):
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    _keep_old_values(joint.graph)
    for node in joint.graph.nodes:
        # One checkpointed stretch: PyTorch saves what passes from one to the next.
        node.meta["ac_graph_id"] = 0
    return min_cut_rematerialization_partition(joint, *args, **kwargs)
