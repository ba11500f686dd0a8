"""A graph's stored weights: a safetensors file, and each param's offset in it."""

import json
import math
import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tailfuse import _core, _files, _graphs
from tailfuse._core import Error
from tailfuse._graphs import Network

_HEADER_LENGTH = struct.Struct("<Q")


def with_weights(graph: _core.Graph, graph_path: Path) -> Network:
    """They are copied: a mapping would turn a later change of the file into a crash."""
    if not graph.weights_file:
        return Network(graph)
    path = graph_path.parent / graph.weights_file
    if not path.is_file():
        raise Error(f"{_files.shown(graph_path)}: its weights file {graph.weights_file} is missing")
    weights = {}
    with path.open("rb") as file:
        size = path.stat().st_size
        for node in (node for node in _graphs.sources(graph) if node.offset >= 0):
            if (end := node.offset + 4 * math.prod(node.shape)) > size:
                takes = f"{node.name} of shape {node.shape} takes those from {node.offset} to {end}"
                raise Error(f"{_files.shown(path)}: is too short: it has {size} bytes, but {takes}")
            file.seek(node.offset)
            weights[node.name] = np.fromfile(file, "<f4", math.prod(node.shape)).reshape(node.shape)
    return Network(graph, weights)


def write_safetensors(draft: Path, tensors: Mapping[str, NDArray[np.float32]]) -> None:
    import safetensors.numpy

    # The library writes an array's memory as it lies, whatever its strides.
    row_major = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    try:
        safetensors.numpy.save_file(row_major, draft)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error


def _offsets(path: Path) -> dict[str, int]:
    """The header gives them from its own end."""
    with path.open("rb") as file:
        (length,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
        entries = json.loads(file.read(length))
        return {name: file.tell() + entry["data_offsets"][0] for name, entry in entries.items()}


def save(network: Network, path: Path) -> list[Path]:
    """Write the graph, and any weights beside it under the same stem. Returns the files."""
    if not network.weights:
        _files.write_text(path, network.graph.text())
        return [path]
    graph = _core.Graph.parse(network.graph.text().encode(), "<copy>")
    paths = [path.with_suffix(".safetensors"), path]
    if _files.shown(paths[0].name) != paths[0].name:
        raise Error(f"{_files.shown(path)}: a graph can name its weights file only in UTF-8")
    graph.weights_file = paths[0].name
    with _files.replacing_all(paths) as (weights_draft, graph_draft):
        write_safetensors(weights_draft, network.weights)
        offsets = _offsets(weights_draft)
        for index, node in enumerate(graph.nodes()):
            if node.name in offsets:
                graph.store_at(index, offsets[node.name])
        graph_draft.write_text(graph.text(), encoding="utf-8")
    return paths
