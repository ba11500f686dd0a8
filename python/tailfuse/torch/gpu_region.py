"""A region on a GPU. Its first use at each shape decides how it rounds, and whether it runs."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from tailfuse import _core
from tailfuse._options import Options
from tailfuse._tensors import is_lazy
from tailfuse.torch import dtypes, failures, gpu, in_float32, race, rounding
from tailfuse.torch.builder import Builder, Form, Mask
from tailfuse.torch.recording import current_report
from tailfuse.torch.region import Region, tensors_among
from tailfuse.torch.translate import Plan, Role, described, translate
from tailfuse.torch.verdict import Verdict

_OTHER_PRECISION = "eager would not follow the precision"


@dataclass(frozen=True)
class _Choice:
    verdict: Verdict
    call: _core.CudaCall | None  # None where eager runs.


class _Latest(NamedTuple):
    """What lets a call like the one before skip the search for its plan."""

    is_alike: Callable[..., bool]
    eager_rounds: bool
    call: _core.CudaCall
    results: list[Form]
    plan: Plan


def _are_plain(values: Sequence[Any]) -> bool:
    return all(isinstance(x, torch.Tensor) and not is_lazy(x) for x in values)


def _draw(mask: Mask, device: torch.device) -> torch.Tensor:
    """Take from the generator exactly what eager's dropout would."""
    blank = gpu.empty(*mask.value.form, device)
    return blank.copy_(torch.native_dropout(blank, 1 - mask.keep, True)[1])


