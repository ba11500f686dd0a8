"""Chooses what a forward pass saves. The backward pass computes the rest again.

Beside what pays, it saves what it must: an input may change before `backward()`, and a value that
is computed again may round otherwise.
"""

from typing import Any

import torch
from torch import fx

from tailfuse.torch import saving_costs
from tailfuse.torch.passes import (
    Passes,
    base,
    elements,
    is_number,
    is_tensor,
    is_view,
    producer,
    size_in_bytes,
)

aten = torch.ops.aten

# Writing out a fused value costs this many copies of as many elements: it may undo a rewrite.
_UNFUSING_COST = 2

# No result of these can be told to equal one of their inputs, or a function of just one.
_PASS_NOTHING_ON = {
    *(aten.convolution, aten.mm, aten.addmm, aten.bmm, aten.baddbmm),
    *(aten.sum, aten.mean, aten.var, aten.std),
    *(aten.native_layer_norm, aten.native_group_norm, aten._native_batch_norm_legit),
    *(aten._native_batch_norm_legit_functional, aten.avg_pool2d, aten.avg_pool3d),
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like),
    *(aten.randn_like, aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
}


class Saving:
    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._saved = {node for node in passes.forward if not passes.is_repeatable(node)}
        self._changed = passes.changed_inputs()
        self._exposed = {base(node) for node in passes.results}
        self._save_what_pays()
        self._copy_little()
        while rivals := self._rivals():
            self._saved |= rivals

    def saved(self) -> list[fx.Node]:
        return [node for node in self._needed() if node in self._saved]

    def may_change(self, node: fx.Node) -> bool:
        """Whether a value might change before a `backward()` that eager would get right."""
        memory = base(node)
        if not is_tensor(node) or memory in self._changed:
            return is_tensor(node)
        reachable = memory.op == "placeholder" or memory in self._exposed
        return reachable and memory not in self._passes.saved_by_eager

    def _needed(self) -> list[fx.Node]:
        """The nodes of the backward pass, and the saved values that it reads, in order."""
        needed = {node for node in self._passes.graph.nodes if node not in self._passes.forward}
        output = self._passes.graph.output_node()
        for node in reversed(self._passes.graph.nodes):
            if node is output:
                needed.update(self._passes.gradients)
            elif node in needed and node not in self._saved:
                needed.update(node.all_input_nodes)
        return [node for node in self._passes.graph.nodes if node in needed and node is not output]

    def _save_what_pays(self) -> None:
        """Under a budget, it then gives up those that take the least work for their size."""
        passes = self._passes
        gains = saving_costs.worth_saving(passes, self._saved, self.may_change)
        self._saved |= gains.keys()

        def optional() -> list[fx.Node]:
            return [node for node in self.saved() if node in gains]

        allowed = passes.budget * sum(map(size_in_bytes, optional()))
        while sum(map(size_in_bytes, kept := optional())) > allowed:
            self._saved.remove(min(kept, key=gains.__getitem__))

    def _copy_little(self) -> None:
        """Copy the values that may change, or save what comes of them: whichever is smaller."""
        import networkx  # PyTorch depends on it. It is slow to import, and inference has no need.

        flows: Any = networkx.DiGraph()
        reached: set[fx.Node] = set()
        for node in self._needed():
            if node in self._saved:
                if self.may_change(node):
                    flows.add_edge("source", (node, "out"), capacity=elements(node))
                    reached.add(node)
                continue
            sources = reached.intersection(node.all_input_nodes)
            inside = node in self._passes.forward
            flows.add_edges_from(
                ((x, "out"), (node, "in") if inside else "sink")
                for x in node.all_input_nodes
                if x in sources
            )
            if sources and inside:
                cost = {"capacity": _UNFUSING_COST * elements(node)}
                flows.add_edge(
                    (node, "in"), (node, "out"), **cost if self._passes.can_save(node) else {}
                )
                reached.add(node)
        flows.add_edges_from(((x, "out"), "sink") for x in self._passes.gradients if x in reached)
        if "sink" in flows:
            _, (early, late) = networkx.minimum_cut(flows, "source", "sink")
            self._saved |= {x for x in reached if (x, "in") in early and (x, "out") in late}

    def _rivals(self) -> set[fx.Node]:
        """The recomputed values that meet the forward pass's bits of the same numbers.

        An op such as `aminmax` or `scatter_reduce` finds the element that it chose by comparing
        its saved result with its input, and so does a model that clamps at a `kthvalue`. Each
        value has the set of engine ops whose results it may pass on: as `kept` if the forward
        pass computed them, and as `redone` if the backward pass does.
        """
        passes = self._passes
        origins: dict[fx.Node, int] = {}  # Sets, with a bit for each node.
        for position, node in enumerate(passes.graph.nodes):
            own = (node in passes.in_engine and not is_view(node)) << position
            origins[node] = own | _passed_on(node, origins)
        kept: dict[fx.Node, int] = {}
        redone: dict[fx.Node, int] = {}
        rivals: set[fx.Node] = set()
        for node in self._needed():
            if node in self._saved:
                is_mask = producer(node).target is aten.native_dropout.default and node.args[1] == 1
                kept[node], redone[node] = 0 if is_mask else origins[node], 0
                continue
            inputs = node.all_input_nodes
            for x in inputs:
                if any(redone[x] & kept[other] for other in inputs if other is not x):
                    rivals |= self._saveable(x, redone)
                    kept[x], redone[x] = origins[x], 0
            own = origins[node] & ~_passed_on(node, origins)
            carries = node not in passes.gradient_flow
            kept[node] = _passed_on(node, kept) if carries else 0
            redone[node] = own | _passed_on(node, redone) if carries else 0
        return rivals

    def _saveable(self, node: fx.Node, redone: dict[fx.Node, int]) -> set[fx.Node]:
        """The nearest values that make `node` the forward pass's own, once they are saved."""
        found, seen, pending = set(), set(), [node]
        while pending:
            if (node := pending.pop()) in seen or not redone[node]:
                continue
            seen.add(node)
            if self._passes.can_save(node):
                found.add(node)
            else:
                pending += node.all_input_nodes
        return found


def _passed_on(node: fx.Node, sets: dict[fx.Node, int]) -> int:
    union = 0
    if getattr(node.target, "overloadpacket", None) not in _PASS_NOTHING_ON and not is_number(node):
        for x in node.all_input_nodes:
            union |= sets[x]
    return union
