"""Which of a model's inputs are settings: those whose values decide a shape, or the graph."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace

from tailfuse.onnx import kinds
from tailfuse.onnx.model import Input, Model, Node
from tailfuse.onnx.ops import FOLDS, RULES

LARGEST_SETTING = 64  # Elements.
_INPUTS_READ = {"Shape": 0, "Size": 0, "EyeLike": 0, "CastLike": 1}


def read_for_values(node: Node) -> Sequence[str]:
    """The inputs whose elements matter, and not only their shapes or types."""
    return node.inputs[: _INPUTS_READ.get(node.op)]


def must_be_known(node: Node) -> dict[str, str]:
    """Input names, by the part that they play."""
    if node.op == "If":
        return dict(zip(["condition"], node.inputs, strict=False))
    rule = RULES.get(node.op) or FOLDS.get(node.op)
    return rule.known_inputs(node) if rule and rule.known else {}


def _may_be_one(port: Input) -> bool:
    dims = port.dims or ()
    fixed = [dim for dim in dims if isinstance(dim, int)]
    small = math.prod(fixed) <= LARGEST_SETTING and (len(dims) <= 1 or len(fixed) == len(dims))
    return small and (port.dtype.kind in "iub" or port.dtype in kinds.FLOATS)


def possible(model: Model) -> set[str]:
    return {x.name for x in model.inputs if _may_be_one(x)}


def small_integers(model: Model) -> set[str]:
    return {x.name for x in model.inputs if x.dtype.kind in "iub" and _may_be_one(x)}


def marked(model: Model, names: Container[str]) -> Model:
    inputs = [replace(x, is_setting=True) if x.name in names else x for x in model.inputs]
    return replace(model, inputs=inputs)


def _knowable(model: Model, nodes: Sequence[Node], small: set[str]) -> set[str]:
    """The values that would be known if these inputs were settings."""
    names = small.union(model.body.constants)
    names.update(name for node in nodes for branch in node.branches for name in branch.constants)
    for node in nodes:
        if names.issuperset(filter(None, read_for_values(node))):
            names.update(
                name
                for i, name in enumerate(node.outputs)
                if all(names.issuperset(branch.outputs[i : i + 1]) for branch in node.branches)
            )
    return names


def _behind(wanted: set[str], nodes: Sequence[Node]) -> set[str]:
    """With all the values whose elements go into these."""
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(read_for_values(node))
        for branch in node.branches:
            pairs = zip(branch.outputs, node.outputs, strict=False)
            wanted.update(inner for inner, outer in pairs if outer in wanted)
    return wanted


def needed(model: Model, *, falls_back: bool) -> set[str]:
    if not (small := possible(model)):
        return small
    nodes = list(model.body.walk())
    deciding = [must_be_known(node).values() for node in nodes]
    if falls_back:  # A list of any length, from which a size is computed, may be too long for one.
        lists = {x.name for x in model.inputs if any(isinstance(n, str) for n in x.dims or ())}
        small -= lists.difference(*deciding)
    knowable = _knowable(model, nodes, small)
    wanted = {name for names in deciding if knowable.issuperset(names) for name in names}
    return small & _behind(wanted, nodes)


def exponents(model: Model) -> set[str]:
    """The small inputs that go into one. They are data, but may be passed as settings are."""
    nodes = list(model.body.walk()) if (small := possible(model)) else []
    return small & _behind({x.inputs[1] for x in nodes if x.op == "Pow"}, nodes)
