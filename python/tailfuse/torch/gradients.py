"""Splits a joint graph into its forward and its backward pass."""

from typing import Any

from torch import fx
from torch._functorch import partitioners

from tailfuse.torch import joint, support
from tailfuse.torch.passes import SAVED, Passes, is_number, is_tensor
from tailfuse.torch.saving import Saving


def _snapshot(node: fx.Node) -> fx.Node:
    copy = joint.insert_after(node, node, support.snapshot, node)
    for user in list(node.users):
        if user is not copy and not (support.writes(user) and user.args[0] is node):
            user.replace_input_with(node, copy)
    return copy


def _delay_snapshots(graph: fx.Graph, results: int) -> None:
    """The forward pass only hands the copies on."""
    output: Any = graph.output_node()
    for node in graph.find_nodes(op="call_function", target=support.snapshot):
        saved = output.args[0][results:]
        node.replace_all_uses_with(node.args[0])
        output.args = ((*output.args[0][:results], *saved),)
        later = node  # As late as may be, or it would end a region.
        while later is not output and not support.writes(later):
            later = later.next
        later.prepend(node)


def split(module: fx.GraphModule, num_fwd_outputs: int) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's own partitioners weigh memory alone, and under a budget repeat random draws."""
    joint.respell(module.graph)
    passes = Passes(module.graph, num_fwd_outputs)
    passes.pin_draws()
    saving = Saving(passes)
    changing = {node: saving.may_change(node) for node in saving.saved()}
    saved = [_snapshot(node) if changes else node for node, changes in changing.items()]
    for node in set(saved).difference(passes.results):
        if node.op != "placeholder" and is_tensor(node):
            node.meta[SAVED] = True
    joint.mark_inner_layouts(module.graph)
    stores = filter(support.writes, module.graph.nodes)
    written = [node.all_input_nodes[0] for node in stores if node not in passes.forward]
    saved += [node for node in dict.fromkeys(written) if changing.get(node)]  # Beside their copies.
    values = sorted((node for node in saved if not is_number(node)), key=is_tensor, reverse=True)
    forward, backward = partitioners._extract_fwd_bwd_modules(
        module, values, list(filter(is_number, saved)), num_fwd_outputs=num_fwd_outputs
    )
    joint.restore_results(forward.graph)
    _delay_snapshots(forward.graph, num_fwd_outputs)
    forward.recompile()
    return forward, partitioners.reordering_to_mimic_autograd_engine(backward)
