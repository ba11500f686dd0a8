"""Which nodes of an ATen graph the engine runs, and why not the others."""

import operator
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from tailfuse.torch import gpu, strides
from tailfuse.torch.builder import Builder, Unsupported
from tailfuse.torch.rules import RULES, VIEWS

aten = torch.ops.aten
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
SIZE_QUERIES: dict[Any, Any] = {
    aten.sym_size.int: lambda x, dim: x.shape[dim],
    aten.sym_stride.int: lambda x, dim: x.layout.strides[dim],
    aten.sym_numel.default: lambda x: torch.Size(x.shape).numel(),
}


# What the dropouts that drop whole channels, and the alpha dropouts, become.
_DRAW_A_MASK = (
    aten.bernoulli.p,
    aten.bernoulli_.float,
    aten.new_empty.default,
    aten.empty_like.default,
    aten.empty.memory_format,
)


def _tensors(*nodes: fx.Node) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _example(number: Any) -> Any:
    """The value that a symbol has in the example call. Unlike int(), this adds no guard."""
    if not isinstance(number, _SYMBOLS):
        return number
    if number.node.hint is None:
        raise Unsupported("a size or a number depends on the data")
    return number.node.hint


def _check_tensor(tensor: torch.Tensor) -> None:
    if gpu.is_gpu(tensor.device):
        if why := gpu.why_unusable(tensor.device):
            raise Unsupported(why)
    elif tensor.device.type != "cpu":
        raise Unsupported(f"it runs on {tensor.device.type}, not on the CPU or CUDA")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Unsupported("a tensor is not dense")
    if tensor.dtype != torch.float32:
        raise Unsupported(f"it uses {tensor.dtype}, not float32")


def _operands(builder: Builder, node: fx.Node) -> Any:
    """The call's arguments at the example's sizes, with sources of `builder` as its tensors."""

    def operand(source: fx.Node) -> Any:
        value = source.meta.get("val")
        if source.op == "get_attr" and value is None:
            value = operator.attrgetter(str(source.target))(source.graph.owning_module)
        if not isinstance(value, torch.Tensor):
            return _example(value)
        _check_tensor(value)
        shape = tuple(map(_example, value.shape))
        return builder.source(strides.Layout(shape, strides.contiguous(shape)))

    return fx.map_arg((node.args, node.kwargs), operand)


def _try_rule(node: fx.Node) -> None:
    builder = Builder()
    args, kwargs = _operands(builder, node)
    for result in _tensors(node)[:1]:
        _check_tensor(result)
    if len({x.device for x in _tensors(node, *node.all_input_nodes)}) > 1:
        raise Unsupported("its tensors are on different devices")
    with _disable_current_modes():
        results = RULES[node.target](builder, *args, **kwargs)
    for user in node.users if isinstance(results, tuple) else ():
        if user.target is not operator.getitem or (user.users and results[user.args[1]] is None):
            raise Unsupported("its indices or saved statistics are used")


def why_unsupported(node: fx.Node) -> str | None:
    """Return None if the engine can run this call, at least at the example's sizes."""
    if node.target not in RULES:
        return "the engine has no such op"
    try:
        _try_rule(node)
    except Unsupported as refusal:
        return str(refusal)
    except RuntimeError as error:  # From a rank or a size past the engine's limits.
        return str(error)
    return None


def device_of(node: fx.Node) -> torch.device | None:
    return next((x.device for x in _tensors(node)), None)


def is_size_arithmetic(node: fx.Node) -> bool:
    return (
        node.op == "call_function"
        and isinstance(node.meta.get("val"), (*_SYMBOLS, int, float))
        and not _tensors(*node.all_input_nodes)
    )


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_fallback(node: fx.Node) -> bool:
    """Whether leaving this node to PyTorch leaves it real work."""
    if node.op != "call_function" or node.target is operator.getitem or node.target in VIEWS:
        return False
    if getattr(node.target, "is_view", False) or node.target in _DRAW_A_MASK or not _tensors(node):
        return False
    # Batch norm's step counter, and Python floats that Dynamo has made into tensors.
    inputs = _tensors(*node.all_input_nodes)
    return not inputs or any(x.dim() > 0 or x.dtype == torch.float32 for x in inputs)
