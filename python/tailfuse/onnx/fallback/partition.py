"""A model as parts, each of which is a model of its own.

Known values do not pass between parts. Each part computes those that it needs, so that constants
fold on either side and a region sees sizes as sizes.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from typing import Any, cast

from tailfuse.onnx import kinds, settings, simplify, sizes
from tailfuse.onnx.fallback import levels
from tailfuse.onnx.fallback.runtime import Probe
from tailfuse.onnx.fallback.without_bfloat16 import holds_bfloat16
from tailfuse.onnx.model import Body, Input, Model, Node, Part
from tailfuse.onnx.support import Verdict

# The shapes of their results may follow the data, even where those of their operands are fixed.
_UNSTEADY = (
    *("Compress", "If", "ImageDecoder", "Loop", "NonMaxSuppression", "NonZero", "Scan", "TopK"),
    *("Sequence", "SplitToSequence", "String", "Unique"),
)


def _steady(model: Model, verdict: Verdict) -> set[str]:
    """The values that have one shape in all calls. A region is planned with more care for those."""
    names = {*model.body.constants, *(x.name for x in model.inputs if sizes.is_fixed(x))}
    for node in model.body.nodes:
        decided = verdict.known.issuperset(settings.must_be_known(node).values())
        if node.op == "TopK" and verdict.known.issuperset(node.inputs[1:]):
            follows_data = False
        else:
            follows_data = node in verdict.lacks and node.op.startswith(_UNSTEADY)
        if decided and not follows_data and names.issuperset(node.outer_reads()):
            names.update(node.outputs)
    return names


class _Cutter:
    def __init__(self, model: Model, verdict: Verdict) -> None:
        self._model, self._verdict = model, verdict
        self._levels = levels.assign(model, verdict)
        self._steady = _steady(model, verdict)
        self._ports = {x.name: x for x in model.inputs}
        self._makers = {name: node for node in model.body.nodes for name in node.outputs if name}
        self._wanted: dict[int, dict[str, None]] = defaultdict(dict)  # From each level, in order.
        first = min(self._levels.values(), default=1)
        for name, port in zip(model.body.outputs, model.output_ports, strict=True):
            is_foreign = port.kind not in kinds.ANY
            self._wanted[self._levels.get(name, first) | is_foreign][name] = None

    def parts(self) -> list[Part]:
        """From the last one back, as each says what it wants of those before it."""
        order = range(max(self._wanted), -1, -1)
        return [self._part(level) for level in order if self._wanted[level]][::-1]

    def _is_measure(self, node: Node, level: int, read: Container[str]) -> bool:
        """Whether it takes the shape of a tensor that this level has no other use for."""
        if node.op not in ("Shape", "Size") or self._levels[node.outputs[0]] == level:
            return False
        (x,) = node.inputs
        is_at_hand = x in self._ports and self._ports[x].kind in kinds.ANY
        return not (is_at_hand or x in read or x in self._verdict.known)

    def _part(self, level: int) -> Part:
        model, known, outputs = self._model, self._verdict.known, list(self._wanted[level])
        own = {x for name, x in self._makers.items() if self._levels[name] == level}
        read = {name for x in own if not known.issuperset(x.outputs) for name in x.outer_reads()}
        needed, nodes, measures = set(outputs), [], []
        for node in reversed(model.body.nodes):
            if needed.isdisjoint(node.outputs):
                continue
            if self._is_measure(node, level, read):
                measures.append(node)
            elif node in own or known.issuperset(needed.intersection(node.outputs)):
                nodes.append(node)
                needed.update(node.outer_reads())
        made = {name for node in nodes for name in node.outputs}
        reads = [
            name for name in (*self._ports, *self._makers) if name in needed and name not in made
        ]
        for name in reads:
            if name in self._makers:
                self._wanted[self._levels[name]][name] = None
        inputs, shaped = list(map(self._port, reads)), []
        for node in measures if level % 2 == 0 else ():
            shaped.append(i := reads.index(node.outputs[0]))
            name = f"{node.inputs[0]}, as measured by {node.outputs[0]}"
            inputs[i] = Input(name, kinds.FLOAT32, None, is_steady=inputs[i].is_steady)
            nodes.append(replace(node, inputs=[name], attributes={}))
        constants = {name: x for name, x in model.body.constants.items() if name in needed}
        body = Body(nodes[::-1], constants, outputs)
        types = list(map(self._verdict.kinds.get, outputs))
        alone = Model(model.source, model.opset, inputs, body, (), b"", types, model.domains)
        faults = [x for node in body.nodes for x in self._verdict.lacks.get(node, ())]
        if level % 2:
            body.nodes = list(map(self._with_named_type, body.nodes))
        return Part(alone, reads, shaped, faults if level % 2 else None)

    def _with_named_type(self, node: Node) -> Node:
        """ONNX Runtime gets float32 for bfloat16, to which a CastLike would not round."""
        if node.op == "CastLike" and holds_bfloat16(to := self._verdict.kinds[node.outputs[0]]):
            return replace(node, op="Cast", inputs=node.inputs[:1], attributes={"to": to})
        return node

    def _port(self, name: str) -> Input:
        if name in self._ports:
            return self._ports[name]
        return replace(Input.of(name, self._verdict.kinds[name]), is_steady=name in self._steady)


def split(model: Model, refused: Container[Node] = (), *, takes_constants: bool = False) -> Model:
    """With `takes_constants` the model loses them, so that each can be freed once it is folded."""
    verdict = Verdict(model, Probe(model), refused)
    model = replace(model, output_kinds=verdict.output_kinds)
    parts = _Cutter(model, verdict).parts()
    if takes_constants:
        cast(dict[str, Any], model.body.constants).clear()
    for part in parts:
        if part.faults is None:
            part.model = simplify.folded(part.model)
    return replace(model, body=Body([], {}, model.body.outputs), parts=parts)
