"""A graph in another type of float, and one that rounds wherever eager PyTorch would."""

import re

from tailfuse import _core, _tensors
from tailfuse._graphs import Network

NARROW = "bfloat16", "float16"
FLOATS = "float32", *NARROW
_IN_TEXT = dict(zip(FLOATS, ("f32", "bf16", "f16"), strict=True))
_ANY = f"(?:{'|'.join(_IN_TEXT.values())})"


def has_narrow(graph: _core.Graph) -> bool:
    return any(node.dtype in NARROW for node in graph.nodes())


def _retyped_line(line: str, name: str) -> str:
    line = re.sub(rf"(= (?:input|param) |dtype=){_ANY}\b", rf"\g<1>{name}", line)
    if re.match(r"\S+ += (cast|full)\(", line) and "dtype=" not in line:
        return f"{line.removesuffix(')')}, dtype={name})"
    return re.sub(r" @ \d+$", "", line)


def _ops(graph: _core.Graph) -> list[int]:
    return [i for i, node in enumerate(graph.nodes()) if node.op != "constant"]


def retyped(network: Network, dtype: str | None) -> Network:
    """With every float in that type, as after `module.to(dtype)`. None leaves them as they are."""
    if dtype is None:
        return network
    # Only the text holds all that a graph says, such as how its sources are drawn.
    _version, *lines = network.graph.text().splitlines()
    kept = [_retyped_line(x, _IN_TEXT[dtype]) for x in lines if not x.startswith('weights "')]
    graph = _core.Graph.parse("\n".join(["tfg 4", *kept]).encode(), "<problem>")
    weights = {
        name: x.astype(_tensors.dtype_named(dtype), copy=False) if _tensors.is_float(x.dtype) else x
        for name, x in network.weights.items()
    }
    moved = dict(zip(_ops(network.graph), _ops(graph), strict=True))
    return Network(graph, weights, {moved[i]: x for i, x in network.origins.items() if i in moved})


def rounding_each_op(graph: _core.Graph) -> _core.Graph:
    """A cast follows each op of 16 bits. Eager stores every result, so it rounds no less often."""
    result = _core.Graph()
    moved: list[int] = []
    for node in graph.nodes():
        if node.op == "constant":
            made = result.constant(node.value)
        elif node.op in ("input", "param"):
            made = getattr(result, node.op)(node.name, node.shape, node.dtype)
        else:
            made = result.apply(node.op, [moved[x] for x in node.operands], node.attributes)
            if node.dtype in NARROW:
                to_own = _core.Attributes()
                to_own.dtype = node.dtype
                made = result.apply("cast", [made], to_own)
        moved.append(made)
    for output in graph.output_ids():
        result.output(moved[output])
    return result
