"""A graph as the PyTorch module that a user would have written."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, fx, nn

from tailfuse import _core

# Any other pointwise op is PyTorch's function of the same name.
_POINTWISE: dict[str, Callable[..., Any]] = {
    "copy": torch.clone,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "minimum": lambda x, y: (
        torch.clamp(y, max=x) if isinstance(x, float) else torch.clamp(x, max=y)
    ),
    "maximum": lambda x, y: (
        torch.clamp(y, min=x) if isinstance(x, float) else torch.clamp(x, min=y)
    ),
    "threshold": lambda x, limit, value: torch.where(x <= limit, value, x),
    "leaky_relu": lambda x, slope: (
        F.leaky_relu(x, slope) if isinstance(slope, float) else torch.where(x > 0, x, x * slope)
    ),
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": torch.sum,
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
    else:
        y = F.pad(x, widths, node.op.removesuffix("_pad"))
    return y if plain else y.reshape(node.shape)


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
        case "pad" | "reflect_pad" | "replicate_pad" | "circular_pad" | "upsample":
            return _gather(node, x)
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


def to_module(
    graph: _core.Graph, arrays: Sequence[NDArray[np.floating]]
) -> tuple[nn.Module, list[Tensor]]:
    """Return a module that holds the graph's params, and the inputs to call it with."""
    tensors = iter(map(torch.from_numpy, arrays))
    traced = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(traced)
    params: dict[str, Tensor] = {}
    inputs: list[Tensor] = []
    values: list[Any] = []
    for i, node in enumerate(graph.nodes()):
        if node.op == "constant":
            values.append(node.value)
        elif node.op == "input":
            inputs.append(next(tensors))
            values.append(fx.Proxy(traced.placeholder(f"input{i}"), tracer))
        elif node.op == "param":
            params[f"param{i}"] = nn.Parameter(next(tensors), requires_grad=False)
            values.append(fx.Proxy(traced.get_attr(f"param{i}"), tracer))
        else:
            values.append(_call(node, *(values[operand] for operand in node.operands)))
    traced.output(tuple(values[i].node for i in graph.output_ids()))
    return fx.GraphModule(params, traced).eval(), inputs
