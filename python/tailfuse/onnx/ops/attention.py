"""Attention and rotary embeddings."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from tailfuse._core import Error
from tailfuse.frontend.sizes import Span
from tailfuse.onnx import kinds, views
from tailfuse.onnx.builder import Builder, Value
from tailfuse.onnx.ops.contractions import matmul
from tailfuse.onnx.ops.reductions import reduce
from tailfuse.onnx.ops.table import rule

_HEADS_FIRST = (0, 2, 1, 3)


def _with_heads(b: Builder, x: Value, heads: int | None) -> Value:
    """As [batch, heads, length, features]."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads or heads < 0 or x.shape[2] % heads:
        raise Error(f"shape {list(x.shape)} cannot be split into {heads} heads")
    return b.permute(b.reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), _HEADS_FIRST)


def _without_heads(b: Builder, x: Value) -> Value:
    batch, heads, length, features = x.shape
    return b.reshape(b.permute(x, _HEADS_FIRST), [batch, length, heads * features])


def _for_each_query_head(b: Builder, x: Value, heads: int) -> Value:
    batch, own, *rest = x.shape
    if own == heads:
        return x
    spread = views.broadcast(
        b, b.reshape(x, [batch, own, 1, *rest]), [batch, own, heads // own, *rest]
    )
    return b.reshape(spread, [batch, heads, *rest])


def _visible(
    b: Builder, queries: int, keys: int, past: int, lengths: Value | None, reach: tuple[int, int]
) -> list[Value]:
    """What a query and a key must meet. It sees so far to its left and right, or with -1, all."""
    if lengths is None and max(reach) < 0:
        return []
    conditions: list[Value] = []
    key, query = views.positions(b, keys), views.positions(b, queries, 1)
    if lengths is None:
        offset = views.size_as_data(b, past)
    else:
        lengths = b.reshape(lengths, [lengths.size, 1, 1, 1])
        conditions.append(b.map("less", key, lengths))
        offset = b.map("sub", lengths, views.size_as_data(b, queries))
    query = b.map("add", query, offset)
    if reach[0] >= 0:
        conditions.append(b.map("greater_equal", key, b.map("sub", query, reach[0])))
    if reach[1] >= 0:
        conditions.append(b.map("less_equal", key, b.map("add", query, reach[1])))
    return conditions


def _mask(b: Builder, given: Value | None, keys: int, conditions: list[Value]) -> Value | None:
    if given is not None and given.ndim and given.shape[-1] < keys:
        hidden = 0 if given.dtype == bool else -math.inf
        given = views.pad(b, given, [0], [keys - given.shape[-1]], fill=hidden)
    if given is not None and given.dtype == bool:
        conditions, given = [given, *conditions], None
    added = given if given is None or given.dtype in kinds.FLOATS else b.cast(given, kinds.FLOAT32)
    if not conditions:
        return added
    allowed = functools.reduce(functools.partial(b.map, "bitwise_and"), conditions)
    return allowed if added is None else b.map("where", allowed, added, -math.inf)


def _spelled_out(
    b: Builder,
    operands: Sequence[Value],
    mask: Value | None,
    scale: float,
    softcap: float,
    softmax_type: kinds.DType,
) -> list[Value]:
    """The result, and the scores after each step. The engine fuses it unless those are read."""
    q, k, v = (_for_each_query_head(b, x, operands[0].shape[1]) for x in operands)
    raw = capped = b.scale(matmul(b, q, views.swap_last(b, k)), scale)
    if softcap > 0:
        capped = b.scale(b.map("tanh", b.map("div", raw, softcap)), softcap)
    if mask is not None and mask.dtype == bool:
        mask = b.map("where", mask, np.zeros((), q.dtype), -math.inf)
    weights = biased = capped if mask is None else b.map("add", capped, b.cast(mask, q.dtype))
    if 0 not in biased.shape:
        weights = b.cast(b.apply("softmax", b.cast(biased, softmax_type), axes=[-1]), q.dtype)
    y = matmul(b, weights, v)
    if mask is not None:
        sees_nothing = b.map("equal", reduce(b, "max", mask, [-1][: mask.ndim]), -math.inf)
        y, weights = (b.map("where", sees_nothing, 0, x) for x in (y, weights))
    return [y, raw, capped, biased, weights]


@rule("Attention", outputs=4, gives=[None, None, 2])
def attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> list[Value]:
    is_flat, past = q.ndim == 3, 0
    q, k, v = map(functools.partial(_with_heads, b), (q, k, v), (q_num_heads, *[kv_num_heads] * 2))
    if (past_key is None) != (past_value is None) or not 0 <= qk_matmul_output_mode <= 3:
        raise Error("it needs both past states or neither, and an output mode from 0 to 3")
    if past_key is not None and past_value is not None:
        past = past_key.shape[2]
        k, v = views.concat(b, [past_key, k], 2), views.concat(b, [past_value, v], 2)
    scale = float(max(int(q.shape[3]), 1) ** -0.5 if scale is None else scale)
    shows_scores = any(b.node.outputs[3:])
    operands = [x if q.dtype == v.dtype else b.widened(x) for x in (q, k, v)]
    softmax_type = kinds.dtype(softmax_precision)
    if softmax_type not in kinds.OF_16_BITS:  # The engine's float32 serves for any wider type.
        softmax_type = operands[0].dtype
    is_plain = not (shows_scores or softcap > 0 or b.on_gpu or 0 in (*q.shape, *k.shape, *v.shape))
    is_plain = is_plain and softmax_type == operands[0].dtype
    right = 0 if is_causal else right_window_size
    has_diagonal = is_plain and lengths is None and right >= 0
    reach = left_window_size, -1 if has_diagonal else right
    mask = _mask(b, mask, k.shape[2], _visible(b, q.shape[2], k.shape[2], past, lengths, reach))
    if is_plain:
        causality = {"causal": True, "diagonal": [past + right]} if has_diagonal else {}
        steps: list[Value] = [b.apply("attention", *operands, mask, scale=[scale], **causality)]
    else:
        steps = _spelled_out(b, operands, mask, scale, softcap, softmax_type)
    steps = [b.cast(x, q.dtype) for x in steps]
    scores = [steps[1 + qk_matmul_output_mode]] if shows_scores else []
    return [_without_heads(b, steps[0]) if is_flat else steps[0], k, v, *scores]


@rule("RotaryEmbedding")
def rotary_embedding(
    b: Builder,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = _with_heads(b, x, num_heads)
    *outer, features = heads.shape
    turned = rotary_embedding_dim or features
    half = turned // 2
    if turned % 2 or turned > features or cos.shape[-1:] != (half,) or sin.shape != cos.shape:
        raise Error(
            f"caches of shape {list(cos.shape)} cannot turn {turned} of {features} features"
        )
    if positions is not None:
        cos, sin = (b.apply("index", table, positions, axes=[0]) for table in (cos, sin))
    cos, sin = (b.reshape(t, [*t.shape[:-2], 1, *t.shape[-2:]]) for t in (cos, sin))
    spans = (
        (Span(0, half, 2), Span(1, half, 2)) if interleaved else (Span(0, half), Span(half, half))
    )
    first, second = (views.select(b, heads, {3: span}) for span in spans)
    pair: list[Value] = [
        b.map("sub", b.map("mul", first, cos), b.map("mul", second, sin)),
        b.map("add", b.map("mul", first, sin), b.map("mul", second, cos)),
    ]
    if interleaved:
        woven = views.concat(b, [b.reshape(part, [*outer, half, 1]) for part in pair], 4)
        pair = [b.reshape(woven, [*outer, turned])]
    rest = views.select(b, heads, {3: Span(turned, features - turned)})
    y = views.concat(b, [*pair, rest], 3)
    return _without_heads(b, y) if x.ndim == 3 else y
