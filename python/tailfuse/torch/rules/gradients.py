"""The ops of a backward pass, each as a formula. The gradient of the op's result is `g`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tailfuse.torch import stand_ins
from tailfuse.torch.builder import Unsupported
from tailfuse.torch.rules import attention_gradient, norm_gradients, resampling, stores
from tailfuse.torch.rules.formula import Term, in_terms
from tailfuse.torch.rules.table import LOOSE, RULES, WIDE, aten
from tailfuse.torch.rules.views import cut, transpose, unsqueeze


def _between(g: Term, x: Term, low: float, high: float) -> Term:
    return g.pass_above(x, low).pass_above(high, x)


def _gelu(g: Term, x: Term, approximate: str = "none") -> Term:
    if approximate == "none":
        return g * x.gelu_slope()
    beta, kappa, square = (8 / math.pi) ** 0.5, 0.044715, x * x
    s = (x * square.mul_add(beta * kappa, beta)).sigmoid()
    return g * s * (x * square.mul_add(3 * beta * kappa, beta)).mul_add(1 - s, 1)


def _silu(g: Term, x: Term) -> Term:
    s = x.sigmoid()
    return g * s * x.mul_add(1 - s, 1)


def _mish(g: Term, x: Term) -> Term:
    t = x.softplus(1, 20).tanh()
    return g * (x * x.sigmoid()).mul_add(1 - t * t, t)


def _glu(g: Term, x: Term, dim: int) -> Term:
    half = g.shape[dim]
    s = x.by(cut, dim, half).sigmoid()
    return (g * s).apply("concat", g * s * (1 - s) * x.by(cut, dim, 0, half), axes=[dim])


def _elu(g: Term, alpha: float, scale: float, inner: float, is_result: bool, x: Term) -> Term:
    below = x + alpha * scale if is_result else (x * inner).exp() * (alpha * scale)
    return g * x.less_equal(0).pick(below * inner, scale)


def _softmax(g: Term, y: Term, dim: int, _: Any) -> Term:
    return y * (g - (g * y).reduce("sum", [dim] if y.shape else []))


def _log_softmax(g: Term, y: Term, dim: int, _: Any) -> Term:
    return g - y.exp() * g.reduce("sum", [dim] if y.shape else [])


def _shared(g: Term, x: Term, reduction: int) -> Term:
    """The gradient of each term of a loss."""
    return g / math.prod(x.shape) if reduction == 1 else g


def _binary(g: Term, p: Term, target: Term, weight: Term | None = None, reduction: int = 1) -> Term:
    each = _shared(g, p, reduction) * (p - target) / (p * (1 - p)).maximum(1e-12)
    return each if weight is None else each * weight


def _smooth_l1(g: Term, x: Term, target: Term, reduction: int, beta: float) -> Term:
    gap = x - target
    return _shared(g, gap, reduction) * ((gap / beta).clamp(-1, 1) if beta else gap.sign())


def _likelihood(
    g: Term, x: Term, target: Term, weight: Term | None, reduction: int, ignored: int, total: Term
) -> Term:
    axis = min(len(x.shape) - 1, 1)
    classes = x.shape[axis]
    if classes >= 1 << 24:
        raise Unsupported("it has more classes than float32 can count")
    by_target = [1 if i == axis else n for i, n in enumerate(x.shape)]
    target = target.to(torch.int64).reshape(by_target)
    counts = target.not_equal(ignored)
    each = (g / total if reduction == 1 else g).neg()
    each = each if reduction else each.reshape(by_target)
    if weight is not None:
        each = each * weight.apply("index", counts.pick(target, 0), axes=[0])
    names = Term(x.b, x.b.arange(classes)).reshape([classes, *[1] * (len(x.shape) - 1 - axis)])
    return names.to(torch.float32).equal(target.to(torch.float32)).pick(counts.pick(each, 0.0), 0.0)


def _zeros(like: Term, shape: Sequence[int]) -> Term:
    return Term(like.b, like.b.tensor(0, torch.float32, shape))


def _slice(g: Term, shape: Sequence[int], *where: int) -> Term:
    return _zeros(g, shape).by(stores.slice_scatter, g, *where)


def _select(g: Term, shape: Sequence[int], dim: int, index: int) -> Term:
    return _zeros(g, shape).by(stores.select_scatter, g, dim, index)


def _embedding(g: Term, ids: Term, count: int, padding: int, by_frequency: bool) -> Term:
    if by_frequency:
        raise Unsupported("it scales by frequency")
    if padding >= 0:
        g = ids.by(unsqueeze, -1).equal(padding).pick(0.0, g)
    return _zeros(g, [count, g.shape[-1]]).apply("index_put", g, ids, axes=[0], accumulate=True)


def _convolution(g: Term, x: Term, w: Term, _: Any, *geometry: Any) -> tuple[Term | None, ...]:
    """A convolution and its transpose are each other's gradients."""
    *lists, transposed, _, groups, wanted = geometry
    kernel = w.shape[2:]
    stride, padding, dilation = (list(each) * (len(kernel) // len(each)) for each in lists)
    named = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    before = [d * (k - 1) - p for k, p, d in zip(kernel, padding, dilation, strict=True)]
    # Such a layer's transpose is a convolution with the mirrored kernel.
    has_mirror = not transposed and max(stride) == 1 and min(before) >= 0
    mirror, spatial = named | {"padding": before}, range(2, len(w.shape))

    def of_input() -> Term:
        if has_mirror and groups == w.shape[0] == x.shape[1]:  # Depthwise, that is faster.
            return g.apply("conv", w.apply("flip", axes=spatial), **mirror)
        if not transposed:
            axes = zip(x.shape[2:], kernel, stride, padding, dilation, strict=True)
            unread = [int((n + 2 * p - d * (k - 1) - 1) % s) for n, k, s, p, d in axes]
            return g.apply("conv_transpose", w, output_padding=unread, **named)
        made = g.apply("conv", w, **named)
        for axis in spatial:  # An output padding may hold further windows.
            made = made.by(cut, axis, 0, x.shape[axis])
        return made

    def of_weights() -> Term:
        fine, coarse = (g, x) if transposed else (x, g)
        if has_mirror and groups == 1 and 4 * w.shape[0] <= min(w.shape[1], 16):
            # So few channels would leave the lanes empty, so the two change places.
            swapped = g.apply("weight_gradient", x, window=kernel, **mirror)
            return swapped.apply("flip", axes=spatial).by(transpose, 0, 1)
        return fine.apply("weight_gradient", coarse, window=kernel, **named)

    def of_bias() -> Term:
        return g.apply("sum", axes=[0, *spatial])

    parts = zip(wanted, (of_input, of_weights, of_bias), strict=True)
    return tuple(part() if is_wanted else None for is_wanted, part in parts)


def _max_pool(g: Term, x: Term, rank: int, *geometry: Any) -> Term:
    *lists, ceil_mode = geometry
    named = dict(zip(("window", "stride", "padding", "dilation"), lists, strict=True))
    named["window"] = list(lists[0]) * (rank // len(lists[0]))
    if len(x.shape) == rank + 1:
        return _max_pool(g.by(unsqueeze, 0), x.by(unsqueeze, 0), rank, *geometry).reshape(x.shape)
    return x.apply("max_pool_gradient", g, ceil_mode=ceil_mode, **named)


_TABLE: dict[Any, Callable[..., Any]] = {
    aten.threshold_backward: lambda g, x, limit: g.pass_above(x, limit),
    aten.hardtanh_backward: _between,
    aten.hardsigmoid_backward: lambda g, x: _between(g, x, -3, 3) * (1 / 6),
    aten.hardswish_backward: lambda g, x: (
        g * x.less(3).pick(x.mul_add(1 / 3, 0.5), 1.0)
    ).pass_above(x, -3),
    aten.hardshrink_backward: lambda g, x, limit: g.pass_above(x.abs(), limit),
    aten.softshrink_backward: lambda g, x, limit: g.pass_above(x.abs(), limit),
    aten.leaky_relu_backward: lambda g, x, slope, _: g.leak_below(x, slope),
    aten._prelu_kernel_backward: lambda g, x, w: (g.leak_below(x, w), g * x.minimum(0)),
    aten.sigmoid_backward: lambda g, y: g * (1 - y) * y,
    aten.tanh_backward: lambda g, y: g * (1 - y * y),
    aten.softplus_backward: lambda g, x, beta, limit: (
        (x * beta).greater(limit).pick(g, g * (x * beta).sigmoid())
    ),
    aten.elu_backward: _elu,
    aten.gelu_backward: _gelu,
    aten.glu_backward: _glu,
    aten.silu_backward: _silu,
    aten.mish_backward: _mish,
    aten.native_dropout_backward: lambda g, mask, scale: g * mask.to(torch.float32) * scale,
    aten._softmax_backward_data: _softmax,
    aten._log_softmax_backward_data: _log_softmax,
    aten.mse_loss_backward: lambda g, x, y, how: _shared(g * 2, x - y, how) * (x - y),
    aten.huber_loss_backward: lambda g, x, y, how, delta: _smooth_l1(g * delta, x, y, how, delta),
    aten.smooth_l1_loss_backward: _smooth_l1,
    aten.binary_cross_entropy_backward: _binary,
    aten.nll_loss_backward: _likelihood,
    aten.nll_loss2d_backward: _likelihood,
    aten.slice_backward: _slice,
    aten.select_backward: _select,
    aten.embedding_dense_backward: _embedding,
    aten.convolution_backward: _convolution,
    aten.native_batch_norm_backward: norm_gradients.batch,
    aten.native_group_norm_backward: norm_gradients.group,
    aten.native_layer_norm_backward: norm_gradients.layer,
    aten.avg_pool2d_backward: partial(resampling.avg_pool, 2),
    aten.avg_pool3d_backward: partial(resampling.avg_pool, 3),
    aten._adaptive_avg_pool2d_backward: partial(resampling.adaptive_avg_pool, 2),
    aten._adaptive_avg_pool3d_backward: partial(resampling.adaptive_avg_pool, 3),
    **{
        getattr(aten, f"{name}_backward"): partial(resampling.resize, name)
        for name in resampling.RESIZES
    },
    stand_ins.normalise: norm_gradients.normalise,
    stand_ins.max_pool_gradient: _max_pool,
    stand_ins.attention_gradient: attention_gradient.of,
}
_RULES = {getattr(op, "default", op): in_terms(formula) for op, formula in _TABLE.items()}
RULES.update(_RULES)
LOOSE.update(_RULES)
WIDE.update(_RULES)
