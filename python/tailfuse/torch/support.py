"""Which nodes of an ATen graph the engine runs, and why not the others."""

import math
import operator
from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from tailfuse.torch import dtypes, gpu, strides
from tailfuse.torch.builder import Builder, Form, Unsupported, Value, type_name
from tailfuse.torch.rules import FILLS, RULES, VIEWS, WIDE

aten = torch.ops.aten
SIZE_QUERIES: dict[Any, Any] = {
    aten.sym_size.int: lambda x, dim: x.shape[dim],
    aten.sym_stride.int: lambda x, dim: x.layout.strides[dim],
    aten.sym_numel.default: lambda x: math.prod(x.shape),
}
# Their results share their input's memory, although their schemas do not say so.
ALIASING = (
    aten._unsafe_view.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
)

# What the dropouts that drop whole channels, and the alpha dropouts, become.
_DRAW_A_MASK = (
    aten.bernoulli.p,
    aten.new_empty.default,
    aten.empty_like.default,
    aten.empty.memory_format,
)


def snapshot(x: torch.Tensor) -> torch.Tensor:
    """A copy for the backward pass, which is left to PyTorch and counts as no fallback."""
    return x.clone()


def _tensors(*nodes: fx.Node) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _check_tensor(tensor: torch.Tensor) -> None:
    if gpu.is_gpu(tensor.device):
        if why := gpu.why_unusable(tensor.device):
            raise Unsupported(why)
    elif tensor.device.type != "cpu":
        raise Unsupported(f"it runs on {tensor.device.type}, not on the CPU or CUDA")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Unsupported("a tensor is not dense")
    type_name(tensor.dtype)


def _check_result(made: Value, traced: torch.Tensor) -> None:
    if not strides.has_example(traced):
        raise Unsupported("a size depends on the data")
    if (made.dtype, made.shape) != (traced.dtype, strides.example_layout(traced).shape):
        raise Unsupported("the engine's result would have another type or shape")


def apply_rule(op: Any, args: Any, kwargs: Any) -> Any:
    """The rule's results for traced arguments, at the example's sizes and strides."""
    if op not in RULES:
        raise Unsupported("the engine has no such op")
    places = [getattr(x, "device", x) for x in pytree.tree_leaves((args, kwargs))]
    builder = Builder(on_gpu=any(gpu.is_gpu(x) for x in places if isinstance(x, torch.device)))

    def operand(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            _check_tensor(x)
        if not strides.has_example(x):
            raise Unsupported("a size or a number depends on the data")
        if isinstance(x, torch.Tensor):
            return builder.source(Form(strides.example_layout(x), x.dtype))
        return strides.example(x)

    try:
        args, kwargs = pytree.tree_map(operand, (args, kwargs))
        with _disable_current_modes():
            return RULES[op](builder, *args, **kwargs)
    except RuntimeError as error:  # From a rank or a size past the engine's limits.
        raise Unsupported(str(error)) from error


def _traced(node: fx.Node) -> Any:
    if node.op == "get_attr" and node.meta.get("val") is None:
        return operator.attrgetter(str(node.target))(node.graph.owning_module)
    return node.meta.get("val")


def why_unsupported(node: fx.Node, among: Container[fx.Node] | None = None) -> str | None:
    """Return None if the engine can run this call, at least at the example's sizes.

    If `among` is given, the results outside it count as unused.
    """
    if node.target not in RULES:
        return "the engine has no such op"
    try:
        results = apply_rule(node.target, *fx.map_arg((node.args, node.kwargs), _traced))
        pairs = zip(pytree.tree_leaves(results), pytree.tree_leaves(_traced(node)), strict=False)
        for made, traced in [pair for pair in pairs if all(x is not None for x in pair)][:1]:
            _check_tensor(traced)
            _check_result(
                replace(made, dtype=traced.dtype) if node.target in WIDE else made, traced
            )
    except Unsupported as refusal:
        return str(refusal)
    if len({x.device for x in _tensors(node, *node.all_input_nodes)}) > 1:
        return "its tensors are on different devices"
    for user in node.users if isinstance(results, tuple) else ():
        used = user.users if among is None else user in among
        if user.target is not operator.getitem or (used and results[user.args[1]] is None):
            return "its indices or saved statistics are used"
    return None


def device_of(node: fx.Node) -> torch.device | None:
    return next((x.device for x in _tensors(node)), None)


def is_size_arithmetic(node: fx.Node) -> bool:
    return (
        node.op == "call_function"
        and isinstance(node.meta.get("val"), (*strides.SYMBOLS, int, float))
        and not _tensors(*node.all_input_nodes)
    )


def is_aten(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload) and op.namespace == "aten"


def is_custom(op: Any) -> bool:
    """Whether it runs code of the user's."""
    kinds = torch._ops.OpOverload, torch._ops.HigherOrderOperator
    return isinstance(op, kinds) and op.namespace not in ("aten", "prims")


def depends_on_data(op: Any) -> bool:
    """Whether a size or a number that it returns does."""
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags


def is_random(node: fx.Node) -> bool:
    op: Any = node.target
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    names = [argument.name for argument in op._schema.arguments]
    given: dict[str, Any] = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return "dropout_p" not in names or given.get("dropout_p", 0) != 0  # Attention may not draw.


def writes(node: fx.Node) -> bool:
    """A graph ends with these, which store the new values of the inputs that it changes."""
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_fallback(node: fx.Node) -> bool:
    """Whether leaving this node to PyTorch leaves it real work."""
    if node.op != "call_function" or node.target is operator.getitem or node.target in VIEWS:
        return False
    if getattr(node.target, "is_view", False) or node.target in _DRAW_A_MASK or not _tensors(node):
        return False
    if node.target is snapshot or node.target in FILLS or writes(node):
        return False
    # Batch norm's step counter, and Python floats that Dynamo has made into tensors.
    inputs = _tensors(*node.all_input_nodes)
    return not inputs or any(x.dim() > 0 or x.dtype in dtypes.FLOATS for x in inputs)
