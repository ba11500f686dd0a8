"""A stretch of ATen ops that runs as one call into the engine."""

import abc
import functools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.autograd import profiler

from tailfuse import _core
from tailfuse._frozen import FrozenWeights
from tailfuse._locks import new_lock
from tailfuse._options import Options
from tailfuse._tensors import is_lazy, resolved
from tailfuse.torch import names
from tailfuse.torch.builder import Builder, Mask, Unsupported, Value
from tailfuse.torch.conform import as_traced, for_pytorch
from tailfuse.torch.frozen import Weights, frozen_positions, layout_key
from tailfuse.torch.recording import current_report, record_fallbacks
from tailfuse.torch.rules import RULES, VIEWS
from tailfuse.torch.strides import Layout
from tailfuse.torch.support import SIZE_QUERIES, is_fallback

_MOST_PLANS = 64


@dataclass
class Plan:
    """The region at one set of sizes and strides."""

    graph: _core.Graph
    frozen: bool
    sources: list[Layout]  # The tensors among the arguments, then the masks.
    results: list[Layout | Mask | int | float]
    masks: list[Mask]
    origins: dict[int, fx.Node]  # Of each op in the graph.
    chosen: Any = None  # What the device's region has made of it.

    def with_masks(self, results: list[Any], drawn: list[torch.Tensor]) -> list[Any]:
        """The backward pass asks for them."""
        return [drawn[self.masks.index(x)].bool() if isinstance(x, Mask) else x for x in results]


def tensors_among(values: Iterable[Any]) -> list[torch.Tensor]:
    return [resolved(x) if is_lazy(x) else x for x in values if isinstance(x, torch.Tensor)]


class Region(abc.ABC):
    def __init__(self, graph: fx.Graph, options: Options, *, on_gpu: bool) -> None:
        self._graph = graph
        self._options = options
        self._on_gpu = on_gpu
        self._module: fx.GraphModule | None = None
        self._weights: FrozenWeights[Weights] = FrozenWeights()
        self._lock = new_lock()
        self._plans: OrderedDict[tuple[object, ...], Plan | Unsupported] = OrderedDict()
        # The positions of the arguments. Dynamo guards the types that decide which are frozen.
        self._frozen: list[int] = []
        self._changing: list[int] | None = None

    @abc.abstractmethod
    def _run(
        self, plan: Plan, args: Sequence[Any], changing: Sequence[Any], weights: Weights | None, /
    ) -> Any: ...

    def _flags(self) -> object:
        """What a plan depends on, beside the arguments."""
        return None

    def __call__(self, *args: Any) -> Any:
        if self._changing is None:
            self._frozen = frozen_positions(self._graph, args) if self._options.freeze else []
            self._changing = sorted(set(range(len(args))).difference(self._frozen))
        weights = self._weights_among(args) if self._frozen else None
        changing = [args[i] for i in self._changing] if weights else args
        key = (layout_key(changing), weights and weights.key, self._flags())
        plan = self._plan_for(key, args)
        if isinstance(plan, Unsupported):
            return self._run_in_pytorch(args, str(plan))
        if profiler._is_profiler_enabled:
            with profiler.record_function(self._title):
                return self._run(plan, args, changing, weights)
        return self._run(plan, args, changing, weights)

    @functools.cached_property
    def _title(self) -> str:
        return names.region_title(self._graph)

    def _weights_among(self, args: Sequence[Any]) -> Weights:
        return self._weights.kept_for(
            [args[i] for i in self._frozen],
            lambda: Weights(args, self._frozen, on_cpu=not self._on_gpu),
        )

    def _plan_for(self, key: tuple[object, ...], args: tuple[Any, ...]) -> Plan | Unsupported:
        with self._lock:
            if key not in self._plans:
                try:
                    self._plans[key] = self._translate(args)
                except Unsupported as refusal:
                    self._plans[key] = Unsupported(str(refusal))  # Its traceback would hold `args`.
                if len(self._plans) > _MOST_PLANS:
                    self._plans.popitem(last=False)
            self._plans.move_to_end(key)
            return self._plans[key]

    def _translate(self, args: tuple[Any, ...]) -> Plan:
        builder = Builder(on_gpu=self._on_gpu)
        frozen = set(self._frozen)
        values: dict[fx.Node, Any] = {}
        origins: dict[int, fx.Node] = {}
        for i, node in enumerate(self._graph.nodes):
            if node.op == "placeholder":
                x = args[i]
                is_tensor = isinstance(x, torch.Tensor)
                values[node] = (
                    builder.source(Layout(tuple(x.shape), x.stride()), frozen=i in frozen)
                    if is_tensor
                    else x
                )
                continue
            operands, named = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                results = operands[0]
            elif node.target in VIEWS:
                values[node] = RULES[node.target](builder, *operands, **named)
            elif node.target in RULES:
                result = RULES[node.target](builder, *operands, **named)
                values[node] = as_traced(result, node.meta.get("val"))
            else:
                values[node] = SIZE_QUERIES.get(node.target, node.target)(*operands, **named)
            origins |= dict.fromkeys(builder.applied[len(origins) :], node)

        tensors = [x for x in results if isinstance(x, Value)]
        for tensor in tensors:
            builder.graph.output(tensor.id)
        layouts = [x.layout if isinstance(x, Value) else x for x in results]
        return Plan(builder.graph, bool(frozen), builder.sources, layouts, builder.masks, origins)

    def _eager(self) -> fx.GraphModule:
        if self._module is None:
            self._module = fx.GraphModule(nn.Module(), for_pytorch(self._graph))
        return self._module

    def _run_in_pytorch(self, args: Sequence[Any], why: str) -> Any:
        if self._options.strict or current_report.get() is not None:
            fallbacks = [
                (str(node.target), f"at these sizes, {why}")
                for node in self._graph.nodes
                if is_fallback(node)
            ]
            record_fallbacks(fallbacks, strict=self._options.strict)
        return self._eager().forward(*args)
