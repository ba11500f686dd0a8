"""Work that is the same for every shape, done once, so that all plans share its results."""

from dataclasses import replace

import numpy as np

from tailfuse.onnx import translate
from tailfuse.onnx.builder import Builder
from tailfuse.onnx.model import Body, Model, Node


def pruned(body: Body) -> Body:
    """Without the nodes and constants that no output needs."""
    needed, nodes = set(body.outputs), []
    for node in reversed(body.nodes):
        if not needed.isdisjoint(node.outputs):
            attributes = {
                name: pruned(each) if isinstance(each, Body) else each
                for name, each in node.attributes.items()
            }
            nodes.append(replace(node, attributes=attributes))
            needed.update(nodes[-1].reads())
    constants = {name: array for name, array in body.constants.items() if name in needed}
    return Body(nodes[::-1], constants, body.outputs)


def _transposes_its_weights(node: Node) -> bool:
    return node.op == "MatMul" or (node.op == "Gemm" and not node.attributes.get("transB"))


def folded(model: Model) -> Model:
    """With the arithmetic on constants done."""
    constants, nodes = dict(model.body.constants), []
    builder = Builder(model.opset)
    for node in model.body.nodes:
        if not node.branches and all(name in constants for name in node.reads()):
            translate.run_node(builder, node, constants)
        else:
            nodes.append(node)
    body = pruned(Body(nodes, constants, model.body.outputs))
    # The engine reads a linear layer's weights by output, and is fastest on contiguous rows.
    by_column = {node.inputs[1] for node in body.nodes if _transposes_its_weights(node)}
    constants = {
        name: np.asarray(array, order="F" if name in by_column and array.ndim == 2 else "C")
        for name, array in body.constants.items()
    }
    return replace(model, body=replace(body, constants=constants))
