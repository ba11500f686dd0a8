"""Ops that take the place of PyTorch's in a joint graph, so that a forward pass need save less.

The engine has a rule for each. Their bodies run where a region is left to PyTorch.
"""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def normalise(
    x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None, kind: str
) -> Tensor:
    """The result of a "batch", "group" or "layer" norm, from its statistics."""

    def spread(values: Tensor) -> Tensor:
        if kind == "layer":
            return values
        values = values.repeat_interleave(x.shape[1] // values.shape[-1], -1)
        return values.reshape(*values.shape, *[1] * (x.dim() - 2))

    y = (x.float() - spread(mean)) * spread(rstd)
    y = y if weight is None else y * spread(weight)
    return (y if bias is None else y + spread(bias)).to(x.dtype)


def max_pool_gradient(gradient: Tensor, x: Tensor, rank: int, *geometry: Any) -> Any:
    """It finds the indices again."""
    pool = f"max_pool{rank}d_with_indices"
    _, indices = getattr(aten, pool)(x, *geometry)
    return getattr(aten, f"{pool}_backward")(gradient, x, *geometry, indices)


def attention_gradient(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, is_causal: bool, **named: Any
) -> Any:
    """It finds each row's logsumexp again."""
    _, sums = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0, is_causal, **named)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(gradient, q, k, v, out, sums, 0, is_causal, **named)
