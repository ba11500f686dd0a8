"""Losses that both front ends have, spelled with the engine's ops."""

from tailfuse.frontend.builder import BaseBuilder, V


def reduced(b: BaseBuilder[V], losses: V, reduction: str) -> V:
    """By "none", "mean" or "sum"."""
    return losses if reduction == "none" or not losses.shape else b.apply(reduction, losses)


def negative_log_likelihood(
    b: BaseBuilder[V],
    log_probabilities: V,
    target: V,
    weight: V | None,
    ignored: int | None,
    reduction: str,
) -> tuple[V, V]:
    """The loss, and the sum of the targets' weights. After `log_softmax` it is the cross-entropy.

    The classes lie along axis 1, or along the only axis. `target` has the other axes.
    """
    axis, shape = min(len(log_probabilities.shape) - 1, 1), target.shape
    counts = None if ignored is None else b.apply("not_equal", target, float(ignored))

    def if_counted(x: V) -> V:
        return x if counts is None else b.apply("where", counts, x, 0.0)

    classes = if_counted(target)
    column = b.reshape(classes, [*shape[:axis], 1, *shape[axis:]] if axis else [1])
    losses = b.apply(
        "neg", b.reshape(b.apply("gather", log_probabilities, column, axes=[axis]), shape)
    )
    if weight is None:
        weights = b.apply("full", shape=shape, fill=1.0, dtype="float32")
    else:
        weights = b.apply("index", weight, classes, axes=[0])
        losses = b.apply("mul", losses, weights)
    losses, total = if_counted(losses), reduced(b, if_counted(weights), "sum")
    if reduction == "mean":
        return b.apply("div", reduced(b, losses, "sum"), total), total
    return reduced(b, losses, reduction), total
