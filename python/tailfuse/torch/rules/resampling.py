"""The gradients of average pools and of interpolation.

Along each axis such an op is a matrix, which it gives when it is applied to the identity. The
gradient is a product with that. Where whole blocks become one value or come from one, a pool and an
upsampling are each other's gradients instead.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tailfuse.frontend import recipes
from tailfuse.torch.builder import Unsupported
from tailfuse.torch.rules.formula import Term
from tailfuse.torch.rules.table import RULES, aten

RESIZES = [
    *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
    *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
]
_LONGEST_AXIS = 512  # The product's work for each element grows with it.
_MANY_CHANNELS = 8  # The engine keeps so many innermost.


def _transposed(g: Term, extents: Sequence[int], along: Callable[[Term, int], Term]) -> Term:
    """`along` applies the op's part for one of the last axes, to the last of [1, rows, extent]."""
    if any(extent > _LONGEST_AXIS for extent in extents):
        raise Unsupported(f"an axis is longer than {_LONGEST_AXIS}")
    rank = len(g.shape)
    first = rank - len(extents)
    order = list(range(rank))
    if g.shape[first - 1] >= _MANY_CHANNELS:
        order.append(order.pop(first - 1))
    g = g.apply("permute", axes=order)
    for i, n in enumerate(extents):
        identity = Term(g.b, RULES[aten.eye.default](g.b, n, dtype=g.value.dtype))
        shape, axis = list(g.shape), order.index(first + i)
        matrix = along(identity.reshape([1, n, n]), i).reshape([n, shape[axis]])
        if axis == rank - 1:
            g = g.apply("linear", matrix)
            continue
        stacked = g.reshape([math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])])
        shape[axis] = n
        g = matrix.apply("matmul", stacked).reshape(shape)
    return g.apply("permute", axes=[order.index(axis) for axis in range(rank)])


def _spread(g: Term, window: Sequence[int], extents: Sequence[int]) -> Term:
    """Evenly over each window, and not over what lies after the last."""
    covered = [n * k for n, k in zip(g.shape[-len(window) :], window, strict=True)]
    after = [n - own for n, own in zip(extents, covered, strict=True)]
    return (g * (1 / math.prod(window))).apply("upsample", shape=covered).apply("pad", after=after)


def avg_pool(rank: int, g: Term, x: Term, *geometry: Any) -> Term:
    window, stride, padding, ceil_mode, with_padding, divisor = geometry
    if divisor is not None:
        raise Unsupported("it has a divisor_override")
    window, stride, padding = (
        list(each) * (rank // len(each)) for each in (window, stride or window, padding)
    )
    if window == stride and not any(padding) and not ceil_mode:
        return _spread(g, window, x.shape[-rank:])

    def along(rows: Term, i: int) -> Term:
        named = {"window": [window[i]], "stride": [stride[i]], "padding": [padding[i]]}
        return rows.apply("avg_pool", ceil_mode=ceil_mode, count_include_pad=with_padding, **named)

    return _transposed(g, x.shape[-rank:], along)


def adaptive_avg_pool(rank: int, g: Term, x: Term) -> Term:
    pooled, extents = g.shape[-rank:], x.shape[-rank:]
    return _transposed(
        g, extents, lambda rows, i: rows.apply("adaptive_avg_pool", shape=[pooled[i]])
    )


def resize(name: str, g: Term, size: Sequence[int], shape: Sequence[int], *rest: Any) -> Term:
    extents = shape[2:]
    if "nearest" in name:
        forward = RULES[getattr(aten, f"{name[:-2]}1d").default]
        scales = *rest, None, None, None
        factors = [recipes.repeats(*pair) or 0 for pair in zip(extents, size, strict=True)]
        if all(n and scale in (None, n) for n, scale in zip(factors, scales, strict=False)):
            return g.apply("avg_pool", window=factors) * math.prod(factors)
        return _transposed(g, extents, lambda rows, i: rows.by(forward, [size[i]], scales[i]))
    align_corners, scales = rest[0], (*rest[1:], None, None, None)

    def along(rows: Term, i: int) -> Term:
        op = "upsample_cubic" if "cubic" in name else "upsample_linear"
        scale = [scales[i]] if scales[i] and not align_corners else []
        return rows.apply(op, shape=[size[i]], align_corners=align_corners, scale=scale)

    return _transposed(g, extents, along)
