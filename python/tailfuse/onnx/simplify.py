"""Work that is the same for every shape, done once, so that all plans share its results."""

from dataclasses import replace
from typing import cast

import numpy as np

from tailfuse.onnx import translate
from tailfuse.onnx.builder import Builder
from tailfuse.onnx.model import Array, Body, Model, Node

_BLOCK = 256  # Rows and columns that are transposed at once, within the cache.
_SKEW = 16  # Elements. Rows that lie a power of two apart would evict each other.
_READ_WEIGHTS = ("Conv", "ConvTranspose", "Gather", "Gemm", "MatMul")


def pruned(body: Body) -> Body:
    """Without the nodes and constants that no output needs."""
    needed, nodes = set(body.outputs), []
    for node in reversed(body.nodes):
        if not needed.isdisjoint(node.outputs):
            if node.branches:
                attributes = {
                    name: pruned(each) if isinstance(each, Body) else each
                    for name, each in node.attributes.items()
                }
                node = replace(node, attributes=attributes)
            nodes.append(node)
            needed.update(node.reads())
    constants = {name: array for name, array in body.constants.items() if name in needed}
    return replace(body, nodes=nodes[::-1], constants=constants)


def _transposes_its_weights(node: Node) -> bool:
    return node.op == "MatMul" or (node.op == "Gemm" and not node.attributes.get("transB"))


def _column_major(matrix: Array) -> Array:
    """Up to four times as fast as NumPy's own copy."""
    if matrix.flags.f_contiguous or matrix.size <= _BLOCK * _BLOCK:
        return np.asfortranarray(matrix)
    result = np.empty(matrix.shape, matrix.dtype, order="F")
    scratch = np.empty((_BLOCK, _BLOCK + _SKEW), matrix.dtype)
    for column in range(0, matrix.shape[1], _BLOCK):
        for row in range(0, matrix.shape[0], _BLOCK):
            place = np.s_[row : row + _BLOCK, column : column + _BLOCK]
            block = matrix[place]
            near = scratch[: block.shape[0], : block.shape[1]]
            near[...] = block
            result[place] = near
    return result


def _laid_out(array: Array, *, by_column: bool) -> Array:
    if array.ndim != 2 or (array.flags.c_contiguous and not by_column):
        return np.asarray(array, order="C")
    return _column_major(array) if by_column else _column_major(array.T).T


def folded(model: Model) -> Model:
    """With the arithmetic on constants done. `model` must be pruned, and loses its constants.

    Each is dropped as soon as it has served, so that the weights are never held twice.
    """
    constants, nodes = cast(dict[str, Array], model.body.constants), []
    builder = Builder(model.opset)
    last_reader = {name: node for node in model.body.nodes for name in node.inputs}
    kept = set(model.body.outputs)
    kept.update(name for node in model.body.nodes for x in node.branches for name in x.reads())
    others = (node for node in model.body.nodes if node.op not in _READ_WEIGHTS)
    needs_values = kept.union(name for node in others for name in node.inputs)
    stored_as = {}  # For weights that stay in 16 bits, by the name of their cast.
    for node in model.body.nodes:
        folds = all(map(constants.__contains__, filter(None, node.inputs))) and not node.branches
        if translate.widens_weights(node, constants) and needs_values.isdisjoint(node.outputs):
            stored_as[node.outputs[0]], folds = node.inputs[0], False
        if folds:
            with np.errstate(all="ignore"):
                translate.run_node(builder, node, constants)
            for name in node.inputs:
                if last_reader[name] is node and name not in kept:
                    constants.pop(name, None)
        else:
            nodes.append(node)
            kept.update(node.inputs)
    # The engine reads a linear layer's weights by output, and is fastest on contiguous rows.
    by_column = {node.inputs[1] for node in nodes if _transposes_its_weights(node)}
    by_column = {stored_as.get(name, name) for name in by_column}
    arranged = {
        name: _laid_out(constants.pop(name), by_column=name in by_column)
        for name in list(constants)
        if name in kept
    }
    return replace(model, body=Body(nodes, arranged, model.body.outputs))
