"""Which side runs each node, and when.

The two sides take turns. Each turn is a *level*: the engine has the even ones, and ONNX Runtime the
odd ones. A node runs as early as it can, which makes the fewest cuts. Only what the engine lacks
starts a turn of ONNX Runtime, and only a contraction is worth starting one of the engine. Every
other node stays with its operands, so that tails fuse on either side.
"""

from collections import defaultdict

from tailfuse.onnx import kinds
from tailfuse.onnx.model import Model, Node
from tailfuse.onnx.support import Verdict

_CONTRACTIONS = (
    "Attention",
    "CausalConvWithState",
    "Conv",
    "ConvTranspose",
    "Einsum",
    "Gemm",
    "LSTM",
    "MatMul",
)
_VIEWS = ("Expand", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")

Levels = dict[str, int]  # Of the values that a node or the caller gives.


def _paying(model: Model, verdict: Verdict) -> set[Node]:
    """A contraction of dequantised tensors is none: ONNX Runtime computes that in integers."""
    nodes = model.body.nodes
    quantised = {name for x in verdict.lacks if x.op == "DequantizeLinear" for name in x.outputs}
    return {
        node
        for node in nodes
        if any(x.op in _CONTRACTIONS for x in (node, *(y for b in node.branches for y in b.walk())))
        and node not in verdict.lacks
        and not verdict.known.issuperset(node.outputs)
        and quantised.isdisjoint(node.inputs[:1])
    }


def _earliest(model: Model, verdict: Verdict, paying: set[Node], first: int) -> Levels:
    levels = {x.name: first if x.is_setting or x.kind in kinds.ANY else 1 for x in model.inputs}
    for node in model.body.nodes:
        level = max((levels.get(name, first) for name in node.outer_reads()), default=first)
        if node in verdict.lacks:
            level |= 1
        elif node in paying:
            level += level % 2
        levels.update(dict.fromkeys(filter(None, node.outputs), level))
    return levels


def _move_views(model: Model, verdict: Verdict, levels: Levels) -> None:
    """The engine reads a view in place, where ONNX Runtime would copy it."""
    readers: dict[str, set[int]] = defaultdict(set, {name: {1} for name in model.body.outputs})
    for node in reversed(model.body.nodes):
        outputs = list(filter(None, node.outputs))
        wanted = {level for name in outputs for level in readers[name]}
        is_view = node.op in _VIEWS and node not in verdict.lacks
        if is_view and levels[outputs[0]] % 2 and len(wanted) == 1 and min(wanted) % 2 == 0:
            levels.update(dict.fromkeys(outputs, min(wanted)))
        for name in node.outer_reads():
            readers[name].add(levels[outputs[0]])


def assign(model: Model, verdict: Verdict) -> Levels:
    """The side that saves a cut starts."""
    paying = _paying(model, verdict)
    levels, other = (_earliest(model, verdict, paying, first) for first in (0, 1))
    starts_well = any(levels.get(name) == 0 for node in paying for name in node.outputs)
    if not starts_well or max(other.values()) - 1 < max(levels.values()):
        levels = other
    _move_views(model, verdict, levels)
    return levels
