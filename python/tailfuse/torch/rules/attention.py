"""Attention, and the single ops that PyTorch's transformer layers become in eval mode."""

import math
from functools import partial
from typing import Any

import torch

from tailfuse.torch.builder import Builder, Unsupported, Value
from tailfuse.torch.rules.norms import normalised
from tailfuse.torch.rules.table import Results, aten, loose
from tailfuse.torch.rules.views import cut, transpose

_BY_KEY = 1  # The `mask_type` of a mask of [batch, keys].


@loose(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> Results:
    if dropout_p:
        raise Unsupported("it has dropout")
    scales = [] if scale is None else [scale]
    return b.apply("attention", q, k, v, attn_mask, scale=scales, causal=is_causal), None


@loose(aten._native_multi_head_attention.default)
def _multi_head(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    width: int,
    heads: int,
    in_weight: Value,
    in_bias: Value,
    out_weight: Value,
    out_bias: Value,
    mask: Value | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Results:
    """Spelled out, because here a row that is wholly masked gives NaN. The engine fuses it."""

    def project(i: int, x: Value) -> Value:
        own = (cut(b, each, 0, i * width, (i + 1) * width) for each in (in_weight, in_bias))
        by_head = b.reshape(b.apply("linear", x, *own), [*x.shape[:2], heads, width // heads])
        return b.permute(by_head, [0, 2, 1, 3])

    q, k, v = map(project, range(3), (query, key, value))
    scores = b.scale(b.apply("matmul", q, transpose(b, k, -2)), (width // heads) ** -0.5)
    if mask is not None:
        if len(mask.shape) == 2 and mask_type == _BY_KEY:
            mask = b.reshape(mask, [mask.shape[0], 1, 1, mask.shape[1]])
        scores = b.apply("where", b.cast(mask, torch.bool), -math.inf, scores)
    weights = b.apply("softmax", scores, axes=[-1])
    mixed = b.reshape(b.permute(b.apply("matmul", weights, v), [0, 2, 1, 3]), query.shape)
    y = b.apply("linear", mixed, out_weight, out_bias)
    if not need_weights:
        return y, None
    return y, b.apply("mean", weights, axes=[1]) if average_attn_weights else weights


@loose(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(b: Builder, x: Value, *rest: Any) -> Value:
    """Under the CPU's autocast, an input of 16 bits meets float32 weights."""
    use_gelu, norm_first, eps = rest[6:9]
    projections, wide, narrow = (
        [b.cast(each, x.dtype) for each in own] for own in (rest[2:6], rest[13:15], rest[15:17])
    )
    mask, mask_type = (*rest[17:], None, None)[:2]

    def attend(x: Value) -> Any:
        named: Any = {"mask": mask, "need_weights": False, "mask_type": mask_type}
        return _multi_head(b, x, x, x, *rest[:2], *projections, **named)[0]

    def feed_forward(x: Value) -> Value:
        hidden = b.apply("gelu" if use_gelu else "relu", b.apply("linear", x, *wide))
        return b.apply("linear", hidden, *narrow)

    for block, (weight, bias) in ((attend, rest[9:11]), (feed_forward, rest[11:13])):
        norm = partial(normalised, "layer_norm", b, weight=weight, bias=bias, axes=[-1], eps=eps)
        x = b.apply("add", block(norm(x)), x) if norm_first else norm(b.apply("add", block(x), x))
    return x
