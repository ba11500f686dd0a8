"""Which arguments of a region `freeze` covers, and what is kept for them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.utils.dlpack import to_dlpack

from tailfuse import _core

STATISTIC = "tailfuse_statistic"


def mark_statistics(graph: fx.Graph) -> None:
    """Mark the model's own vectors that the graph only reads, such as a running mean.

    The engine may fold those into the weights, because it compares vectors on each call.
    """
    traced = torch._guards.TracingContext.get().fw_metadata
    placeholders = graph.find_nodes(op="placeholder")
    if traced is None or len(traced.input_info) != len(placeholders):
        return
    for i in traced.static_input_indices:
        value = placeholders[i].meta.get("val")
        if (
            isinstance(value, torch.Tensor)
            and value.dim() == 1
            and not traced.input_info[i].mutates_data
        ):
            placeholders[i].meta[STATISTIC] = True


def frozen_positions(graph: fx.Graph, args: Sequence[Any]) -> list[int]:
    """Only parameters are promised not to change: a weight may also be an activation."""
    pairs = enumerate(zip(graph.find_nodes(op="placeholder"), args, strict=True))
    return [i for i, (node, x) in pairs if isinstance(x, nn.Parameter) or node.meta[STATISTIC]]


def layout_key(args: Sequence[Any]) -> tuple[object, ...]:
    return tuple((x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in args)


class Weights:
    """One model's frozen tensors, looked at once: a network has hundreds."""

    def __init__(self, args: Sequence[Any], frozen: Sequence[int], *, on_cpu: bool) -> None:
        self.cache = _core.WeightCache()
        self.key = repr(layout_key([args[i] for i in frozen]))  # A string remembers its hash.
        self.held = _core.HeldInputs()
        chosen = set(frozen)
        tensors = [i for i, x in enumerate(args) if isinstance(x, torch.Tensor)]
        for position, i in enumerate(tensors):
            if on_cpu and i in chosen:
                # A detached view does not keep the tensor itself alive.
                self.held.hold(position, to_dlpack(args[i].detach().resolve_neg()))
