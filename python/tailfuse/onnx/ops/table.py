"""The tables of rules.

A rule takes the builder, then a node's inputs by position and its attributes by name. So where an
attribute became an input in a later opset, one parameter serves both.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tailfuse._core import Error
from tailfuse.onnx import kinds
from tailfuse.onnx.builder import Builder
from tailfuse.onnx.kinds import DType, Kind
from tailfuse.onnx.model import Node, Unsupported

F = TypeVar("F", bound=Callable[..., Any])

# Python 3.11's cached_property holds a lock, which a forked child could find taken.
_signature_of = functools.cache(inspect.signature)


class Rule(NamedTuple):
    function: Callable[..., Any]  # Returns a value, or a list of them.
    known: Sequence[str] = ()  # The parameters whose values it reads.
    sizes: Sequence[str] = ()  # Those that may be `Extents`. For any other, sizes become data.
    folds: bool = False  # Given known inputs, of any type, it returns known outputs itself.
    outputs: int | None = 1  # None for any number.
    limit: Callable[[Node], str | None] = lambda _: None  # What of a node it does not support.
    types: kinds.Types = kinds.FLOATS  # That the engine computes it in.
    typed_by: int = 0  # The input that has that type.
    # The types of the outputs. None, or no entry, stands for the type of that input, and a number
    # for that of another.
    gives: Sequence[DType | int | None] | Callable[[Node], Sequence[DType | None]] = ()
    # Its steps may leave the range of float16, to which the engine rounds each one that leads to a
    # comparison. So it gets float32 for types of 16 bits, and only its results are rounded.
    widens: bool = False

    @property
    def _signature(self) -> inspect.Signature:
        return _signature_of(self.function)

    def apply(self, builder: Builder, node: Node, inputs: Sequence[Any]) -> list[Any]:
        builder.node = node
        x = inputs[self.typed_by] if self.typed_by < len(inputs) else None
        if x is not None and x.dtype not in self.types and not self.folds:
            raise Unsupported(f"the engine does not compute it in {x.dtype}")
        if fault := self.limit(node):
            raise Unsupported(f"the engine does not compute it {fault}")
        if self.widens:
            inputs = [each if each is None else builder.widened(each) for each in inputs]
        made = self.function(builder, *inputs, **node.attributes)
        results = made if isinstance(made, list) else [made]
        if self.widens and x is not None:
            return [builder.cast(y, x.dtype) for y in results]
        return results

    def result_kinds(self, node: Node, given: Sequence[Kind | None]) -> list[Kind | None]:
        def kind(entry: DType | int | None) -> Kind | None:
            entry = self.typed_by if entry is None else entry
            if isinstance(entry, int):
                return given[entry] if entry < len(given) else None
            return entry

        own = self.gives(node) if callable(self.gives) else self.gives
        return list(map(kind, (*own, *[None] * (len(node.outputs) - len(own)))))

    def parts(self, node: Node) -> list[str]:
        """The parameters that the node's first inputs go to."""
        return list(self._signature.parameters)[1 : 1 + len(node.inputs)]

    def known_inputs(self, node: Node) -> dict[str, str]:
        pairs = zip(self.parts(node), node.inputs, strict=False)
        return {part: name for part, name in pairs if name and part in self.known}

    def mismatch(self, node: Node) -> str | None:
        """Keeps an attribute that a later opset adds from being ignored."""
        if unknown := [name for name in node.attributes if name not in self._signature.parameters]:
            return f"with attribute {unknown[0]}"
        try:
            self._signature.bind(None, *node.inputs, **node.attributes)
        except TypeError as error:
            return f"with {len(node.inputs)} inputs ({error})"
        return None


RULES: dict[str, Rule] = {}
FOLDS: dict[str, Rule] = {}  # In NumPy. These take precedence where every input is known.
INNER: dict[str, Rule] = {}  # For the models that loops repeat. No file can name these.


def rule(*ops: str, table: dict[str, Rule] = RULES, **traits: Any) -> Callable[[F], F]:
    def enter(function: F) -> F:
        table.update(dict.fromkeys(ops, Rule(function, **traits)))
        return function

    return enter


def each(shared: Callable[..., Any], ops: dict[str, Any], **traits: Any) -> None:
    """Enter `shared` for each op, with that op's entry as its first argument."""
    for op, entry in ops.items():
        rule(op, **traits)(functools.partial(shared, entry))


def require_one_of(name: str, value: str, *allowed: str) -> None:
    if value not in allowed:
        raise Error(f"{name} is {value!r}, which is none of {', '.join(allowed)}")
