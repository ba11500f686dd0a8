"""A graph as the PyTorch module that a user would have written."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, fx, nn

from tailfuse import _core, _tensors
from tailfuse.bench.float_types import FLOATS

# Any other pointwise op is PyTorch's function of the same name.
_POINTWISE: dict[str, Callable[..., Any]] = {
    "copy": torch.clone,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "floor_divide": operator.floordiv,
    "trunc_divide": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "remainder": operator.mod,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "minimum": lambda x, y: (
        torch.clamp(y, max=x) if isinstance(x, float | int) else torch.clamp(x, max=y)
    ),
    "maximum": lambda x, y: (
        torch.clamp(y, min=x) if isinstance(x, float | int) else torch.clamp(x, min=y)
    ),
    "threshold": lambda x, limit, value: torch.where(x <= limit, value, x),
    "leaky_relu": lambda x, slope: (
        F.leaky_relu(x, slope) if isinstance(slope, float) else torch.where(x > 0, x, x * slope)
    ),
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": torch.sum,
    "prod": lambda x, axes, keepdim: functools.reduce(
        lambda y, axis: y.prod(axis, keepdim), sorted(axes, reverse=True), x
    ),
    "argmax": lambda x, axes, keepdim: x.argmax(axes[0], keepdim),
    "argmin": lambda x, axes, keepdim: x.argmin(axes[0], keepdim),
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "logsumexp": torch.logsumexp,
    "variance": lambda x, axes, keepdim: torch.var(x, axes, keepdim=keepdim, correction=0),
}


def _over_trailing_axes(node: _core.Node, x: Any, apply: Callable[[Any], Any]) -> Any:
    """Apply something that PyTorch only does over the last axes."""
    rank, axes = len(node.shape), node.attributes.axes
    trailing = list(range(rank - len(axes), rank))
    return (
        apply(x) if axes == trailing else apply(x.movedim(axes, trailing)).movedim(trailing, axes)
    )


def _softmax(node: _core.Node, x: Any) -> Any:
    softmax, axes = getattr(torch, node.op), node.attributes.axes
    if len(axes) == 1:
        return softmax(x, axes[0])
    return _over_trailing_axes(node, x, lambda y: softmax(y.flatten(-len(axes)), -1).view_as(y))


def _pool(node: _core.Node, x: Any) -> Any:
    at = node.attributes
    rank = len(at.window or at.shape)
    pool = getattr(F, f"{node.op}{rank}d")
    extra = len(node.shape) - rank - 2  # PyTorch takes at most two axes before the pooled ones.
    x = x.flatten(0, extra) if extra > 0 else x
    if node.op.startswith("adaptive"):
        y = pool(x, at.shape)
    elif node.op == "max_pool":
        y = pool(x, at.window, at.stride, at.padding, at.dilation, ceil_mode=at.ceil_mode)
    else:
        y = pool(x, at.window, at.stride, at.padding, at.ceil_mode, at.count_include_pad)
    return y.reshape(node.shape) if extra > 0 else y


def _slice(at: _core.Attributes, x: Any) -> Any:
    for axis, (start, count, stride) in enumerate(zip(at.start, at.shape, at.stride, strict=True)):
        lowest = min(start, start + (count - 1) * stride) if count > 0 else 0
        x = x[(*[slice(None)] * axis, slice(lowest, lowest + count * abs(stride), abs(stride)))]
        x = x.flip(axis) if stride < 0 else x
    return x


def _gather(node: _core.Node, x: Any) -> Any:
    at = node.attributes
    widths = [n for pair in zip(at.before[::-1], at.after[::-1], strict=True) for n in pair]
    if node.op == "pad":
        return F.pad(x, widths, value=at.fill)
    # PyTorch takes a batch, channels and up to three axes that change.
    rank = len(at.before or at.shape)
    plain = len(node.shape) == rank + 2
    x = x if plain else x.flatten(0, -rank - 1).unsqueeze(0)
    if node.op == "upsample":
        y = F.interpolate(x, at.shape)
    elif node.op.startswith("upsample"):
        names = {
            "upsample_linear": ["linear1d", "bilinear2d", "trilinear3d"],
            "upsample_cubic": ["", "bicubic2d", ""],
        }
        if not (name := names[node.op][rank - 1]):
            raise _core.Error(f"PyTorch has no cubic interpolation of {rank} axes")
        y = getattr(torch.ops.aten, f"upsample_{name}").default(
            x, at.shape, at.align_corners, *at.scale
        )
    else:
        y = F.pad(x, widths, node.op.removesuffix("_pad"))
    return y if plain else y.reshape(node.shape)


def _attention(
    node: _core.Node, forms: Sequence[_core.Node], q: Any, k: Any, v: Any, mask: Any = None
) -> Any:
    at = node.attributes
    is_plainly_causal = at.causal and mask is None and at.diagonal == [0]
    if mask is not None:
        mask = mask.reshape([1] * (len(node.shape) - len(forms[3].shape)) + forms[3].shape)
    if at.causal and not is_plainly_causal:
        seen = q.new_ones(node.shape[-2], forms[1].shape[-2], dtype=torch.bool).tril(at.diagonal[0])
        if mask is not None:
            seen = mask & seen if forms[3].dtype == "bool" else mask.where(seen, -torch.inf)
        mask = seen
    shares_heads = any(x.shape[-3:-2] != node.shape[-3:-2] for x in forms[1:3])
    named: Any = {"is_causal": is_plainly_causal, "scale": (*at.scale, None)[0]}
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=shares_heads, **named)


def _call(node: _core.Node, x: Any, *rest: Any) -> Any:
    op, at = node.op, node.attributes
    weight, bias = (*rest, None, None)[:2]
    match op:
        case "conv" | "conv_transpose":
            named: dict[str, Any] = {"output_padding": at.output_padding} if op != "conv" else {}
            convolve = getattr(F, f"{op}{len(at.stride)}d")
            return convolve(
                x,
                *rest,
                stride=at.stride,
                padding=at.padding,
                dilation=at.dilation,
                groups=at.groups,
                **named,
            )
        case "max_pool" | "avg_pool" | "adaptive_avg_pool" | "adaptive_max_pool":
            return _pool(node, x)
        case "reshape":
            return x.reshape(node.shape)
        case "broadcast":
            return x.expand(node.shape)
        case "slice":
            return _slice(at, x)
        case "concat":
            return torch.cat([x, *rest], at.axes[0])
        case "pad" | "reflect_pad" | "replicate_pad" | "circular_pad":
            return _gather(node, x)
        case "upsample" | "upsample_linear" | "upsample_cubic":
            return _gather(node, x)
        case "cast":
            return x  # `to_module` gives each result its type.
        case "embedding":
            return F.embedding(rest[0], x)
        case "index_select" | "gather":
            return getattr(x, op)(at.axes[0], rest[0].long())
        case "index":
            return x[(*[slice(None)] * at.axes[0], *rest)]
        case "index_put":
            places = [*[None] * at.axes[0], *rest[1:]]
            return torch.ops.aten.index_put.default(x, places, weight, at.accumulate)
        case "cumsum" | "cumprod":
            return getattr(x, op)(at.axes[0])
        case "triu" | "tril":
            return getattr(x, op)(at.diagonal[0])
        case "flip":
            return x.flip(at.axes)
        case "roll":
            return x.roll(at.shift, at.axes)
        case "permute":
            return x.permute(at.axes)
        case "softmax" | "log_softmax":
            return _softmax(node, x)
        case "layer_norm":
            shape = [node.shape[axis] for axis in at.axes]
            return _over_trailing_axes(
                node, x, lambda y: F.layer_norm(y, shape, weight, bias, at.eps)
            )
        case "group_norm":
            return F.group_norm(x, at.groups, weight, bias, at.eps)
        case "instance_norm":
            return F.instance_norm(x, weight=weight, bias=bias, eps=at.eps)
        case "batch_norm":
            return F.batch_norm(x, None, None, weight, bias, training=True, eps=at.eps)
    if op in _REDUCTIONS:
        return _REDUCTIONS[op](x, at.axes, at.keepdim)
    if function := _POINTWISE.get(op) or getattr(F, op, None) or getattr(torch, op, None):
        return function(x, *rest)
    raise _core.Error(f"PyTorch has no function named {op}, and {__name__} spells none")


def _made(node: _core.Node, anchor: Any, dtype: torch.dtype) -> Any:
    """A tensor from numbers, on the device of `anchor`."""
    at = node.attributes
    if node.op == "full":
        return anchor.new_full(node.shape, at.fill, dtype=dtype)
    indices = anchor.tracer.create_proxy(
        "call_function", torch.arange, (node.shape[0],), {"device": anchor.device}
    )
    return indices * at.stride[0] + at.start[0]


def _typed_call(
    node: _core.Node, forms: Sequence[_core.Node], operands: Sequence[Any], dtype: torch.dtype
) -> Any:
    """`forms` are the operands' nodes."""
    if node.op == "attention":
        return _attention(node, forms, *operands)
    types = [x.dtype for x in forms if x.op != "constant"]
    if all(each in FLOATS for each in types) and node.op != "cast":
        return _call(node, *operands)
    if node.op == "where":
        condition, *choices = operands
        tensors = (
            condition.new_full((), x, dtype=dtype) if isinstance(x, float) else x for x in choices
        )
        return torch.where(condition, *tensors)
    if node.op.startswith("arg") and types[0] == "bool":
        operands = [operands[0].byte()]
    return _call(node, *(int(x) if isinstance(x, float) else x for x in operands)).to(dtype)