class GpuRegion(Region):
    """It holds at most one contraction, whose operands are the very ones that eager would get."""

    def __init__(
        self,
        graph: fx.Graph,
        options: Options,
        role: Role,
        device: torch.device,
        timing: race.Timing,
    ) -> None:
        super().__init__(graph, options, role, on_gpu=True)
        self._device = device
        self._timing = timing
        self._allocate = gpu.allocator(device)
        # No flag or option changes the operands of a contraction of 16 bits.
        ops = [
            node.target
            for node in graph.nodes
            if node.target in rounding.CONTRACTIONS and node.meta["val"].dtype not in dtypes.NARROW
        ]
        self._flag = gpu.tf32_flag_of(ops[0]) if ops else None
        self._latest: _Latest | None = None

    def __call__(self, *args: Any) -> Any:
        if self._latest is not None:
            is_alike, eager_rounds, call, forms, plan = self._latest
            if is_alike(*args) and eager_rounds == self._flags() and not current_report.get():
                device = self._device
                results = [gpu.empty(*form, device) for form in forms]
                cache = self._weights_among(args).cache if self._frozen else None
                try:
                    gpu.launch(call, (*args, *results), self._allocate, cache)
                except _core.KernelMismatch:  # Of a kernel for another alignment.
                    self._latest = None
                except _core.Error as error:
                    raise failures.in_users_terms(error, plan, self._graph) from None
                else:
                    return results
        return super().__call__(*args)

    def _make_plan(self, _key: tuple[Any, ...], args: tuple[Any, ...]) -> Plan:
        """Each shape has kernels of its own, so nothing is gained by leaving a size open."""
        arguments = list(map(described, args))
        return translate(self._graph, Builder(on_gpu=True), arguments, set(self._frozen))

    def _flags(self) -> bool:
        """Whether PyTorch's flags let eager round the contraction."""
        return bool(self._flag and self._flag())

    def _run(self, plan: Plan, args: Sequence[Any], _changing: Sequence[Any], weights: Any) -> Any:
        if plan.chosen is None and not plan.graph.output_ids():  # Only sizes are asked for.
            return self._eager().forward(*args)
        try:
            choice: _Choice = plan.chosen or self._choose(plan, args)
            if choice.call is None:
                return self._run_in_pytorch(args, choice.verdict.reason)
            results = self._launch(plan, choice, args, weights and weights.cache)
        except _core.KernelMismatch as mismatch:
            warnings.warn(f"tailfuse: {mismatch}. PyTorch runs in its place", RuntimeWarning, 2)
            plan.chosen = _Choice(Verdict("none", eager_runs=True, not_raced=str(mismatch)), None)
            return self._run_in_pytorch(args, str(mismatch))
        except _core.Error as error:
            raise failures.in_users_terms(error, plan, self._graph) from None
        if plan.chosen and not plan.masks and _are_plain((*args, *results)):
            forms = [x for x in plan.results if isinstance(x, Form)]
            self._latest = _Latest(gpu.guard_for(args), self._flags(), choice.call, forms, plan)
        return results

    def _launch(
        self, plan: Plan, choice: _Choice, args: Sequence[Any], cache: _core.WeightCache | None
    ) -> list[Any]:
        assert choice.call is not None
        device = self._device
        results = [gpu.empty(*x, device) if type(x) is Form else x for x in plan.results]
        masks = [_draw(mask, device) for mask in plan.masks]
        gpu.launch(choice.call, tensors_among((*args, *masks, *results)), self._allocate, cache)
        if (report := current_report.get()) is not None:
            card = _core.cuda_device(device.index or 0)
            report._regions.append(f"{choice.call.explain(card)}{choice.verdict}")
        return plan.with_masks(results, masks) if masks else results

    def _prepare(self, plan: Plan, verdict: Verdict) -> _Choice:
        if verdict.eager_runs:
            return _Choice(verdict, None)
        precision = {"none": "fp32", "bf16": "bf16"}.get(verdict.rounding, "tf32")
        rule = verdict.rounding if precision == "tf32" else None
        options = replace(self._options, precision=precision, rounding=rule)
        tuning = _core.CudaTuning(tile_rank=verdict.tile_rank, falls_back=False)
        program = options.compile(plan.graph, freeze=plan.frozen, tuning=tuning)
        outputs = [x.layout for x in plan.results if isinstance(x, Form)]
        return _Choice(verdict, _core.CudaCall(program, plan.sources, outputs))

    def _choose(self, plan: Plan, args: Sequence[Any]) -> _Choice:
        eager_rounds = self._flags()
        precision = self._options.precision or ("tf32" if eager_rounds else "fp32")
        rule = "none" if precision == "fp32" or not self._flag else self._options.rounding or "even"
        if self._flag and precision == "bf16":
            verdict = Verdict("bf16", not_raced=_OTHER_PRECISION)
        elif self._flag and (precision == "tf32") != eager_rounds:
            verdict = Verdict(rule, not_raced=_OTHER_PRECISION)
        elif (found := Verdict.find(key := self._key(plan, eager_rounds))) is not None:
            verdict = found
        elif gpu.is_capturing():  # A later call may still race.
            return self._prepare(plan, Verdict(rule, not_raced="a CUDA graph is being captured"))
        else:
            verdict = self._race(plan, args, rule)
            # Some outcomes are down to this call's values, and a lack of memory may pass.
            if verdict.finite and not verdict.disagrees and not verdict.not_raced:
                verdict.store(key)
        if verdict.disagrees and self._options.strict:
            warnings.warn(f"tailfuse: {verdict.reason}", RuntimeWarning, 2)
            verdict = replace(verdict, eager_runs=False)
        choice = plan.chosen = self._prepare(plan, verdict)
        return choice

    def _effective_timing(self) -> race.Timing:
        """A clock would decide which of two slightly different results a run gives."""
        repeatable = torch.are_deterministic_algorithms_enabled()
        return race.Timing.OFF if repeatable else self._timing

    def _key(self, plan: Plan, eager_rounds: bool) -> str:
        """All that the outcome of a race depends on, but for the values."""
        ops = [node.target for node in self._graph.nodes if node.op == "call_function"]
        names = [getattr(op, "__name__", "") for op in ops]
        options = replace(self._options, strict=False)
        facts = gpu.environment(self._device), eager_rounds, options, self._effective_timing().name
        return f"{facts}\n{names}\n{plan.sources}\n{plan.graph.text()}"

    def _race(self, plan: Plan, args: Sequence[Any], rule: str) -> Verdict:
        too_large = Verdict(rule, not_raced="it would take too much memory")
        # Eager may hold every value of the graph at once, and the probe copies the sources.
        nodes = plan.graph.nodes()
        types = [dtypes.BY_NAME[x.dtype] for x in nodes]
        widened = [dtype in dtypes.NARROW for dtype in types]  # For the run in float32.
        sizes = (dtype.itemsize + 4 * more for dtype, more in zip(types, widened, strict=True))
        needed = sum(math.prod(x.shape) * size for x, size in zip(nodes, sizes, strict=True))
        if needed > gpu.free_bytes(self._device) // 2:
            return too_large

        def ours(verdict: Verdict) -> race.Contender:
            choice = self._prepare(plan, verdict)
            cache = _core.WeightCache()  # What a loser packs is dropped with it.
            return functools.partial(self._launch, plan, choice, args, cache)

        token = current_report.set(None)
        try:
            if rule != "none" and self._options.rounding is None:
                with race.leaving_no_trace(self._device):
                    rule = rounding.observe(self._eager(), args) or rule
                if rule == "none" and self._options.precision:
                    return Verdict("even", not_raced=_OTHER_PRECISION)
            eager = functools.partial(self._eager().forward, *args)
            exact = functools.partial(in_float32.run, self._eager(), args) if any(widened) else None
            return race.race(eager, ours, rule, self._effective_timing(), self._device, exact)
        except torch.OutOfMemoryError:
            return too_large
        finally:
            current_report.reset(token)
