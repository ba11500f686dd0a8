"""A model as a graph, for one shape of each input and all others that translate alike."""

import functools
import itertools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from tailfuse._core import Error
from tailfuse._locks import importing
from tailfuse._tensors import is_float
from tailfuse.onnx import emit, extents, kinds, patterns, sizes, standard, support
from tailfuse.onnx.builder import MOST_AXES, Builder, Tensor
from tailfuse.onnx.extents import Extents
from tailfuse.onnx.model import Array, Model, Node, Shape, Unsupported
from tailfuse.onnx.ops import FOLDS, INNER, RULES

# What Python and NumPy raise when a node's attributes or operands make no sense.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_FEWEST_WEIGHTS = 1 << 14  # Elements.


def _fixed(x: Any) -> Any:
    """The elements of a known value that follows dimensions, which are then fixed."""
    if isinstance(x, Extents):
        return x.fixed()
    return x.known() if isinstance(x, Tensor) and x.known else x


def _is_open(x: Any) -> bool:
    return isinstance(x, Extents) or (isinstance(x, Tensor) and x.known is not None)


def _by_rule(builder: Builder, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    known = all(x is None or isinstance(x, np.ndarray) for x in inputs)
    if node.op in FOLDS and (known or node.op not in RULES):
        return FOLDS[node.op].apply(builder, node, inputs)
    if (rule := RULES.get(node.op) or INNER.get(node.op)) is None:
        return standard.results(node, inputs)
    if not known or rule.folds:
        return rule.apply(builder, node, inputs)
    with importing:  # Few models need it.
        from tailfuse.onnx import evaluate

    try:
        return evaluate.results(rule, node, builder.model_opset, inputs)
    except Unsupported:
        if not standard.has(node):
            raise
        return standard.results(node, inputs)


def _in_engine(builder: Builder, node: Node, inputs: list[Any]) -> Sequence[Any]:
    """Sizes stay open, as sizes or as data, but where the rule needs their values."""
    builder.node = node
    rule = RULES.get(node.op) or FOLDS[node.op]

    def given(x: Any, part: str | None) -> Any:
        if isinstance(x, Extents) and part in rule.sizes:
            return x
        if part in rule.known or node.op not in RULES:
            return _fixed(x)
        return builder.tensor(x) if isinstance(x, Extents) else x

    pairs = itertools.zip_longest(inputs, rule.parts(node))
    return _by_rule(builder, node, list(itertools.starmap(given, pairs)))


def _with_open_inputs(builder: Builder, node: Node, inputs: list[Any]) -> Sequence[Any]:
    """It fixes as few of them as the node allows."""
    if node.op in ("Shape", "Size"):
        return _by_rule(builder, node, inputs)
    apply = functools.partial(_by_rule, builder, node)
    has_extents = any(isinstance(x, Extents) for x in inputs)
    if has_extents and (followed := extents.results(node, inputs, apply)) is not None:
        return followed
    again = functools.cache(lambda: apply(list(map(_fixed, inputs))))
    read = inputs[:1] if node.op == "CastLike" else inputs
    if node.op not in RULES and node.op not in FOLDS:
        return again()
    if not all(_is_open(x) or not isinstance(x, Tensor) for x in read):
        return _in_engine(builder, node, inputs)
    if builder.on_gpu and any(x is not None and not is_float(x.dtype) for x in inputs[:1]):
        return again()
    try:
        results = _in_engine(builder, node, inputs)
    except Unsupported:
        return again()
    for i, result in enumerate(results):
        if isinstance(result, Tensor) and not result.known:
            result.known = functools.partial(lambda i: np.asarray(again()[i]), i)
    return results


def _results(builder: Builder, node: Node, values: dict[str, Any]) -> Sequence[Any]:
    inputs = [values[name] if name else None for name in node.inputs]
    if node.op == "If":
        branch = node.attributes["then_branch" if _fixed(inputs[0]).item() else "else_branch"]
        values.update(branch.constants)
        for inner in branch.nodes:
            run_node(builder, inner, values)
        return [values[name] for name in branch.outputs]
    return (_with_open_inputs if any(map(_is_open, inputs)) else _by_rule)(builder, node, inputs)


def _placed(error: Error, message: str, node: Node | None) -> Error:
    """A refusal stays one, and knows the outermost node that it came from."""
    if not isinstance(error, Unsupported) or node is None:
        return Error(message)
    placed = Unsupported(message)
    placed.node = node
    return placed


def run_node(builder: Builder, node: Node, values: dict[str, Any]) -> None:
    """Add the node's outputs to `values`. The caller silences NumPy's warnings."""
    try:
        results = _results(builder, node, values)
        if node.op in ("If", "Split") and len(results) != len(node.outputs):
            raise Error(f"it has {len(node.outputs)} outputs for {len(results)} results")
    except Error as error:
        raise _placed(error, f"node {node.name} ({node.op}): {error}", node) from error
    except _MALFORMED as error:
        raise Error(f"node {node.name} ({node.op}) is malformed: {error}") from error
    for name, result in zip(node.outputs, results, strict=False):
        values[name] = np.asarray(result) if isinstance(result, np.generic) else result


def widens_weights(node: Node, constants: Mapping[str, Array]) -> bool:
    """The engine does that as it reads them, from half the memory."""
    if node.op != "Cast" or (x := constants.get(node.inputs[0])) is None:
        return False
    is_large = x.size >= _FEWEST_WEIGHTS and x.ndim <= MOST_AXES
    return is_large and x.dtype in kinds.OF_16_BITS and node.attributes["to"] == kinds.FLOAT32


def _widened(builder: Builder, node: Node, weights: Array) -> Tensor:
    builder.node = node
    wide = builder.apply("cast", weights, dtype="float32")
    wide.known = functools.partial(weights.astype, kinds.FLOAT32)
    return wide


def translate(
    model: Model,
    given: Sequence[Shape | Array],
    stays_open: Container[str] = (),
    *,
    may_loop: bool = False,
    on_gpu: bool = False,
) -> list[emit.Piece]:
    """`given` has each tensor's shape and each setting's values. The graph takes the tensors.

    The symbolic dimensions that `stays_open` names become the graph's own, with these examples.
    Without loops there is one piece.
    """
    builder = Builder(model.opset, patterns.recognise)
    builder.may_loop, builder.on_gpu = may_loop, on_gpu
    dimensions, names = builder.dimensions, emit.Names()
    own_name = functools.cache(names.add)
    values: dict[str, Any] = dict(model.body.constants)
    places: dict[int, str] = {}  # Of each dimension.
    try:
        for port, each in zip(model.inputs, given, strict=True):
            if not isinstance(each, tuple):
                values[port.name] = each
                continue
            shape = list(each)
            for axis, dim in enumerate(sizes.declared(port, len(each))):
                if isinstance(dim, str) and dim in stays_open:
                    shape[axis], number = dimensions.extent(own_name(dim), each[axis])
                    if number is not None:
                        places.setdefault(
                            number, f"input {port.name} has {each[axis]} on axis {axis}"
                        )
            try:
                values[port.name] = builder.input(port.name, tuple(shape), port.dtype)
            except Unsupported as error:
                reader = next((x for x in model.body.nodes if port.name in x.reads()), None)
                raise _placed(error, f"input {port.name}: {error}", reader) from error
        with np.errstate(all="ignore"):
            for node in model.body.nodes:
                dimensions.trace.take_latest()
                if widens_weights(node, model.body.constants):
                    values[node.outputs[0]] = _widened(builder, node, values[node.inputs[0]])
                else:
                    run_node(builder, node, values)
        ends = {
            name: builder.tensor(x)
            for name in model.body.outputs
            if isinstance(x := values[name], Extents)
        }
        return emit.pieces(builder, values | ends, model.body.outputs)
    except Error as error:
        used = [places[i] for i, is_used in enumerate(dimensions.trace.take_latest()) if is_used]
        cause = f", where {' and '.join(used)}" if used else ""
        refused = getattr(error, "node", None)
        remedy = support.REMEDY if refused and not on_gpu else ""
        raise _placed(error, f"{model.source}: {error}{cause}{remedy}", refused) from error
