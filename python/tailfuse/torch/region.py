"""A stretch of ATen ops that runs as one call into the engine."""

import abc
import functools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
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
from tailfuse.torch.builder import Unsupported
from tailfuse.torch.conform import for_pytorch
from tailfuse.torch.frozen import Steady, Weights, current_frame, frozen_positions, layout_key
from tailfuse.torch.recording import current_report, record_fallbacks
from tailfuse.torch.support import is_fallback
from tailfuse.torch.translate import Plan, Role


def tensors_among(values: Iterable[Any]) -> list[torch.Tensor]:
    return [resolved(x) if is_lazy(x) else x for x in values if isinstance(x, torch.Tensor)]


class Region(abc.ABC):
    def __init__(self, graph: fx.Graph, options: Options, role: Role, *, on_gpu: bool) -> None:
        self._graph = graph
        self._options = options
        self._on_gpu = on_gpu
        self._refuses_fallbacks = options.strict and not role.is_backward
        self._module: fx.GraphModule | None = None
        self._weights: FrozenWeights[Weights] = FrozenWeights()
        self._frame = current_frame()
        self._lock = new_lock()
        self._plans: OrderedDict[tuple[object, ...], Plan | Unsupported] = OrderedDict()
        self._most_plans = _core.shapes_kept(len(graph.nodes))
        # The positions of the arguments. Dynamo guards the types that decide which are frozen.
        self._frozen: list[int] = []
        self._steady: Steady | None = None
        self._changing: list[int] | None = None  # All others.

    @abc.abstractmethod
    def _run(
        self, plan: Plan, args: Sequence[Any], changing: Sequence[Any], weights: Weights | None, /
    ) -> Any: ...

    @abc.abstractmethod
    def _make_plan(self, key: tuple[Any, ...], args: tuple[Any, ...], /) -> Plan: ...

    def _flags(self) -> object:
        """What a plan depends on, beside the arguments."""
        return None

    def __call__(self, *args: Any) -> Any:
        if self._changing is None:
            self._changing = self._sort_arguments(args)
        weights = self._weights_among(args) if self._frozen else None
        changing = [args[i] for i in self._changing] if weights or self._steady else args
        of_weights = self._steady.key(args) if self._steady else weights and weights.key
        key = (layout_key(changing), of_weights, self._flags())
        passed = changing if weights else args  # The engine holds only frozen weights.
        plan = self._plan_for(key, args)
        if isinstance(plan, Unsupported):
            return self._run_in_pytorch(args, str(plan))
        if profiler._is_profiler_enabled:
            with profiler.record_function(self._title):
                return self._run(plan, args, passed, weights)
        return self._run(plan, args, passed, weights)

    def _sort_arguments(self, args: Sequence[Any]) -> list[int]:
        if self._options.freeze:
            self._frozen = frozen_positions(self._graph, args)
        elif not self._on_gpu and len((own := Steady(self._graph, args)).positions) >= own.LEAST:
            self._steady = own
        return sorted(set(range(len(args))).difference(self._fixed()))

    def _fixed(self) -> list[int]:
        """The arguments whose layouts have a key of their own."""
        return self._steady.positions if self._steady else self._frozen

    @functools.cached_property
    def _title(self) -> str:
        return names.region_title(self._graph)

    def _weights_among(self, args: Sequence[Any]) -> Weights:
        frozen = [args[i] for i in self._frozen]
        return self._weights.kept_for(frozen, lambda: self._keep(args, frozen))

    def _keep(self, args: Sequence[Any], frozen: Sequence[Any]) -> Weights:
        weights = Weights(args, self._frozen, on_cpu=not self._on_gpu)
        if self._frame is not None and not self._on_gpu:
            weights.share_cache((self._frame, repr(self._options)), frozen)
        return weights

    def _plan_for(self, key: tuple[object, ...], args: tuple[Any, ...]) -> Plan | Unsupported:
        with self._lock:
            if (found := self._plans.get(key)) is not None:
                self._plans.move_to_end(key)
                return found
        try:  # Calls with other shapes need not wait for this.
            found = self._make_plan(key, args)
        except Unsupported as refusal:
            found = Unsupported(str(refusal))  # Its traceback would hold `args`.
        with self._lock:
            found = self._plans.setdefault(key, found)
            if len(self._plans) > self._most_plans:
                self._plans.popitem(last=False)
        return found

    def _eager(self) -> fx.GraphModule:
        if self._module is None:
            self._module = fx.GraphModule(nn.Module(), for_pytorch(self._graph))
        return self._module

    def _run_in_pytorch(self, args: Sequence[Any], why: str) -> Any:
        if self._refuses_fallbacks or current_report.get() is not None:
            fallbacks = [
                (str(node.target), f"at these sizes, {why}")
                for node in self._graph.nodes
                if is_fallback(node)
            ]
            record_fallbacks(fallbacks, strict=self._refuses_fallbacks)
        return self._eager().forward(*args)
