"""A stretch of ATen ops that runs as one call into the engine."""

import math
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any

import torch
from torch import fx, nn
from torch.utils.dlpack import to_dlpack

from tailfuse import _core
from tailfuse._frozen import FrozenWeights
from tailfuse._options import Options
from tailfuse.torch import gpu
from tailfuse.torch.builder import Builder, Mask, Unsupported, Value
from tailfuse.torch.frozen import Weights, frozen_positions, layout_key
from tailfuse.torch.recording import current_report, record_fallbacks, refuse_fallbacks
from tailfuse.torch.rules import RULES
from tailfuse.torch.strides import Layout
from tailfuse.torch.support import SIZE_QUERIES, is_fallback

_MOST_PLANS = 64
_SMALLEST_POOLED = 1 << 20  # In elements. Below it, PyTorch's allocator keeps its pages warm.


@dataclass(frozen=True)
class _Plan:
    """The region at one set of sizes and strides."""

    program: _core.Program | None  # None if only sizes are asked for.
    results: list[Layout | Mask | int | float]
    masks: list[Mask]


def _allocate(layout: Layout) -> torch.Tensor:
    if math.prod(layout.shape) < _SMALLEST_POOLED:
        return layout.tensor("cpu")
    return torch.from_numpy(_core.empty(*layout))


def _draw(mask: Mask, device: torch.device | None) -> torch.Tensor:
    """Take from the generator exactly what eager's dropout would."""
    if device is None:
        return _allocate(mask.value.layout).bernoulli_(mask.keep)
    blank = gpu.empty(mask.value.layout, device)
    return blank.copy_(torch.native_dropout(blank, 1 - mask.keep, True)[1])


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    return [x.resolve_neg() for x in values if isinstance(x, torch.Tensor)]


def _explain_on_cpu(
    program: _core.Program, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
) -> str:
    threads = torch.get_num_threads()
    return program.explain_call(
        list(map(to_dlpack, inputs)), list(map(to_dlpack, outputs)), threads
    )


def _run_on_gpu(
    program: _core.Program,
    inputs: list[torch.Tensor],
    outputs: list[torch.Tensor],
    cache: _core.WeightCache | None,
) -> str | None:
    """Return what is wrong, if a kernel fails its check."""
    try:
        gpu.run(program, inputs, outputs, cache)
    except _core.KernelMismatch as mismatch:
        return str(mismatch)
    if (report := current_report.get()) is not None:
        report._regions.append(gpu.explain(program, inputs, outputs))
    return None


class Region(nn.Module):
    def __init__(self, graph: fx.Graph, options: Options, device: torch.device) -> None:
        super().__init__()
        self._graph = graph
        self._options = options
        self._gpu = device if gpu.is_gpu(device) else None
        self._weights: FrozenWeights[Weights] = FrozenWeights()
        self._lock = Lock()
        self._plans: OrderedDict[tuple[object, ...], _Plan | Unsupported] = OrderedDict()
        self._split: tuple[list[int], list[int]] | None = None

    def _positions(self, args: tuple[Any, ...]) -> tuple[list[int], list[int]]:
        """Of the frozen arguments and of the others. Dynamo guards the types that decide it."""
        if self._split is None:
            frozen = frozen_positions(self._graph, args) if self._options.freeze else []
            self._split = frozen, sorted(set(range(len(args))).difference(frozen))
        return self._split

    def forward(self, *args: Any) -> Any:
        device = self._gpu
        frozen, others = self._positions(args)
        weights = None
        changing: Sequence[Any] = args
        if frozen:
            weights = self._weights.kept_for(
                [args[i] for i in frozen], lambda: Weights(args, frozen, on_cpu=device is None)
            )
            changing = [args[i] for i in others]
        key = (layout_key(changing), weights and weights.key, self._tf32())
        plan = self._plan_for(key, args)
        if isinstance(plan, Unsupported):
            return self._run_in_pytorch(args, str(plan))
        results = [
            (_allocate(x) if device is None else gpu.empty(x, device))
            if isinstance(x, Layout)
            else x
            for x in plan.results
        ]
        cache, held = (weights.cache, weights.held) if weights else (None, None)
        masks = [_draw(mask, device) for mask in plan.masks]
        outputs = _tensors(results)
        if plan.program is None:
            pass
        elif device is None:
            inputs = list(map(to_dlpack, _tensors((*changing, *masks))))
            plan.program.run(
                inputs, list(map(to_dlpack, outputs)), torch.get_num_threads(), cache, held
            )
            if (report := current_report.get()) is not None:
                report._regions.append(
                    _explain_on_cpu(plan.program, _tensors((*args, *masks)), outputs)
                )
        elif mismatch := _run_on_gpu(plan.program, _tensors((*args, *masks)), outputs, cache):
            warnings.warn(f"tailfuse: {mismatch}. PyTorch runs in its place", RuntimeWarning, 2)
            with self._lock:
                self._plans[key] = Unsupported(mismatch)
            return self._run_in_pytorch(args, mismatch)
        if masks:  # The backward pass asks for them.
            return [
                masks[plan.masks.index(x)].bool() if isinstance(x, Mask) else x for x in results
            ]
        return results

    def _tf32(self) -> tuple[bool, bool]:
        """Whether PyTorch's flags ask for TF32 in convolutions, and in linear layers."""
        follows_flags = self._gpu is not None and self._options.precision is None
        return gpu.tf32_flags() if follows_flags else (False, False)

    def _plan_for(self, key: tuple[object, ...], args: tuple[Any, ...]) -> _Plan | Unsupported:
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

    def _translate(self, args: tuple[Any, ...]) -> _Plan:
        builder = Builder(on_gpu=self._gpu is not None)
        frozen = set(self._positions(args)[0])
        values: dict[fx.Node, Any] = {}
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
            elif node.target in RULES:
                values[node] = RULES[node.target](builder, *operands, **named)
            else:
                values[node] = SIZE_QUERIES.get(node.target, node.target)(*operands, **named)

        tensors = [x for x in results if isinstance(x, Value)]
        for tensor in tensors:
            builder.graph.output(tensor.id)
        convolutions, linear = self._tf32()
        tuning = _core.CudaTuning(
            tf32_convolutions=convolutions, tf32_linear=linear, falls_back=False
        )
        program = (
            self._options.compile(builder.graph, freeze=bool(frozen), tuning=tuning)
            if tensors
            else None
        )
        layouts = [x.layout if isinstance(x, Value) else x for x in results]
        return _Plan(program, layouts, builder.masks)

    def _run_in_pytorch(self, args: tuple[Any, ...], why: str) -> Any:
        fallbacks = [
            (str(node.target), f"at these sizes, {why}")
            for node in self._graph.nodes
            if is_fallback(node)
        ]
        if self._options.strict:
            refuse_fallbacks(fallbacks)
        record_fallbacks(fallbacks)
        return fx.Interpreter(self, graph=self._graph).run(*args)
