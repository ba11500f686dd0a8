"""Splits an ATen graph into regions for the engine, with PyTorch running what lies between."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from tailfuse._options import Options
from tailfuse.torch import dtypes, gpu, in_place, names, origins, stretches
from tailfuse.torch.conform import INNER, copy_node
from tailfuse.torch.cpu_region import CpuRegion
from tailfuse.torch.frozen import STATISTIC
from tailfuse.torch.gpu_region import GpuRegion
from tailfuse.torch.passes import SAVED, producer
from tailfuse.torch.race import Timing
from tailfuse.torch.region import Region
from tailfuse.torch.rounding import CONTRACTIONS
from tailfuse.torch.rules import FILLS, VIEWS
from tailfuse.torch.support import (
    SIZE_QUERIES,
    device_of,
    is_custom,
    is_fallback,
    is_random,
    is_size_arithmetic,
    why_unsupported,
    writes,
)
from tailfuse.torch.translate import SIZE_ARITHMETIC, Role
from tailfuse.torch.variants import TRACED, Variants, signature


@dataclass
class _Group:
    """The nodes of one region, and the views, fills, casts and sizes that it repeats."""

    nodes: dict[fx.Node, None] = field(default_factory=dict)  # An ordered set.
    views: dict[fx.Node, None] = field(default_factory=dict)
    device: torch.device | None = None


def _is_formula(node: fx.Node) -> bool:
    """Arithmetic that a region does for itself, so that it has fewer dimensions."""
    values = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
    return node.target in SIZE_ARITHMETIC and all(isinstance(x, torch.SymInt) for x in values)


def _is_mask(node: fx.Node) -> bool:
    """A region returns it, but its program does not."""
    return is_random(producer(node)) and node.args[1:] == (1,)


def _only_contractions_read(node: fx.Node) -> bool:
    return all(
        user.target in CONTRACTIONS or (user.target in VIEWS and _only_contractions_read(user))
        for user in node.users
    )


def _is_cast_on_load(node: fx.Node) -> bool:
    """On a GPU a contraction rounds its own operands, where autocast has a cast before it."""
    if node.target is not torch.ops.aten._to_copy.default:
        return False
    given, made = node.all_input_nodes[0].meta["val"], node.meta["val"]
    narrows = given.dtype == torch.float32 and made.dtype in dtypes.NARROW
    return narrows and gpu.is_gpu(made.device) and _only_contractions_read(node)


class _Partitioner:
    """The graph is functional up to its last stores, so a node may move up to its users.

    Each region takes nodes until something that PyTorch runs needs one of its results. Random
    draws keep their order. On a GPU each contraction starts a region, so that it is compared with
    eager on the same operands, and can step aside by itself.
    """

    def __init__(
        self, module: fx.GraphModule, options: Options, timing: Timing, is_backward: bool
    ) -> None:
        self.fallbacks: list[tuple[str, str]] = []
        self._left: list[fx.Node] = []  # The nodes of those.
        self._module = module
        self._options = options
        self._timing = timing
        self._is_backward = is_backward
        self._position = {node: i for i, node in enumerate(module.graph.nodes)}
        self._views: set[fx.Node] = set()
        self._group = _Group()
        self._steps: list[fx.Node | _Group] = []
        self._variants: dict[str, Variants] = {}
        self._waiting: dict[fx.Node, None] = {}  # Views of the open group's results.

    def run(self) -> fx.GraphModule:
        starts = stretches.starts(self._module.graph) if self._is_backward else set()
        for node in self._module.graph.nodes:
            if node in starts:
                self._close()
            self._place(node)
        self._drop_unused_views()
        return self._emit()

    def _place(self, node: fx.Node) -> None:
        inputs = node.all_input_nodes
        depends = any(x in self._group.nodes or x in self._waiting for x in inputs)
        why = why_unsupported(node) if node.op == "call_function" else "it is no op"
        if why is None and not self._options.strict and in_place.stores_little(node):
            why = "it changes a small part of a large tensor, which PyTorch need not copy"
        device = device_of(node)
        on_gpu = device is not None and gpu.is_gpu(device)
        if self._is_backward and on_gpu and node.target in stretches.HEAVY:
            why = "on a GPU, the contractions of a backward pass are left to PyTorch"
        is_part = node.target is operator.getitem and node.args[0] in self._views
        is_repeated = why is None and (node.target in VIEWS or node.target in FILLS)
        is_repeated |= why is None and not depends and _is_cast_on_load(node)
        if is_part or is_repeated or _is_formula(node):
            self._views.add(node)
            if depends:
                self._waiting[node] = None
            else:
                self._steps.append(node)
        elif why is None and not depends and not is_fallback(node):  # Such as a step counter.
            self._steps.append(node)
        elif why is None:
            if (on_gpu and node.target in CONTRACTIONS) or self._group.device not in (None, device):
                self._close()
            self._group.device = device
            self._join(node)
        elif depends and self._is_bookkeeping(node):
            self._join(node)
        else:
            may_draw = is_random(node) or is_custom(node.target)
            overtakes = may_draw and any(map(is_random, self._group.nodes))
            if depends or overtakes or writes(node) or node.op == "output":
                self._close()
            self._steps.append(node)
            if is_fallback(node):
                self.fallbacks.append((str(node.target), why))
                self._left.append(node)

    def _is_bookkeeping(self, node: fx.Node) -> bool:
        if node.target is operator.getitem:
            return node.args[0] in self._group.nodes
        return node.target in SIZE_QUERIES or is_size_arithmetic(node)

    def _join(self, node: fx.Node) -> None:
        self._group.nodes[node] = None
        pending = list(node.all_input_nodes)
        while pending:
            source = pending.pop()
            if source in self._views and source not in self._group.views:
                self._group.views[source] = None
                pending += source.all_input_nodes

    def _close(self) -> None:
        if self._group.nodes:
            self._steps += [self._group, *self._waiting]
        self._group, self._waiting = _Group(), {}

    def _inputs(self, step: fx.Node | _Group) -> list[fx.Node]:
        if isinstance(step, fx.Node):
            return step.all_input_nodes
        inside = step.nodes | step.views
        found = {x: None for node in inside for x in node.all_input_nodes if x not in inside}
        return sorted(found, key=self._position.__getitem__)

    def _drop_unused_views(self) -> None:
        self._needed: set[fx.Node] = set()
        kept = []
        for step in reversed(self._steps):
            if isinstance(step, _Group) or step not in self._views or step in self._needed:
                kept.append(step)
                self._needed.update(self._inputs(step))
        self._steps = kept[::-1]

    def _emit(self) -> fx.GraphModule:
        graph = fx.Graph()
        moved: dict[fx.Node, fx.Node] = {}
        read = {x for step in self._steps[:-1] for x in self._inputs(step)}
        for number, step in enumerate(self._steps):
            if isinstance(step, fx.Node):
                is_input = step.op == "placeholder"
                moved[step] = graph.node_copy(step) if is_input else copy_node(graph, step, moved)
                continue
            inputs = self._inputs(step)
            outputs = [node for node in step.nodes if node in self._needed]
            if not outputs and not any(map(is_random, step.nodes)):
                continue
            saved = [x for x in outputs if SAVED in x.meta and x not in read and not _is_mask(x)]
            outputs = [*(x for x in outputs if x not in saved), *saved]
            region: Any = self._region(step, inputs, outputs, Role(self._is_backward, len(saved)))
            region.__name__ = f"tailfuse_region_{number}"  # The graph's code calls it by that.
            call = graph.call_function(region, tuple(moved[x] for x in inputs))
            call.meta[origins.REGION] = origins.of(step.nodes)
            for i, node in enumerate(outputs):
                moved[node] = graph.call_function(operator.getitem, (call, i))
                moved[node].meta["val"] = node.meta.get("val")
        in_place.restore(graph)
        module = fx.GraphModule(self._module, graph)
        module.meta[origins.FALLBACKS] = [origins.of([node]) for node in self._left]
        module.meta[origins.READERS] = names.readers(self._module.graph)
        return module

    def _region(
        self, group: _Group, inputs: list[fx.Node], outputs: list[fx.Node], role: Role
    ) -> Region:
        graph = fx.Graph()
        moved = {node: graph.placeholder(node.name) for node in inputs}
        for node in inputs:
            moved[node].meta[STATISTIC] = STATISTIC in node.meta
            moved[node].meta[TRACED] = node.meta.get(INNER, node.meta.get("val"))
            if INNER in node.meta:
                moved[node].meta |= {key: node.meta[key] for key in (INNER, "val")}
        for node in sorted(group.nodes | group.views, key=self._position.__getitem__):
            moved[node] = graph.node_copy(node, moved.__getitem__)
        graph.output([moved[node] for node in outputs])
        if group.device is not None and gpu.is_gpu(group.device):
            return GpuRegion(graph, self._options, role, group.device, self._timing)
        variants = Variants(graph, self._options, role)
        variants = self._variants.setdefault(f"{role}{signature(graph)}", variants)
        return CpuRegion(graph, self._options, role, variants)


def partition(
    module: fx.GraphModule,
    options: Options,
    timing: Timing = Timing.OFF,
    *,
    is_backward: bool = False,
) -> tuple[fx.GraphModule, list[tuple[str, str]]]:
    """Return an equal module that calls the engine, and each op left to PyTorch with the reason."""
    partitioner = _Partitioner(module, options, timing, is_backward)
    return partitioner.run(), partitioner.fallbacks