def to_tensor(array: NDArray[Any]) -> Tensor:
    """It shares the array's memory."""
    if _tensors.is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_module(graph: _core.Graph, arrays: Sequence[NDArray[Any]]) -> tuple[nn.Module, list[Tensor]]:
    """Return a module that holds the graph's params, and the inputs to call it with."""
    tensors = iter(map(to_tensor, arrays))
    floats = torch.float64 if any(x.dtype == np.float64 for x in arrays) else torch.float32
    traced = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(traced)
    params: dict[str, Tensor] = {}
    inputs: list[Tensor] = []
    values: dict[int, Any] = {}
    nodes = graph.nodes()
    for i, node in enumerate(nodes):
        if node.op == "input":
            inputs.append(next(tensors))
            values[i] = fx.Proxy(traced.placeholder(f"input{i}"), tracer)
        elif node.op == "param":
            params[f"param{i}"] = nn.Parameter(next(tensors), requires_grad=False)
            values[i] = fx.Proxy(traced.get_attr(f"param{i}"), tracer)
    if not values:
        raise _core.Error("a graph without inputs or params has no twin in PyTorch")
    for i, node in enumerate(nodes):
        dtype = floats if node.dtype == "float32" else getattr(torch, node.dtype)
        if node.op == "constant":
            values[i] = node.value
        elif node.operands:
            forms, operands = ([each[x] for x in node.operands] for each in (nodes, values))
            values[i] = _typed_call(node, forms, operands, dtype)
        elif i not in values:
            values[i] = _made(node, next(iter(values.values())), dtype)
    traced.output(tuple(values[i].node for i in graph.output_ids()))
    return fx.GraphModule(params, traced).eval(), inputs
