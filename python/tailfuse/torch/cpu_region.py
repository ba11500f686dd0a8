"""A region on the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tailfuse import _core
from tailfuse._options import Options
from tailfuse._timeline import current_timeline
from tailfuse.torch import allocation, failures, names, passing, small
from tailfuse.torch.frozen import Weights
from tailfuse.torch.recording import current_report
from tailfuse.torch.region import Region
from tailfuse.torch.translate import Plan, Role
from tailfuse.torch.variants import Variants


class CpuRegion(Region):
    def __init__(self, graph: fx.Graph, options: Options, role: Role, variants: Variants) -> None:
        super().__init__(graph, options, role, on_gpu=False)
        self._variants = variants
        self._saved = role.saved
        self._lender = passing.Lender()
        self._may_be_small = not options.strict and small.has_few_ops(graph)

    def __call__(self, *args: Any) -> Any:
        if self._may_be_small and small.are_small(args):
            if (report := current_report.get()) is not None:  # It shows the plan all the same.
                first = len(report._regions)
                results = super().__call__(*args)
                report._small_regions.update(range(first, len(report._regions)))
                return results
            try:
                return self._eager().forward(*args)
            except (IndexError, RuntimeError):
                pass  # The engine fails too, and names the op and the value.
        return super().__call__(*args)

    def _make_plan(self, key: tuple[Any, ...], args: tuple[Any, ...]) -> Plan:
        return self._variants.plan(args, self._frozen, self._fixed(), *key[:2])

    def _run(
        self, plan: Plan, args: Sequence[Any], changing: Sequence[Any], weights: Weights | None
    ) -> Any:
        # Another thread, or a signal's handler, may give a tensor other memory during the call.
        pinned = weights.pin() if weights else []
        if pinned is None:
            return self(*args)
        results = allocation.results(plan.results, self._saved)
        # This takes from the generator exactly what eager's dropout would.
        masks = [allocation.empty(mask.value.form).bernoulli_(mask.keep) for mask in plan.masks]
        program: _core.Program | None = plan.chosen
        if program is not None:
            threads = torch.get_num_threads()
            cache, held = (weights.cache, weights.held) if weights else (None, None)
            if self._steady and (lent := self._lender.lend(args, self._fixed(), plan, pinned)):
                held, changing = lent.held, [args[i] for i in lent.others]
            reader = None if held else program
            inputs = passing.inputs([*changing, *masks], pinned, reader)
            outputs = passing.outputs(results)
            profile = None
            if (timeline := current_timeline.get()) is not None:
                nodes = list(self._graph.nodes)
                origins = {op: nodes[position] for op, position in plan.origins.items()}
                name = names.namer(origins, list(map(id, args)), timeline.owners)
                profile = timeline.begin_run(plan.graph, name)
            try:
                program.run(inputs, outputs, threads, cache, held, profile)
            except _core.Error as error:
                raise failures.in_users_terms(error, plan, self._graph) from None
            if (report := current_report.get()) is not None:
                inputs = passing.inputs([*changing, *masks], pinned, reader)
                report._regions.append(
                    program.explain_call(inputs, passing.outputs(results), threads, held)
                )
        return plan.with_masks(results, masks) if masks else results
