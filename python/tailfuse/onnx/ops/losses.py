"""Losses."""

from tailfuse._core import Error
from tailfuse.frontend import losses
from tailfuse.onnx.builder import Builder, Value
from tailfuse.onnx.model import Unsupported
from tailfuse.onnx.ops.table import require_one_of, rule


@rule("NegativeLogLikelihoodLoss", widens=True)
def negative_log_likelihood(
    b: Builder,
    x: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    require_one_of("reduction", reduction, "none", "mean", "sum")
    if x.ndim < 2 or target.shape != (x.shape[0], *x.shape[2:]):
        raise Error(f"a target of shape {list(target.shape)} does not suit {list(x.shape)}")
    if 0 in x.shape:
        raise Unsupported("its input is empty")
    return losses.negative_log_likelihood(b, x, target, weight, ignore_index, reduction)[0]


@rule("SoftmaxCrossEntropyLoss", outputs=2, widens=True)
def softmax_cross_entropy(
    b: Builder,
    x: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Value]:
    logarithms = b.apply("log_softmax", x, axes=[1])
    loss = negative_log_likelihood(
        b, logarithms, target, weight, ignore_index=ignore_index, reduction=reduction
    )
    return [loss, logarithms]
