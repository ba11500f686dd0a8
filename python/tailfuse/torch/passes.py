"""What the two passes of a joint graph are, and which of its values can be computed again."""

import math
import operator
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointPolicy

from tailfuse.torch import strides, support
from tailfuse.torch.rules import FILLS

aten = torch.ops.aten

# In a node's `meta`: it stands for the result of a dropout or a norm.
RESPELLED = "tailfuse_respelled"
SAVED = "tailfuse_saved"  # Likewise: the forward pass returns it only for the backward pass.

_ROUNDINGS = {aten.floor, aten.ceil, aten.round, aten.trunc, aten.sign, aten.sgn, aten.floor_divide}
_TAG = "partitioner_tag"
_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), strides.SYMBOLS)


def is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def elements(node: fx.Node) -> int:
    """At the example's sizes."""
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or not strides.has_example(value):
        return 1
    return math.prod(strides.example_layout(value).shape)


def size_in_bytes(node: fx.Node) -> int:
    return elements(node) * node.meta["val"].itemsize if is_tensor(node) else 0


def producer(node: fx.Node) -> fx.Node:
    """The call that makes a value, which may make others too."""
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node


def is_view(node: fx.Node) -> bool:
    op = producer(node).target
    return getattr(op, "is_view", False) or op in support.ALIASING


def base(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def ancestors(nodes: list[fx.Node]) -> set[fx.Node]:
    found, pending = set(nodes), list(nodes)
    while pending:
        fresh = set(pending.pop().all_input_nodes) - found
        found |= fresh
        pending += fresh
    return found


def _reads_by_strides(node: fx.Node) -> bool:
    return getattr(node.target, "_opname", "").startswith("as_strided")


def _is_decision(node: fx.Node) -> bool:
    """Whether the last bit of an operand may change it by a whole step, as it may an `argmax`."""
    call = producer(node)
    values = [x.meta.get("val") for x in (node, *call.all_input_nodes)]
    result, *operands = (isinstance(x, torch.Tensor) and x.is_floating_point() for x in values)
    if call.target in FILLS or not any(operands):
        return False
    return (
        not result
        or getattr(call.target, "overloadpacket", None) in _ROUNDINGS
        or bool(call.kwargs.get("rounding_mode"))
    )


def _budget(graph: fx.Graph) -> float:
    """The share of what would be saved that the user allows."""
    budgets = [1, torch._functorch.config.activation_memory_budget]
    for node in graph.nodes:
        notes = {**node.meta, **node.meta.get("custom", {})}
        budgets += [value for key, value in notes.items() if str(key).endswith("memory_budget")]
    return float(min(budget for budget in budgets if budget is not None))


class Passes:
    def __init__(self, graph: fx.Graph, forward_outputs: int) -> None:
        self.graph = graph
        outputs: list[Any] = pytree.tree_leaves(graph.output_node().args)
        self.results = [x for x in outputs[:forward_outputs] if isinstance(x, fx.Node)]
        self.gradients = [x for x in outputs[forward_outputs:] if isinstance(x, fx.Node)]
        nodes = list(graph.nodes)
        self.gradient_flow = {node for node in nodes if str(node.target).startswith("tangents")}
        for node in nodes:
            if not self.gradient_flow.isdisjoint(node.all_input_nodes):
                self.gradient_flow.add(node)
        # What the model's forward pass did. The backward pass of a custom function has no tags.
        last = max(i for i, node in enumerate(nodes) if node.meta.get(_TAG) == "is_forward")
        self.forward = set(nodes[: last + 1]) - self.gradient_flow
        effects = [node for node in nodes if node.meta.get(_TAG) == "must_be_in_forward"]
        effects += [node for node in self.forward if support.is_random(node)]
        self._run = ancestors(self.results + effects)  # What the compiled forward pass needs.
        self.forward |= self._run
        self.saved_by_eager = {
            base(x)
            for node in nodes
            if node not in self.forward and node.op != "output" and not is_number(node)
            for x in node.all_input_nodes
            if x in self.forward and producer(base(x)).meta.get("recompute") not in _RECOMPUTE
        }
        for node in nodes:  # Sizes and views need no gradient, so either pass can find them.
            if (is_number(node) or is_view(node)) and self.forward.issuperset(node.all_input_nodes):
                self.forward.add(node)
        self.in_engine = {
            node for node in self._run if not support.why_unsupported(node, self._run)
        }
        self.budget = _budget(graph)

    def pin_draws(self) -> None:
        """No draw is ever dropped as unused, so each would otherwise be made by both passes."""
        for node in filter(support.is_random, self.graph.nodes):
            node.meta[_TAG] = f"must_be_in_{'forward' if node in self.forward else 'backward'}"

    def changed_inputs(self) -> set[fx.Node]:
        described = self.graph.output_node().meta["desc"]
        late = [each.mutated_input for each in described if hasattr(each, "mutated_input")]
        inputs = self.graph.find_nodes(op="placeholder")
        written = (node.all_input_nodes[0] for node in self.forward if support.writes(node))
        return {node for node in inputs if node.meta.get("desc") in late}.union(written)

    def can_save(self, node: fx.Node) -> bool:
        """The engine makes no indices on the side."""
        return is_tensor(node) and node in self._run and not is_view(node)

    def is_repeatable(self, node: fx.Node) -> bool:
        """Whether the backward pass computes a value again, unless there is a reason to save it."""
        call = producer(node)
        if call.op != "call_function":
            return call.op == "get_attr"
        if is_number(node):
            return support.is_size_arithmetic(node)
        if _reads_by_strides(call) or support.is_random(call):
            return False
        policy = call.meta.get("recompute")
        if policy == CheckpointPolicy.MUST_SAVE and self.can_save(node):
            return False
        if call in self.in_engine and _is_decision(node) and self.can_save(node):
            return False
        if is_view(call) or call in self.in_engine:
            return True
        op: Any = call.target
        if not support.is_aten(op) or support.depends_on_data(op):
            return False
        return policy in _RECOMPUTE or self.budget < 1 or call not in self._run

    def is_checkpointed(self, node: fx.Node) -> bool:
        """Whether it is inside a checkpoint, and is not what a later one starts from."""
        call = producer(node)
        readers, own = [node], call.meta.get("ac_graph_id")
        for each in readers:
            for user in each.users:
                if is_view(user):
                    readers.append(user)
                elif user in self._run and user.meta.get("ac_graph_id", own) != own:
                    return False
        return call.meta.get("recompute") in _RECOMPUTE
