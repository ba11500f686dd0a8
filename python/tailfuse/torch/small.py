"""Which regions are too small to pay for a call into the engine."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tailfuse.torch.origins import LAYERS
from tailfuse.torch.support import is_fallback

# On a few elements, that call costs as much as three of eager's ops.
_MOST_OPS = 2
_MOST_ELEMENTS = 1024
# Eager itself is slow to start most of these.
_LAYERS = {*LAYERS, torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default}


def has_few_ops(graph: fx.Graph) -> bool:
    ops = [node.target for node in graph.nodes if is_fallback(node)]
    return len(ops) <= _MOST_OPS and _LAYERS.isdisjoint(ops)


def are_small(args: Sequence[Any]) -> bool:
    return all(x.numel() <= _MOST_ELEMENTS for x in args if isinstance(x, torch.Tensor))
