"""The steps of the GPU check that need PyTorch. Each yields its findings as it goes."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from gpu_tools import extras, kernels, models
from gpu_tools.rig import Case, Rig
from tailfuse import _core
from tailfuse.torch import race, rounding
from tailfuse.torch.backend import backend

Finding = dict[str, Any]


def _fused(case: Case, **options: Any) -> Any:
    """Strict, so that it is the engine that runs, however slow or wrong it is."""
    torch.compiler.reset()
    return torch.compile(case.module, backend=backend, options={"strict": True, **options})


def _observed_rule(case: Case) -> str | None:
    return rounding.observe(make_fx(case.module)(*case.inputs), case.inputs)


def _against_eager(rig: Rig, case: Case, call: Callable[[], Any]) -> Finding:
    """The error is against eager under the same flags, as KernelBench checks it."""
    error = models.error_ratio(call(), case.module(*case.inputs))
    return {"error": error, "ms": rig.milliseconds(call)}


def headline(rig: Rig, number: str) -> Iterator[Finding]:
    """Whole calls through the backend, which rounds as it sees eager do."""
    ((_, case),) = rig.cases(number)
    ms = rig.milliseconds(functools.partial(case.module, *case.inputs))
    yield {"contender": "eager", "ms": ms, "rounding": _observed_rule(case)}
    for freeze in (False, True):
        found = _against_eager(
            rig, case, functools.partial(_fused(case, freeze=freeze), *case.inputs)
        )
        name = "tailfuse, frozen" if freeze else "tailfuse"
        yield {"contender": name} | found | {"passed": found["error"] <= 1}

    narrow = Case(kernels.in_bfloat16(case.graph), rig.device)
    eager, ours = (
        functools.partial(each, *narrow.inputs) for each in (narrow.module, _fused(narrow))
    )
    yield {"contender": "eager, bfloat16", "ms": rig.milliseconds(eager)}
    wide = copy.deepcopy(narrow.module).float()(*(x.float() for x in narrow.inputs))
    error = race.excess(ours(), eager(), wide)
    ms = rig.milliseconds(ours)
    yield {"contender": "tailfuse, bfloat16", "error": error, "ms": ms, "passed": error <= 1}


def inductor(rig: Rig, *numbers: str) -> Iterator[Finding]:
    for number, case in rig.cases(*numbers):
        torch.compiler.reset()
        call = functools.partial(torch.compile(case.module), *case.inputs)
        yield {"problem": number} | _against_eager(rig, case, call)


def _through_a_cuda_graph(case: Case) -> Any:
    fused = _fused(case, precision="fp32")
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        fused(*case.inputs)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured, stream=stream):
        outputs = fused(*case.inputs)
    captured.replay()
    return outputs


def _other_ways(rig: Rig) -> Iterator[Finding]:
    case = Case(extras.graphs()["streamed_group_norm"], rig.device)
    torch.compiler.reset()
    raced = torch.compile(case.module, backend=backend)(*case.inputs)
    error = models.error_ratio(raced, case.module(*case.inputs))
    yield {"through": "a timed race", "error": error, "passed": error <= 1}
    if not rig.rehearsal:
        error = case.error_ratio(_through_a_cuda_graph(case), tf32=False)
        yield {"through": "a CUDA graph", "error": error, "passed": error <= 1}


def _backward(rig: Rig) -> Finding:
    """Each gradient's error counts against 1e-4 of its norm. The gate has no edge to fall over."""
    torch.manual_seed(0)
    layers = nn.Conv2d(8, 16, 3, bias=False), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 16, 1)
    model = nn.Sequential(*layers, nn.GroupNorm(4, 16), nn.GELU()).to(rig.device)
    wide, x = copy.deepcopy(model).double(), torch.randn(4, 8, 10, 10, device=rig.device)
    torch.compiler.reset()
    fused = torch.compile(model, backend=backend, options={"strict": True})
    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        ours = torch.autograd.grad(fused(x).sin().sum(), list(model.parameters()))
        exact = torch.autograd.grad(wide(x.double()).sin().sum(), list(wide.parameters()))
    error = max(float((a - b).norm() / b.norm()) for a, b in zip(ours, exact, strict=True)) / 1e-4
    return {"through": "a backward pass", "error": error, "passed": error <= 1}


def _under_autocast(rig: Rig) -> Finding:
    case = Case(extras.graphs()["short_rows"], rig.device)
    with torch.autocast(rig.device, torch.bfloat16):
        ours, eager = _fused(case)(*case.inputs), case.module(*case.inputs)
    error = race.excess(ours, eager, models.exact(case.module, case.inputs, (False, False)))
    return {"through": "autocast", "error": error, "passed": error <= 1}


def results(rig: Rig, name: str, core: str) -> Iterator[Finding]:
    """Every element against float64, in each precision. Three runs must agree to the bit."""
    if not rig.rehearsal:
        kernels.compile_ahead(kernels.of_step("results", [name, core]))
    for title, case in rig.cases(name):
        for rule in kernels.rules(case.graph):
            finding: Finding = {"problem": title, "rounding": rule}
            run = case.runner(kernels.program(case.graph, rule, core=core))
            try:
                first = [y.clone() for y in run()]
            except _core.KernelMismatch as mismatch:
                yield finding | {"passed": False, "message": str(mismatch)}
                continue
            repeats = all(all(map(torch.equal, first, run())) for _ in range(2))
            error = case.error_ratio(first, rule != "none")
            yield finding | {"error": error, "repeats": repeats, "passed": error <= 1 and repeats}
    if (name, core) == ("others", "wgmma"):
        yield from _other_ways(rig)
        yield _backward(rig)
    if (name, core) == ("narrow", "wgmma"):
        yield _under_autocast(rig)


def sweep(rig: Rig, *numbers: str) -> Iterator[Finding]:
    """The cost model's best tiles, rounding as eager is seen to."""
    for number, case in rig.cases(*numbers):
        rule = _observed_rule(case) or kernels.default_rule(case.graph)
        ranks = range(2 if rig.rehearsal else kernels.TILES_SWEPT)
        programs = [kernels.program(case.graph, rule, tile_rank=rank) for rank in ranks]
        plans = kernels.compile_ahead((program, case.graph) for program in programs)
        for rank, program, plan in zip(ranks, programs, plans, strict=True):
            found = _against_eager(rig, case, case.runner(program))
            tile = next(line.strip() for line in plan.splitlines() if " tiles of " in line)
            finding = {"problem": number, "rounding": rule, "rank": rank, "tile": tile}
            yield finding | found | {"passed": found["error"] <= 1}
