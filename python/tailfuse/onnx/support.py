"""Whether a model can be translated, decided before any shape is known.

A value is *known* if translation has its elements: a constant, a shape, a setting, or any op's
result from those. Every other value is a float32 tensor that the engine computes.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tailfuse._core import Error
from tailfuse.onnx import standard
from tailfuse.onnx.model import Body, Input, Model, Node
from tailfuse.onnx.ops import FOLDS, RULES

LARGEST_SETTING = 64  # Elements.
_COMPUTED = "on a computed tensor"
_INPUTS_READ = {"Shape": 0, "Size": 0, "EyeLike": 0, "CastLike": 1}


def _read_for_values(node: Node) -> Sequence[str]:
    """The inputs whose elements matter, and not only their shapes or types."""
    return node.inputs[: _INPUTS_READ.get(node.op)]


def _must_be_known(node: Node) -> dict[str, str]:
    """Input names, by the part that they play."""
    if node.op == "If":
        return dict(zip(["condition"], node.inputs, strict=False))
    rule = RULES.get(node.op)
    return rule.known_inputs(node) if rule and rule.known else {}


def _may_be_setting(port: Input) -> bool:
    dims = port.dims or ()
    fixed = [dim for dim in dims if isinstance(dim, int)]
    small = math.prod(fixed) <= LARGEST_SETTING and (len(dims) <= 1 or len(fixed) == len(dims))
    return small and (port.dtype.kind in "iub" or port.dtype == np.float32)


def _with_settings(model: Model) -> Model:
    if not any(map(_may_be_setting, model.inputs)):
        return model
    wanted: set[str] = set()
    for node in reversed(list(model.body.walk())):
        wanted.update(_must_be_known(node).values())
        if not wanted.isdisjoint(node.outputs):
            wanted.update(_read_for_values(node))
        for branch in node.branches:
            pairs = zip(branch.outputs, node.outputs, strict=False)
            wanted.update(inner for inner, outer in pairs if outer in wanted)
    inputs = [
        replace(x, is_setting=_may_be_setting(x) and (x.name in wanted or x.dtype != np.float32))
        for x in model.inputs
    ]
    return replace(model, inputs=inputs)


class _Checker:
    def __init__(self, known: set[str], used: set[str]) -> None:
        self._known = known
        self._used = used
        self._forms: set[object] = set()  # Those that fit their rule's signature.

    def faults(self, body: Body) -> Iterator[str]:
        known = self._known
        known.update(body.constants)
        for node in body.nodes:
            folds = known.issuperset(filter(None, _read_for_values(node)))
            if (fault := self._fault(node, folds)) is not None:
                yield f"{node.op} {fault}".strip()
            for branch in (branches := node.branches):
                yield from self.faults(branch)
            for i, name in enumerate(node.outputs if folds else ()):
                if not branches or all(known.issuperset(x.outputs[i : i + 1]) for x in branches):
                    known.add(name)

    def _fault(self, node: Node, folds: bool) -> str | None:
        """None if the node is supported; otherwise why not, which is "" if its op has no rule."""
        for part, name in _must_be_known(node).items():
            if name not in self._known:
                return f"with its {part} computed from a tensor"
        if node.op == "If":
            return None if len(node.branches) == 2 and len(node.inputs) == 1 else "malformed"
        if (rule := (FOLDS if folds and node.op in FOLDS else RULES).get(node.op)) is None:
            if folds and standard.has(node):
                return standard.mismatch(node)
            return _COMPUTED if node.op in FOLDS else ""
        if node.op == "Cast" and not folds and node.attributes.get("to") != np.float32:
            return f"to {node.attributes.get('to')} {_COMPUTED}"
        if rule.outputs and not self._used.isdisjoint(node.outputs[rule.outputs :]):
            return f"with more than {rule.outputs} output"
        form = node.op, folds, len(node.inputs), *node.attributes
        if form in self._forms:
            return rule.limit(node)
        if (fault := rule.mismatch(node)) is None:
            self._forms.add(form)
        return fault


def checked(model: Model, output_types: Sequence[np.dtype[Any]]) -> Model:
    """Mark the model's settings, or raise with everything about it that is unsupported."""
    model = _with_settings(model)
    known = {x.name for x in model.inputs if x.is_setting}
    counts = Counter(_Checker(known, set(model.body.reads())).faults(model.body))
    ops = [op if count == 1 else f"{op} ({count} nodes)" for op, count in sorted(counts.items())]
    faults = [f"unsupported ops: {', '.join(ops)}"] if ops else []
    types = [(f"input {x.name}", x.dtype) for x in model.inputs if not x.is_setting]
    types += zip((f"output {name}" for name in model.body.outputs), output_types, strict=True)
    faults += [f"{what} is {dtype}, not float32" for what, dtype in types if dtype != np.float32]
    if faults:
        raise Error("; ".join(faults))
    return model
