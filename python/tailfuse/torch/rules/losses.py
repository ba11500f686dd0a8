"""Losses."""

import torch

from tailfuse.frontend import losses
from tailfuse.torch.builder import Builder, Value
from tailfuse.torch.rules.table import Results, aten, loose

_REDUCTIONS = "none", "mean", "sum"
_LEAST_LOG = -100.0  # Of a probability, in the binary cross-entropy.


def _reduced(b: Builder, each: Value, reduction: int, weight: Value | None = None) -> Value:
    weighted = each if weight is None else b.map("mul", each, weight)
    return losses.reduced(b, weighted, _REDUCTIONS[reduction])


@loose(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _nll(
    b: Builder, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> Results:
    classes = b.cast(target if len(x.shape) > 1 else b.reshape(target, []), torch.int64)
    wide, weight = b.cast(x, torch.float32), weight and b.cast(weight, torch.float32)
    loss, total = losses.negative_log_likelihood(
        b, wide, classes, weight, ignored, _REDUCTIONS[reduction]
    )
    return b.cast(loss, x.dtype), lambda: b.tensor(total if reduction else 0, x.dtype)


@loose(aten.mse_loss.default)
def _mse(b: Builder, x: Value, target: Value, reduction: int = 1) -> Value:
    gap = b.map("sub", x, target)
    return _reduced(b, b.map("mul", gap, gap), reduction)


def _huber_terms(b: Builder, x: Value, target: Value, delta: float) -> Value:
    gap = b.map("sub", x, target)
    near = b.map("clamp", gap, -delta, delta)
    return b.map("mul", near, b.map("sub", gap, b.map("mul", near, 0.5)))


@loose(aten.huber_loss.default)
def _huber(b: Builder, x: Value, target: Value, reduction: int = 1, delta: float = 1) -> Value:
    return _reduced(b, _huber_terms(b, x, target, delta), reduction)


@loose(aten.smooth_l1_loss.default)
def _smooth_l1(b: Builder, x: Value, target: Value, reduction: int = 1, beta: float = 1) -> Value:
    if beta == 0:
        return _reduced(b, b.map("abs", b.map("sub", x, target)), reduction)
    return _reduced(b, b.scale(_huber_terms(b, x, target, beta), 1 / beta), reduction)


@loose(aten.soft_margin_loss.default)
def _soft_margin(b: Builder, x: Value, target: Value, reduction: int = 1) -> Value:
    odds = b.map("exp", b.map("neg", b.map("mul", x, target)))
    return _reduced(b, b.map("log1p", odds), reduction)


@loose(aten.binary_cross_entropy_with_logits.default)
def _with_logits(
    b: Builder,
    x: Value,
    target: Value,
    weight: Value | None = None,
    pos_weight: Value | None = None,
    reduction: int = 1,
) -> Value:
    log_p = b.map("softplus", x, -1, 20)
    if pos_weight is not None:
        gain = b.map("add", b.map("mul", b.map("sub", pos_weight, 1), target), 1)
        log_p = b.map("mul", log_p, gain)
    each = b.map("sub", b.map("mul", b.map("sub", 1, target), x), log_p)
    return _reduced(b, each, reduction, weight)


@loose(aten.binary_cross_entropy.default)
def _binary(
    b: Builder, x: Value, target: Value, weight: Value | None = None, reduction: int = 1
) -> Value:
    log_p, log_q = (
        b.map("maximum", each, _LEAST_LOG)
        for each in (b.map("log", x), b.map("log1p", b.map("neg", x)))
    )
    each = b.map("sub", b.map("mul", b.map("sub", target, 1), log_q), b.map("mul", target, log_p))
    are_chances = [b.map("equal", b.map("clamp", p, 0, 1), p) for p in (x, target)]
    holds = b.map("bitwise_and", *are_chances)
    checked = b.require(holds, "its inputs and targets must lie between 0 and 1", each.dtype)
    return b.map("add", _reduced(b, each, reduction, weight), checked)
