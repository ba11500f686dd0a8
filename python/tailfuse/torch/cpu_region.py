"""A region on the CPU."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.dlpack import to_dlpack

from tailfuse import _core
from tailfuse._options import Options
from tailfuse.torch.frozen import Weights
from tailfuse.torch.recording import current_report
from tailfuse.torch.region import Plan, Region, tensors_among
from tailfuse.torch.strides import Layout

_SMALLEST_POOLED = 1 << 20  # In elements. Below it, PyTorch's allocator keeps its pages warm.


def _allocate(layout: Layout) -> torch.Tensor:
    if math.prod(layout.shape) < _SMALLEST_POOLED:
        return layout.tensor("cpu")
    return torch.from_numpy(_core.empty(*layout))


def _capsules(*values: Any) -> list[Any]:
    return list(map(to_dlpack, tensors_among(values)))


class CpuRegion(Region):
    def __init__(self, graph: fx.Graph, options: Options) -> None:
        super().__init__(graph, options, on_gpu=False)

    def _translate(self, args: tuple[Any, ...]) -> Plan:
        plan = super()._translate(args)
        if plan.graph.output_ids():  # Or else only sizes are asked for.
            plan.chosen = self._options.compile(plan.graph, freeze=plan.frozen)
        return plan

    def _run(
        self, plan: Plan, args: Sequence[Any], changing: Sequence[Any], weights: Weights | None
    ) -> Any:
        results = [_allocate(x) if isinstance(x, Layout) else x for x in plan.results]
        # This takes from the generator exactly what eager's dropout would.
        masks = [_allocate(mask.value.layout).bernoulli_(mask.keep) for mask in plan.masks]
        program: _core.Program | None = plan.chosen
        if program is not None:
            threads = torch.get_num_threads()
            cache, held = (weights.cache, weights.held) if weights else (None, None)
            program.run(_capsules(*changing, *masks), _capsules(*results), threads, cache, held)
            if (report := current_report.get()) is not None:
                text = program.explain_call(_capsules(*args, *masks), _capsules(*results), threads)
                report._regions.append(text)
        return plan.with_masks(results, masks) if masks else results
