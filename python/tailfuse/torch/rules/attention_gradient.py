"""Attention's gradient, as five products for one block of queries after another."""

import itertools
import math

from tailfuse.torch.rules.formula import Term
from tailfuse.torch.rules.reductions import safe_softmax
from tailfuse.torch.rules.views import cut, transpose

_SCORES_AT_ONCE = 1 << 22  # So that memory grows linearly with the length,
_LEAST_QUERIES = 128  # and each block has enough work for the keys that it reads.
_MOST_BLOCKS = 128


def _product(x: Term, y: Term) -> Term:
    return x.apply("matmul", y)


def _turned(x: Term) -> Term:
    return x.by(transpose, -2)


def of(
    g: Term,
    q: Term,
    k: Term,
    v: Term,
    out: Term,
    is_causal: bool,
    attn_mask: Term | None = None,
    scale: float | None = None,
) -> tuple[Term, Term, Term]:
    batch, heads, queries, depth = q.shape
    own_heads, keys = k.shape[1:3]
    scale = 1 / math.sqrt(depth) if scale is None else scale
    if own_heads != heads:
        by_group = [batch, own_heads, heads // own_heads, keys]
        k, v = (
            x.reshape([batch, own_heads, 1, keys, -1])
            .apply("broadcast", shape=[*by_group, x.shape[3]])
            .reshape([batch, heads, keys, -1])
            for x in (k, v)
        )
    mean = (g * out).reduce("sum", [3])
    wanted = batch * heads * queries * keys // _SCORES_AT_ONCE
    blocks = int(max(min(wanted, queries // _LEAST_QUERIES, _MOST_BLOCKS), 1))
    of_q: list[Term] = []
    of_k: list[Term] = []
    of_v: list[Term] = []
    before = 0  # The keys that earlier blocks have seen.
    for first, end in itertools.pairwise(queries * i // blocks for i in range(blocks + 1)):
        seen = min(end, keys) if is_causal else keys
        own_g, own_q, own_mean = (x.by(cut, 2, first, end) for x in (g, q, mean))
        own_k, own_v = (x.by(cut, 2, 0, seen) for x in (k, v))
        scores = _product(own_q, _turned(own_k)) * scale
        if (mask := attn_mask) is not None:
            mask = mask if mask.shape[-2] == 1 else mask.by(cut, -2, first, end)
            scores = scores + (mask if mask.shape[-1] == 1 else mask.by(cut, -1, 0, seen))
        if is_causal:
            rows = Term(g.b, g.b.arange(end - first, first)).reshape([-1, 1])
            scores = rows.less(g.b.arange(seen)).pick(-math.inf, scores)
        weights = scores.by(safe_softmax, -1)
        of_scores = _product(own_g, _turned(own_v)).sub_mul(own_mean, scale) * weights
        of_q.append(_product(of_scores, own_k))
        for sums, left, right in (of_k, of_scores, own_q), (of_v, weights, own_g):
            part = _product(_turned(left), right)
            if sums:
                part = part + sums.pop().apply("pad", after=[seen - before, 0])
            sums.append(part)
        before = seen

    def of_keys(total: Term) -> Term:
        total = total.apply("pad", after=[keys - seen, 0])
        return (
            total if own_heads == heads else total.reshape([*by_group, -1]).apply("sum", axes=[2])
        )

    return of_q[0].apply("concat", *of_q[1:], axes=[2]), of_keys(of_k[0]), of_keys(of_v[0])
