"""Reading graphs from files, and listing their inputs and outputs."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tailfuse import _core, _paths
from tailfuse._core import Error
from tailfuse._tensors import Array

_LARGEST_FILE = 64 << 20
_SOURCES = ("input", "param")
_KEEP_BYTES = "surrogateescape"


def read_graph(path: str | os.PathLike[str]) -> _core.Graph:
    name = _paths.shown(path)
    if Path(path).suffix.lower() == ".py":
        raise Error(f"{name}: this takes a .tfg graph or an .onnx model, not a .py file")
    with open(path, "rb") as file:
        text = file.read(_LARGEST_FILE + 1)
    if len(text) > _LARGEST_FILE:
        raise Error(f"{name}: a graph file may hold at most {_LARGEST_FILE >> 20} MiB")
    try:  # Stray bytes in UTF-8 reach the parser, which allows them in a comment.
        text = text.decode(json.detect_encoding(text), _KEEP_BYTES).encode(errors=_KEEP_BYTES)
    except UnicodeDecodeError as error:
        raise Error(f"{name}: byte {error.start}: not UTF-8 or UTF-16 text, or cut short") from None
    return _core.Graph.parse(text, name)


def outputs(graph: _core.Graph) -> list[_core.Node]:
    nodes = graph.nodes()
    return [nodes[index] for index in graph.output_ids()]


@dataclass(eq=False, repr=False)
class Network:
    """A graph, and by name the values of the params that it owns."""

    graph: _core.Graph
    weights: Mapping[str, Array] = field(default_factory=dict)
    origins: Mapping[int, str] = field(default_factory=dict)  # The ONNX node behind each op.

    def passed(self) -> list[_core.Node]:
        """The sources that a call passes."""
        return [node for node in self.graph.sources() if node.name not in self.weights]

    def ports(self) -> list[list[tuple[str, str, list[int | str]]]]:
        """Those that a call passes, and then the outputs, each with its name, type and shape.

        An open extent is its formula.
        """
        nodes = self.graph.nodes()
        passed = [i for i, x in enumerate(nodes) if x.op in _SOURCES and x.name not in self.weights]
        return [
            [
                (x.name, x.dtype, [text or n for text, n in zip(texts, x.shape, strict=True)])
                for x, texts in zip(
                    map(nodes.__getitem__, ids), self.graph.extent_names(ids), strict=True
                )
            ]
            for ids in (passed, self.graph.output_ids())
        ]

    @property
    def is_frozen(self) -> bool:
        """It has params, and no caller can change any."""
        return bool(self.weights) and all(node.op == "input" for node in self.passed())

    @property
    def input_names(self) -> list[str]:
        return [node.name for node in self.passed()]

    @property
    def output_names(self) -> list[str]:
        return [node.name for node in outputs(self.graph)]

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_text, (self.graph.text(), self.weights)


def _from_text(text: str, weights: Mapping[str, Array]) -> Network:
    return Network(_core.Graph.parse(text.encode(), "<pickle>"), weights)
