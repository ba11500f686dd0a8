"""Which values of a forward pass cost less to save than to compute again."""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from tailfuse.torch import gpu, strides
from tailfuse.torch.passes import (
    Passes,
    elements,
    is_number,
    is_tensor,
    is_view,
    producer,
    size_in_bytes,
)

aten = torch.ops.aten

# Sums of so many terms take about as long as writing their result and reading it back.
_CHEAP_TERMS = 128
# Saving a value pays if that spares reading so many times its size. The first holds where the
# forward pass writes it anyway, and what it comes from then need not be saved.
_FEW_READS, _MANY_READS = 1.5, 2.5
# Their gradients compare the result with the input, so it is best to compute both again.
_EXTREMES = {aten.amax.default, aten.amin.default, aten.max.default, aten.min.default}
_BATCH_NORMS = {
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
}
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_PRODUCTS = {
    **dict.fromkeys([aten.mm.default, aten.bmm.default, aten.mv.default], 0),
    **dict.fromkeys([aten.addmm.default, aten.baddbmm.default, aten.addmv.default], 1),
}
CONTRACTIONS = {aten.convolution.default, _ATTENTION, *_PRODUCTS}


def _shape(node: Any) -> tuple[int, ...]:
    return strides.example_layout(node.meta["val"]).shape


def _terms(call: Any) -> float:
    """Of each sum in a contraction."""
    if call.target is _ATTENTION:
        return math.inf
    if call.target in _PRODUCTS:
        return _shape(call.args[_PRODUCTS[call.target]])[-1]
    terms = elements(call.args[1]) / max(_shape(call)[1], 1)
    return terms / math.prod(map(strides.example, call.args[3])) if call.args[6] else terms


def _readers(node: fx.Node, passes: Passes) -> list[fx.Node]:
    """In the forward pass, through any views."""
    found: list[fx.Node] = []
    for user in node.users:
        if user in passes.forward and not is_number(user):
            found += _readers(user, passes) if is_view(user) else [user]
    return found


def _is_map(node: fx.Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise and len(node.all_input_nodes) == 1


def _is_fused_away(node: fx.Node, passes: Passes) -> bool:
    """Whether nothing of its size has to wait in memory for a later stage."""
    seen, pending = {node}, [node]
    while pending:
        for user in _readers(pending.pop(), passes):
            if user.target in CONTRACTIONS or user.target in _BATCH_NORMS:
                return False
            is_smaller = is_tensor(user) and elements(user) < elements(node)
            if user not in seen and not is_smaller:
                seen.add(user)
                pending.append(user)
    return True


def worth_saving(
    passes: Passes, saved: Collection[fx.Node], may_change: Callable[[fx.Node], bool]
) -> dict[fx.Node, float]:
    """Each with the work that it spares for an element, in terms of a sum."""
    gains: dict[fx.Node, float] = {}
    reads: dict[fx.Node, set[fx.Node]] = {}  # The values from which each would be computed.
    for node in filter(passes.forward.__contains__, passes.graph.nodes):
        call = producer(node)
        is_contraction = call.target in CONTRACTIONS
        sources = set[fx.Node]().union(*(reads.get(x, ()) for x in node.all_input_nodes))
        reads[node] = {node} if node in saved or is_contraction else sources
        if node in saved or not passes.can_save(node) or call not in passes.in_engine:
            continue
        if may_change(node) or passes.is_checkpointed(node) or call.target in _EXTREMES:
            continue
        on_gpu = gpu.is_gpu(node.meta["val"].device)
        if is_contraction:
            if on_gpu or _terms(call) > _CHEAP_TERMS or not _is_fused_away(node, passes):
                gains[node] = _terms(call)
            continue
        readers = _readers(node, passes)
        if node not in passes.saved_by_eager and len(readers) == 1 and _is_map(readers[0]):
            continue  # Its result is the better one to save.
        feeds = any(user.target in CONTRACTIONS for user in readers)
        is_stored = feeds or len(readers) > 1 or node in passes.results
        ratio = sum(map(size_in_bytes, sources)) / max(size_in_bytes(node), 1)
        replaces = is_stored and any(
            elements(x) >= elements(node) for x in sources - passes.saved_by_eager
        )
        if ratio > (_FEW_READS if replaces else _MANY_READS) or (on_gpu and feeds):
            gains[node], reads[node] = ratio * _CHEAP_TERMS / 2, {node}
    return gains
