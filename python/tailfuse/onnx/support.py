"""What the engine lacks for a model, and the type of each value, decided before any shape is known.

A value is *known* if translation has its elements: a constant, a shape, a setting, or any op's
result from those. Every other value is a tensor that the engine, or the fallback, computes.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tailfuse._core import Error
from tailfuse.onnx import kinds, settings, standard
from tailfuse.onnx.kinds import Kind
from tailfuse.onnx.model import Body, Model, Node
from tailfuse.onnx.ops import FOLDS, RULES
from tailfuse.onnx.ops.table import Rule

_OF_SIZES = ("ConstantOfShape", "Range")  # Their rules say what must be known.
REMEDY = (
    '; ONNX Runtime can run what the engine lacks, with the option fallback="onnxruntime", '
    "or with --fallback onnxruntime for run, explain and profile"
)

# The types of a node's outputs, from those of the values before it. It is for nodes without a rule.
Probe = Callable[[Node, Mapping[str, Kind | None]], Sequence[Kind | None]]


def counted(texts: Iterable[str]) -> list[str]:
    counts = sorted(Counter(texts).items())
    return [text if count == 1 else f"{text} ({count} nodes)" for text, count in counts]


def _is_foreign(kind: Kind | None, taken: Container[Kind] = kinds.ANY) -> bool:
    """A type that could not be worked out is left for the translation to judge."""
    return kind is not None and kind not in taken


class Verdict:
    def __init__(
        self, model: Model, probe: Probe | None = None, refused: Container[Node] = ()
    ) -> None:
        """A translation has failed on the `refused` nodes."""
        self.known = {x.name for x in model.inputs if x.is_setting}
        self.kinds: dict[str, Kind | None] = {x.name: x.kind for x in model.inputs}
        self.lacks: dict[Node, list[str]] = {}  # For the body's own nodes, and their branches.
        self._used = set(model.body.reads())
        self._forms: set[object] = set()  # Those that fit their rule's signature.
        self._enter(model.body)
        for node in model.body.nodes:
            if faults := [node.op] if node in refused else list(self._faults(node)):
                self.lacks[node] = faults
                self.known.difference_update(node.outputs)
            if probe and (faults or any(self.kinds.get(x) is None for x in node.outputs if x)):
                self._probe(probe, node)
        self.output_kinds = list(self._output_kinds(model))
        ports: list[tuple[str, Kind | None]] = [
            (f"input {x.name}", x.kind) for x in model.inputs if not x.is_setting
        ]
        ports += zip((f"output {x}" for x in model.body.outputs), self.output_kinds, strict=True)
        ops = counted(fault for faults in self.lacks.values() for fault in faults)
        self.faults = [f"unsupported ops: {', '.join(ops)}"] if ops else []
        self.faults += [
            f"{what} is {kind}, which the engine lacks" for what, kind in ports if _is_foreign(kind)
        ]

    def __str__(self) -> str:
        return "; ".join(self.faults)

    def _output_kinds(self, model: Model) -> Iterator[Kind | None]:
        declared = model.output_kinds or [None] * len(model.body.outputs)
        for name, own in zip(model.body.outputs, declared, strict=True):
            found = self.kinds.get(name)
            are_tensors = not any(x is None or isinstance(x, str) for x in (own, found))
            if are_tensors and own != found and not self.lacks:
                raise Error(f"output {name} is declared as {own}, but its op gives {found}")
            yield own if found is None or (are_tensors and self.lacks) else found

    def _probe(self, probe: Probe, node: Node) -> None:
        try:
            self.kinds.update(zip(node.outputs, probe(node, self.kinds), strict=True))
        except Error:
            if node in self.lacks:
                raise

    def _enter(self, body: Body) -> None:
        self.known.update(body.constants)
        self.kinds.update({name: array.dtype for name, array in body.constants.items()})

    def _faults(self, node: Node) -> Iterator[str]:
        """It also notes the types of the node's outputs, and which of them are known."""
        folds = self.known.issuperset(filter(None, settings.read_for_values(node)))
        rule = FOLDS.get(node.op) if folds or node.op in _OF_SIZES else None
        rule = rule or RULES.get(node.op)
        if (fault := self._fault(node, rule, folds)) is not None:
            yield f"{node.op} {fault}".strip()
        elif node.op != "If" and folds:
            self.known.update(node.outputs)
        for branch in (branches := node.branches) if node.op == "If" else ():
            self._enter(branch)
            for inner in branch.nodes:
                yield from self._faults(inner)
            self.kinds.update(zip(node.outputs, map(self.kinds.get, branch.outputs), strict=False))
        for i, name in enumerate(node.outputs if node.op == "If" and folds else ()):
            if all(self.known.issuperset(x.outputs[i : i + 1]) for x in branches):
                self.known.add(name)

    def _fault(self, node: Node, rule: Rule | None, folds: bool) -> str | None:
        """None if the node is supported; otherwise why not, which is "" if its op has no rule."""
        if rule and (fault := self._mismatch(node, rule, folds)) is not None:
            return fault
        given = list(map(self.kinds.get, node.inputs))
        made = (RULES.get(node.op) or rule).result_kinds(node, given) if rule else []
        self.kinds.update(zip(node.outputs, made, strict=False))
        for part, name in settings.must_be_known(node).items():
            if name not in self.known:
                return f"with its {part} computed from a tensor"
        if node.op == "If":
            return None if len(node.branches) == 2 and len(node.inputs) == 1 else "malformed"
        if rule is None:
            return standard.mismatch(node) if folds and standard.has(node) else ""
        if rule.outputs and not self._used.isdisjoint(node.outputs[rule.outputs :]):
            return f"with more than {rule.outputs} output"
        if node.op in ("Shape", "Size"):
            return None
        for name, kind in zip(node.inputs, given, strict=True):
            if name not in self.known and _is_foreign(kind):
                return f"on {kind}"
        if folds:
            return None
        if _is_foreign(kind := given[rule.typed_by], rule.types):
            return f"on {kind}"
        return next((f"to {kind}" for kind in made if _is_foreign(kind)), None)

    def _mismatch(self, node: Node, rule: Rule, folds: bool) -> str | None:
        form = node.op, folds, len(node.inputs), *node.attributes
        if form not in self._forms and (fault := rule.mismatch(node)):
            return fault
        self._forms.add(form)
        fault = rule.limit(node)
        return None if fault and folds and standard.has(node) else fault


def judged(model: Model, *, falls_back: bool) -> tuple[Model, Verdict]:
    """The model with its settings marked, and the types of its outputs filled in."""
    model = settings.marked(model, settings.needed(model, falls_back=falls_back))
    verdict = Verdict(model)
    gives_floats = not any(_is_foreign(kind, kinds.FLOATS) for kind in verdict.output_kinds)
    if verdict.faults and gives_floats and not falls_back:  # Any op takes known values.
        other = settings.marked(model, settings.small_integers(model))
        if not (lenient := Verdict(other)).faults:
            model, verdict = other, lenient
    return replace(model, output_kinds=verdict.output_kinds), verdict
