"""The gradients of norms, and their results from saved statistics."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tailfuse.torch.rules.formula import Term

Gradients = tuple[Term | None, ...]


def _by_channel(values: Term, x: Term) -> Term:
    """Given for each channel, or for each sample and group."""
    *batch, groups = values.shape
    if batch and groups != x.shape[1] and groups != 1:
        each = [*batch, groups, x.shape[1] // groups]
        values = values.reshape([*batch, groups, 1]).apply("broadcast", shape=each)
        groups = x.shape[1]
    return values.reshape([*batch, groups, *[1] * (len(x.shape) - 2)])


def normalise(
    x: Term, mean: Term, rstd: Term, weight: Term | None, bias: Term | None, kind: str
) -> Term:
    """With the ops of the engine's own norms, so that it has their bits."""
    mean, rstd, *affine = (
        each if kind == "layer" else _by_channel(each, x)
        for each in (mean, rstd, weight, bias)
        if each is not None
    )
    y = x.sub_mul(mean, rstd)
    if len(affine) == 2:
        return y.mul_add(*affine)
    return y * affine[0] if weight else y + affine[0] if bias else y


def _gradients(
    g: Term,
    normal: Term,
    rstd: Term,
    weight: Term | None,
    shared: Sequence[int],
    average: Callable[[Term], Term],
    unweighted: Sequence[int],
) -> tuple[Term, Term, Term]:
    """Along the `shared` axes, neither the statistics nor the weights vary.

    `average` goes on from there to all that the statistics cover, and the weights' gradient sums
    over the `unweighted` axes too.
    """
    sums = [each.reduce("sum", shared) for each in (g * normal, g)]
    share = -1 / math.prod(g.shape[axis] for axis in shared)
    slope, shift = (average(each * weight if weight else each) * share for each in sums)
    if shared:
        of_input = g.mul_add(
            rstd * weight if weight else rstd, normal.mul_add(slope * rstd, shift * rstd)
        )
    else:
        of_input = ((g * weight if weight else g) + normal.mul_add(slope, shift)) * rstd
    of_weight, of_bias = (each.reduce("sum", unweighted) for each in sums)
    return of_input, of_weight, of_bias


def _wanted(found: Sequence[Term], shape: Sequence[int], wanted: Sequence[bool]) -> Gradients:
    shaped = found[0], *(each.reshape(shape) for each in found[1:])
    return tuple(
        each if is_wanted else None for each, is_wanted in zip(shaped, wanted, strict=True)
    )


def batch(g: Term, x: Term, weight: Term | None, *rest: Any) -> Gradients:
    running_mean, running_variance, mean, rstd, is_training, eps, wanted = rest
    if not is_training:
        mean, rstd = running_mean, (running_variance + eps).rsqrt()
    mean, rstd, weight = (
        _by_channel(mean, x),
        _by_channel(rstd, x),
        weight and _by_channel(weight, x),
    )
    shared = [0, *range(2, len(x.shape))]
    of_input, *others = _gradients(g, x.sub_mul(mean, rstd), rstd, weight, shared, lambda y: y, [])
    if not is_training:
        of_input = g * (rstd * weight if weight else rstd)
    return _wanted([of_input, *others], x.shape[1:2], wanted)


def group(g: Term, x: Term, mean: Term, rstd: Term, weight: Term | None, *rest: Any) -> Gradients:
    *_, groups, wanted = rest
    mean, rstd, weight = (
        _by_channel(mean, x),
        _by_channel(rstd, x),
        weight and _by_channel(weight, x),
    )

    def average(y: Term) -> Term:
        return y if groups == x.shape[1] else y.apply("group_mean", groups=groups)

    shared = range(2, len(x.shape))
    found = _gradients(g, x.sub_mul(mean, rstd), rstd, weight, shared, average, [0])
    return _wanted(found, x.shape[1:2], wanted)


def layer(g: Term, x: Term, shape: Sequence[int], *rest: Any) -> Gradients:
    mean, rstd, weight, _, wanted = rest
    axes = range(len(x.shape))
    first = len(axes) - len(shape)

    def average(y: Term) -> Term:
        return y.reduce("mean", axes[first:])

    return _wanted(
        _gradients(g, x.sub_mul(mean, rstd), rstd, weight, [], average, axes[:first]), shape, wanted
    )
