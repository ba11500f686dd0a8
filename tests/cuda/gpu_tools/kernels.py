"""The graphs that the steps of the GPU check run, and the kernels that they need for them."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from gpu_tools import extras, graphs
from tailfuse import Error, _core, _cuda
from tailfuse._graphs import Network
from tailfuse._options import Options
from tailfuse.bench import float_types, problems

TILES_SWEPT = 4
SANITIZED_FLOPS = 1e8


def named(name: str, most_flops: float | None) -> dict[str, _core.Graph]:
    """A problem, at its published size or a smaller one, or a set of extras."""
    if name == "narrow":
        return extras.narrow_graphs()
    if name == "others":
        return extras.graphs()
    return {name: problems.find(name) if most_flops is None else graphs.small(name, most_flops)}


def in_bfloat16(graph: _core.Graph) -> _core.Graph:
    return float_types.retyped(Network(graph), "bfloat16").graph


def rules(graph: _core.Graph) -> tuple[str, ...]:
    """One for each precision that gives other kernels."""
    return ("none",) if float_types.has_narrow(graph) else ("none", "even")


def default_rule(graph: _core.Graph) -> str:
    """Under PyTorch's default flags, until the card has been asked."""
    return "none" if any(node.op == "linear" for node in graph.nodes()) else "even"


def program(
    graph: _core.Graph, rule: str, *, freeze: bool = False, core: str = "wgmma", tile_rank: int = 0
) -> _core.Program:
    options = Options("fp32") if rule == "none" else Options("tf32", rule)
    tuning = _core.CudaTuning(core=core, tile_rank=tile_rank, falls_back=False)
    return options.compile(graph, freeze=freeze, tuning=tuning)


def compile_ahead(programs: Iterable[tuple[_core.Program, _core.Graph]]) -> list[str]:
    """Fill the kernel cache on all cores, and return the plans."""
    with ThreadPoolExecutor() as pool:
        plans = list(pool.map(lambda pair: _cuda.explain(*pair), programs))
    for plan in plans:
        if "not compiled" in plan:
            raise Error(plan)
    return plans


def of_step(step: str, arguments: Sequence[str]) -> list[tuple[_core.Program, _core.Graph]]:
    """What one process compiles on a real GPU."""
    if step == "typed":
        return [(program(graph, "none"), graph) for graph in extras.typed_graphs().values()]
    names = arguments[:1] if step == "results" else arguments
    size = SANITIZED_FLOPS if step == "sanitizer" else None
    found = []
    for graph in (graph for name in names for graph in named(name, size).values()):
        rule = default_rule(graph)
        if step == "headline":
            own = [program(graph, rule, freeze=freeze) for freeze in (False, True)]
            found.append((program(narrow := in_bfloat16(graph), "none"), narrow))
        elif step == "results":
            own = [program(graph, each, core=arguments[1]) for each in rules(graph)]
        elif step == "sweep":
            own = [program(graph, rule, tile_rank=rank) for rank in range(TILES_SWEPT)]
        else:
            own = [program(graph, "even")]
        found += [(each, graph) for each in own]
    return found
