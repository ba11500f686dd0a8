"""A model once it is read: plain data, which can be pickled, and which nothing changes.

The classes that every load needs generate no method but `__init__`, and no docstring, as each of
those slows the import.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, Self

import numpy as np

from tailfuse._core import Error

Array = np.ndarray[Any, np.dtype[Any]]
Shape = tuple[int, ...]


@dataclass(eq=False, repr=False)
class Node:
    """One op, whose values go by their names in the body."""

    op: str  # With its domain, if that is not ONNX's own.
    name: str
    inputs: Sequence[str]  # "" stands for one that is left out.
    outputs: Sequence[str]
    attributes: Mapping[str, Any]
    opset: int | None = None  # A function has its own. None stands for the model's.
    idle: Mapping[str, Any] | None = None  # The attributes that make no difference to a rule.

    @property
    def branches(self) -> list["Body"]:
        if not self.attributes or Body not in map(type, self.attributes.values()):
            return []
        return [each for each in self.attributes.values() if isinstance(each, Body)]

    def reads(self) -> Iterator[str]:
        """Its inputs, and what its branches read."""
        own = filter(None, self.inputs)
        return chain(own, *map(Body.reads, branches)) if (branches := self.branches) else own

    def outer_reads(self) -> Iterator[str]:
        """Without what its branches define themselves."""
        yield from filter(None, self.inputs)
        for body in self.branches:
            own = {*body.constants, *(x.name for x in body.inputs)}
            own.update(name for node in body.nodes for name in node.outputs)
            read = chain(body.outputs, *map(Node.outer_reads, body.nodes))
            yield from (name for name in read if name not in own)


class Unsupported(Error):
    """The model may well be right, but the engine cannot run this node."""

    node: Node


@dataclass(eq=False, repr=False)
class Body:
    """No two values of a model share a name, whichever bodies define them."""

    nodes: Sequence[Node]
    constants: Mapping[str, Array]
    outputs: Sequence[str]
    inputs: Sequence["Input"] = ()  # Of a loop's body.
    output_kinds: Sequence[np.dtype[Any] | str | None] = ()  # As a branch declares them.

    def reads(self) -> Iterator[str]:
        return chain(self.outputs, chain.from_iterable(map(Node.reads, self.nodes)))

    def walk(self) -> Iterator[Node]:
        """Every node, each after those of its branches."""
        for node in self.nodes:
            for branch in node.branches:
                yield from branch.walk()
            yield node


@dataclass(eq=False, repr=False)
class Input:
    """A port, as the file declares it."""

    name: str
    dtype: np.dtype[Any]
    dims: Sequence[int | str] | None  # A name stands for any extent. None if the rank is open too.
    # Its values decide the graph, as a Reshape's shape does, and not only its extents.
    is_setting: bool = False
    is_steady: bool = False  # Every call should bring the same shape, whatever `dims` allows.
    container: str = ""  # The type of a sequence, a map or an optional, whose dtype is `object`.

    @classmethod
    def of(
        cls, name: str, kind: np.dtype[Any] | str | None, dims: Sequence[int | str] | None = None
    ) -> Self:
        """Without a type, it is float32."""
        if isinstance(kind, str):
            return cls(name, np.dtype(object), dims, container=kind)
        return cls(name, np.dtype(np.float32) if kind is None else kind, dims)

    @property
    def kind(self) -> np.dtype[Any] | str:
        return self.container or self.dtype

    def shown(self) -> str:
        return f"[{', '.join(map(str, self.dims or ()))}]"

    def accepts(self, shape: Shape) -> bool:
        if self.dims is None:
            return True
        pairs = zip(self.dims, shape, strict=False)
        return len(shape) == len(self.dims) and all(isinstance(d, str) or d == n for d, n in pairs)


@dataclass(eq=False, repr=False)
class Model:
    """Its body has only what the outputs need."""

    source: str  # For messages.
    opset: int
    inputs: Sequence[Input]
    body: Body
    # Older pickles lack these, and so take the defaults.
    output_dims: Sequence[Sequence[int | str] | None] = ()  # As declared, like an input's.
    outline: bytes = b""  # The file without its large tensors.
    output_kinds: Sequence[np.dtype[Any] | str | None] = ()  # Without any, all are float32.
    domains: Sequence[tuple[str, int]] = ()  # The opsets of other domains than ONNX's own.
    parts: Sequence["Part"] = ()  # If it needs the fallback. Its body then has only the outputs.

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return list(self.body.outputs)

    @property
    def output_ports(self) -> list[Input]:
        listed = zip_longest(self.body.outputs, self.output_kinds, self.output_dims)
        return [Input.of(*each) for each in listed]


@dataclass(eq=False, repr=False)
class Part:
    """A stretch of a model, which either the engine or ONNX Runtime runs."""

    model: Model
    reads: Sequence[str]  # For each input, a value of the whole model.
    shaped: Sequence[int]  # The inputs that hold no data, but have that value as their shape.
    faults: Sequence[str] | None  # What the engine lacks for it. None for one of its regions.
