"""A graph's stored weights: reading them, and writing them beside it."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailfuse import _core, _files, _graphs, _paths, _safetensors
from tailfuse._core import Error
from tailfuse._graphs import Network
from tailfuse._tensors import dtype_named


def beside(graph_path: Path, name: str) -> Path:
    """The file that a `weights` line names. On disk too its name is UTF-8, whatever the locale."""
    return graph_path.parent / os.fsdecode(name.encode())


def with_weights(graph: _core.Graph, graph_path: Path) -> Network:
    """They are copied: a mapping would turn a later change of the file into a crash."""
    if not graph.weights_file:
        return Network(graph)
    if not beside(graph_path, graph.weights_file).is_file():
        raise Error(f"{_paths.shown(graph_path)}: its weights file {graph.weights_file} is missing")
    nodes, weights = graph.nodes(), {}

    def room_for(param: int) -> NDArray[Any]:
        node = nodes[param]
        weights[node.name] = room = np.empty(node.shape, dtype_named(node.dtype))
        return room

    graph.read_weights(os.fsencode(graph_path), room_for)
    return Network(graph, weights)


def _weights_name(graph_path: Path) -> str:
    name = graph_path.with_suffix(".safetensors").name
    return name.encode(errors="surrogateescape").decode(errors="surrogateescape")


def weights_path(graph_path: Path) -> Path:
    """Where `save` puts the weights."""
    name = _weights_name(graph_path)
    if _paths.shown(name) != name:
        raise Error(f"{_paths.shown(graph_path)}: a graph can name its weights file only in UTF-8")
    return beside(graph_path, name)


def _role(graph_path: Path) -> str:
    """With the name, as a link or a copy under another name serves another graph."""
    return f"weights in {_weights_name(graph_path)}"


def is_saved_graph(path: Path) -> bool:
    """Whether it has the very form that `save` gives a graph, but for its line ends."""
    try:
        graph = _graphs.read_graph(path)
        is_printed = path.read_bytes().splitlines() == graph.text().encode().splitlines()
    except (Error, OSError):
        return False
    # A graph that was written by hand to be passed its params is none of `save`'s.
    owns_params = all(node.op == "input" or node.offset >= 0 for node in graph.sources())
    return is_printed and owns_params and graph.weights_file in ("", _weights_name(path))


def has_saved_weights(graph_path: Path, coming: Network) -> bool:
    """Whether `save` wrote the weights file that it would replace to write `coming`."""
    is_pair = is_saved_graph(graph_path) and _graphs.read_graph(graph_path).weights_file
    unmarked = coming.weights if is_pair else None
    return _safetensors.is_own(weights_path(graph_path), _role(graph_path), unmarked)


def save(network: Network, path: Path) -> list[Path]:
    """Write the graph, and any weights beside it under the same stem. Returns the files."""
    if not network.weights:
        _files.write_text(path, network.graph.text())
        return [path]
    graph = network.graph.copy()
    paths = [weights_path(path), path]
    graph.weights_file = _weights_name(path)
    with _files.replacing_all(paths) as (weights_draft, graph_draft):
        _safetensors.write(weights_draft, network.weights, _role(path))
        offsets = _safetensors.offsets(weights_draft)
        for index, node in enumerate(graph.nodes()):
            if node.name in offsets:
                graph.store_at(index, offsets[node.name])
        graph_draft.write_text(graph.text(), encoding="utf-8")
    return paths
