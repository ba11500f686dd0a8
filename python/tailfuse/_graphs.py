"""Reading graphs from files, and listing their inputs and outputs."""

import codecs
import os
from pathlib import Path

from tailfuse import _core
from tailfuse._core import Error

_LARGEST_FILE = 64 << 20


def read_graph(path: str | os.PathLike[str]) -> _core.Graph:
    name = os.fspath(path).encode(errors="backslashreplace").decode()
    if (suffix := Path(path).suffix.lower()) in (".onnx", ".py"):
        raise Error(f"{name}: this release reads .tfg graphs, not {suffix} files")
    with open(path, "rb") as file:
        text = file.read(_LARGEST_FILE + 1)
    if len(text) > _LARGEST_FILE:
        raise Error(f"{name}: a graph file may hold at most {_LARGEST_FILE >> 20} MiB")
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = text.decode("utf-16", errors="replace").encode()
    return _core.Graph.parse(text, name)


def sources(graph: _core.Graph) -> list[_core.Node]:
    """Inputs and params, in the order that a call passes them."""
    return [node for node in graph.nodes() if node.op in ("input", "param")]


def outputs(graph: _core.Graph) -> list[_core.Node]:
    nodes = graph.nodes()
    return [nodes[index] for index in graph.output_ids()]
