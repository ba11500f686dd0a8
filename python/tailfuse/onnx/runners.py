"""What runs a model: its plans, or with the fallback, its parts."""

from collections.abc import Sequence
from typing import Any

from tailfuse._core import Error
from tailfuse._locks import importing
from tailfuse._options import Options
from tailfuse.onnx.loops import Runner
from tailfuse.onnx.model import Model, Node, Unsupported
from tailfuse.onnx.plans import Plans


def _split(model: Model, options: Options) -> Runner:
    with importing:
        from tailfuse.onnx.fallback.split import Split

    return Split(model, options, runner_of)


class _Forgiving:
    """Some limits show only once shapes and settings are known. Such a call is split there."""

    def __init__(self, model: Model, options: Options) -> None:
        self._model, self._options = model, options
        self._splits: dict[Node, Runner] = {}
        try:
            self._first: Runner = Plans(model, options)
        except Unsupported as refusal:
            self._first = self._around(refusal.node)
        self._latest = self._first

    def _around(self, node: Node) -> Runner:
        if node not in self._splits:
            with importing:
                from tailfuse.onnx.fallback import partition

            try:
                parted = partition.split(self._model, [node])
            except Error as error:
                raise Error(f"{self._model.source}: {error}") from error
            self._splits[node] = _split(parted, self._options)
        return self._splits[node]

    def run(self, given: Sequence[Any], out: Any, stream: int | None) -> Any:
        try:
            self._latest = self._first
            return self._first.run(given, out, stream)
        except Unsupported as refusal:
            node = refusal.node
        self._latest = runner = self._around(node)
        return runner.run(given, out, stream)

    def explain(self) -> str:
        try:
            return self._latest.explain()
        except Unsupported as refusal:
            return self._around(refusal.node).explain()


def runner_of(model: Model, options: Options) -> Runner:
    if model.parts:
        return _split(model, options)
    return _Forgiving(model, options) if options.fallback else Plans(model, options)
