"""The steps of the GPU check that need PyTorch. Each yields its findings as it goes."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gpu_tools import extras, graphs, models
from gpu_tools.rig import Case, Rig
from tailfuse import _core
from tailfuse.bench import torch_model
from tailfuse.torch import gpu
from tailfuse.torch.backend import backend

Finding = dict[str, Any]

_TILES_SWEPT = 6
_UNIT = 2.0**-10
# What each rule makes of 1 + UNIT / 2 and of 1 + 3 UNIT / 2, in units above 1.
_RULES = {(0.5, 1.5): "none", (0, 2): "even", (1, 2): "away", (0, 1): "truncate"}


def _contraction(graph: _core.Graph) -> _core.Node:
    return next(node for node in graph.nodes() if node.op in graphs.CONTRACTIONS)


def _default_tf32(graph: _core.Graph) -> bool:
    return gpu.tf32_flags()[_contraction(graph).op == "linear"]


def _fused(case: Case, **options: Any) -> Any:
    torch.compiler.reset()
    return torch.compile(case.module, backend=backend, options={"strict": True, **options})


@contextlib.contextmanager
def _tf32_off() -> Iterator[None]:
    settings = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before


def rounding(rig: Rig) -> Iterator[Finding]:
    """How eager rounds each operand. With one nonzero weight, the largest output is one product."""
    for number, case in rig.cases():
        node = _contraction(case.graph)
        shapes = [case.graph.shape(i) for i in node.operands[:2]]

        def product(x: float, w: float, node: Any = node, shapes: Any = shapes) -> float:
            weights = torch.zeros(shapes[1], device=rig.device)
            weights[tuple(n // 2 for n in shapes[1])] = w  # The middle tap is never cropped.
            y = torch_model._call(node, torch.full(shapes[0], x, device=rig.device), weights)
            return (float(y.max()) - 1) / _UNIT

        low, high = 1 + _UNIT / 2, 1 + 3 * _UNIT / 2
        seen = {
            "input": (product(low, 1.0), product(high, 1.0)),
            "weights": (product(1.0, low), product(1.0, high)),
        }
        yield {"problem": number} | {key: _RULES.get(got, str(got)) for key, got in seen.items()}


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


def results(rig: Rig) -> Iterator[Finding]:
    """Every element, on each core and in each precision. Three runs must agree to the bit."""
    cores = ("wgmma", "mma") if _core.cuda_device(0).capability == 90 else ("mma",)
    others = ((name, Case(graph, rig.device)) for name, graph in extras.graphs().items())
    for cases in (rig.cases(), others):
        for name, case in cases:
            settings = [(tf32, core) for tf32 in (False, True) for core in cores]
            programs = [case.program(tf32, core=core) for tf32, core in settings]
            case.compile_ahead(programs)
            for (tf32, core), program in zip(settings, programs, strict=True):
                finding: Finding = {"problem": name, "tf32": tf32, "core": core}
                try:
                    run = case.runner(program)
                    first = copy.deepcopy(run())
                except _core.KernelMismatch as mismatch:
                    yield finding | {"passed": False, "message": str(mismatch)}
                    continue
                repeats = all(all(map(torch.equal, first, run())) for _ in range(2))
                error = case.error_ratio(first, tf32)
                yield finding | {
                    "error": error,
                    "repeats": repeats,
                    "passed": error <= 1 and repeats,
                }

    case = Case(extras.graphs()["streamed_group_norm"], rig.device)
    ways: dict[str, Callable[[], Any]] = {
        "backend": lambda: _fused(case, precision="fp32", freeze=True)(*case.inputs)
    }
    if not rig.rehearsal:
        ways["cuda_graph"] = lambda: _through_a_cuda_graph(case)
    for way, call in ways.items():
        error = case.error_ratio(call(), tf32=False)
        yield {"through": way, "error": error, "passed": error <= 1}


def sweep(rig: Rig) -> Iterator[Finding]:
    """The cost model's best tiles, in the precision that PyTorch's flags ask for."""
    for number, case in rig.cases():
        tf32 = _default_tf32(case.graph)
        ranks = range(2 if rig.rehearsal else _TILES_SWEPT)
        programs = [case.program(tf32, tile_rank=rank) for rank in ranks]
        for rank, program, plan in zip(ranks, programs, case.compile_ahead(programs), strict=True):
            run = case.runner(program)
            error = case.error_ratio(run(), tf32)
            tile = [line.strip() for line in plan.splitlines() if " tiles of " in line][:1]
            finding = {"problem": number, "rank": rank, "tile": tile[0], "error": error}
            yield finding | {"ms": rig.milliseconds(run), "passed": error <= 1}


def timing(rig: Rig) -> Iterator[Finding]:
    """Whole calls. "error" is against eager under the same flags, as KernelBench checks it."""
    cases = list(rig.cases())

    def timed(number: str, case: Case, name: str, model: Any, tf32: str) -> Finding:
        error = models.error_ratio(model(*case.inputs), case.module(*case.inputs))
        ms = rig.milliseconds(lambda: model(*case.inputs))
        return {"problem": number, "contender": name, "tf32": tf32, "ms": ms, "error": error}

    for number, case in cases:
        yield timed(number, case, "eager", case.module, "default")
        yield timed(number, case, "tailfuse", _fused(case), "default")
        yield timed(number, case, "tailfuse, frozen", _fused(case, freeze=True), "default")
        with _tf32_off():
            yield timed(number, case, "eager", case.module, "off")
            yield timed(number, case, "tailfuse", _fused(case), "off")
    for number, case in cases:  # Last, as its compilation is what may run out of time.
        torch.compiler.reset()
        yield timed(number, case, "inductor", torch.compile(case.module), "default")
