"""A model as a graph, for one shape of each input."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tailfuse._core import Error
from tailfuse._graphs import Network
from tailfuse.onnx import emit, evaluate, patterns, sizes, standard
from tailfuse.onnx.builder import Builder
from tailfuse.onnx.model import Array, Model, Node, Shape
from tailfuse.onnx.ops import FOLDS, RULES

# What Python and NumPy raise when a node's attributes or operands make no sense.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def _results(builder: Builder, node: Node, values: dict[str, Any]) -> Sequence[Any]:
    inputs = [values[name] if name else None for name in node.inputs]
    if node.op == "If":
        branch = node.attributes["then_branch" if values[node.inputs[0]].item() else "else_branch"]
        values.update(branch.constants)
        for inner in branch.nodes:
            run_node(builder, inner, values)
        return [values[name] for name in branch.outputs]
    known = all(x is None or isinstance(x, np.ndarray) for x in inputs)
    if node.op in FOLDS and (known or node.op not in RULES):
        return FOLDS[node.op].apply(builder, node, inputs)
    if (rule := RULES.get(node.op)) is None:
        return standard.results(node, inputs)
    if known and not rule.folds:
        return evaluate.results(rule, node, builder.model_opset, inputs)
    return rule.apply(builder, node, inputs)


def run_node(builder: Builder, node: Node, values: dict[str, Any]) -> None:
    """Add the node's outputs to `values`."""
    try:
        with np.errstate(all="ignore"):
            results = _results(builder, node, values)
        if node.op in ("If", "Split") and len(results) != len(node.outputs):
            raise Error(f"it has {len(node.outputs)} outputs for {len(results)} results")
    except Error as error:
        raise Error(f"node {node.name} ({node.op}): {error}") from error
    except _MALFORMED as error:
        raise Error(f"node {node.name} ({node.op}) is malformed: {error}") from error
    for name, result in zip(node.outputs, results, strict=False):
        values[name] = np.asarray(result) if isinstance(result, np.generic) else result


def translate(model: Model, given: Sequence[Shape | Array]) -> Network:
    """`given` has each tensor's shape and each setting's values. The graph takes the tensors."""
    builder = Builder(model.opset, patterns.recognise)
    values: dict[str, Any] = dict(model.body.constants)
    try:
        for port, each in zip(model.inputs, given, strict=True):
            values[port.name] = builder.input(port.name, each) if isinstance(each, tuple) else each
        for node in model.body.nodes:
            run_node(builder, node, values)
        return emit.network(builder, values, model.body.outputs)
    except Error as error:
        raise Error(f"{model.source}: {error}") from error


def at_size(model: Model, batch: int | None, dims: Mapping[str, int] | None) -> Network:
    """The graph as the command line shows and saves it."""
    network = translate(model, sizes.input_shapes(model, batch, dims))
    return emit.with_output_names(network, model.output_names)
