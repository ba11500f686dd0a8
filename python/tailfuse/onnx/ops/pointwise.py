"""Arithmetic and activations."""

import functools
import math
from typing import Any

import numpy as np

from tailfuse._core import Error
from tailfuse.onnx import views
from tailfuse.onnx.builder import Builder, Value, number
from tailfuse.onnx.model import Array
from tailfuse.onnx.ops.known import cast_like
from tailfuse.onnx.ops.table import require_one_of, rule

_SOFTPLUS_IS_LINEAR = 20.0  # Past this, log(1 + exp(x)) rounds to x.


def _unary(op: str, b: Builder, x: Value) -> Value:
    return b.map(op, x)


def _binary(op: str, b: Builder, x: Value, y: Value, *, axis: int | None = None) -> Value:
    if axis is not None:  # Until opset 7, y's axes could line up with x's from this one on.
        y = views.reshape(b, y, [*y.shape, *[1] * (x.ndim - y.ndim - views.resolve(axis, x.ndim))])
    return b.map(op, x, y)


def _variadic(op: str, b: Builder, first: Value, *rest: Value) -> Value:
    return functools.reduce(functools.partial(b.map, op), rest, first)


for _op in ("Abs", "Exp", "HardSwish", "Log", "Mish", "Neg", "Relu", "Sigmoid", "Sqrt", "Tanh"):
    rule(_op)(functools.partial(_unary, _op.lower()))
for _op in ("Add", "Div", "Mul", "Sub"):
    rule(_op)(functools.partial(_binary, _op.lower()))
for _op, _own in {"Max": "maximum", "Min": "minimum", "Sum": "add"}.items():
    rule(_op)(functools.partial(_variadic, _own))
rule("CastLike")(cast_like)


@rule("Identity", folds=True)
def identity(b: Builder, x: Value) -> Value:
    return x


@rule("Cast")
def cast(b: Builder, x: Value, *, to: np.dtype[Any]) -> Value:
    return x  # A cast to anything but float32 is refused at load.


@rule("Dropout", known=["ratio", "training_mode"])
def dropout(b: Builder, x: Value, ratio: Any = None, training_mode: Any = None) -> Value:
    if training_mode and (ratio is None or ratio):
        raise Error("dropout in training mode is not supported; export the model in eval mode")
    return x


@rule("Mean")
def mean(b: Builder, first: Value, *rest: Value) -> Value:
    return b.map("div", _variadic("add", b, first, *rest), 1 + len(rest))


@rule("Reciprocal")
def reciprocal(b: Builder, x: Value) -> Value:
    return b.map("div", 1, x)


def _by_sign(b: Builder, x: Value, if_negative: Value | float) -> Value:
    """1 where x >= 0."""
    marked = b.map("threshold", b.map("neg", x), 0, -1)  # -1 where x >= 0, and positive elsewhere.
    return b.map("threshold", b.map("neg", marked), 0, if_negative)


@rule("Pow", known=["exponent"])
def power(b: Builder, x: Value, exponent: Array) -> Value:
    if exponent.size == 1 and exponent.ndim <= x.ndim:
        match exponent.item():
            case 1 | 2 | 3 | 4 as count:
                return _variadic("mul", b, *[x] * int(count))
            case 0.5:
                return b.map("sqrt", x)
            case -0.5:
                return b.map("rsqrt", x)
    # The logarithm is kept finite, so that 0 ** 0 and inf ** 0 are 1.
    logarithm = b.map("clamp", b.map("log", b.map("abs", x)), -1e30, 1e30)
    size = b.map("exp", b.map("mul", logarithm, exponent.astype(np.float32)))
    sign = np.select([exponent % 2 == 0, exponent % 2 == 1], [1, -1], np.nan).astype(np.float32)
    return b.map("mul", size, _by_sign(b, x, sign))


@rule("Erf")
def erf(b: Builder, x: Value) -> Value:
    """2 gelu(z) / z - 1 at z = sqrt(2) x, with z moved off 0 by at most 1e-7."""
    z = b.map("clamp", b.scale(x, math.sqrt(2)), -8, 8)
    z = b.map("add", b.map("hardshrink", z, 4e-8), 2e-8)
    result = b.map("sub", b.scale(b.map("div", b.map("gelu", z), z), 2), 1)
    result.erf_of = b.tensor(x)
    return result


@rule("Clip")
def clip(b: Builder, x: Value, min: Any = None, max: Any = None) -> Value:
    if min is not None and max is not None:
        return b.map("clamp", x, min, max)
    if min is not None:
        return b.map("maximum", x, min)
    return x if max is None else b.map("minimum", x, max)


@rule("LeakyRelu")
def leaky_relu(b: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return b.map("leaky_relu", x, alpha)


@rule("PRelu")
def prelu(b: Builder, x: Value, slope: Value) -> Value:
    if b.opset < 7 and slope.ndim == 1:
        slope = views.by_channel(b, slope, x.ndim)
    return b.map("leaky_relu", x, slope)


@rule("ThresholdedRelu")
def thresholded_relu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.map("threshold", x, alpha, 0)


@rule("Elu")
def elu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.map("elu", x, alpha)


@rule("Selu")
def selu(b: Builder, x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Value:
    return b.scale(b.map("elu", x, alpha), gamma)


@rule("Celu")
def celu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    if alpha > 0:
        return b.scale(b.map("elu", b.scale(x, 1 / alpha), 1), alpha)
    below = b.map("sub", b.map("exp", b.map("div", b.map("minimum", x, 0), alpha)), 1)
    return b.map("add", b.map("relu", x), b.scale(below, alpha))


@rule("Gelu")
def gelu(b: Builder, x: Value, *, approximate: str = "none") -> Value:
    require_one_of("approximate", approximate, "none", "tanh")
    return b.map("gelu" if approximate == "none" else "gelu_tanh", x)


@rule("Swish")
def swish(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.map("mul", x, b.map("sigmoid", b.scale(x, alpha)))


@rule("SwiGLU")
def swiglu(b: Builder, gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return b.map("mul", swish(b, gate, alpha=alpha), x)


@rule("GeGLU")
def geglu(b: Builder, gate: Value, x: Value, *, approximate: str = "none") -> Value:
    return b.map("mul", gelu(b, gate, approximate=approximate), x)


@rule("HardSigmoid")
def hard_sigmoid(b: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if (number(alpha), beta) == (number(1 / 6), 0.5):
        return b.map("hardsigmoid", x)
    return b.map("clamp", b.map("add", b.scale(x, alpha), beta), 0, 1)


@rule("Softplus")
def softplus(b: Builder, x: Value) -> Value:
    return b.map("softplus", x, 1, _SOFTPLUS_IS_LINEAR)


@rule("Softsign")
def softsign(b: Builder, x: Value) -> Value:
    return b.map("div", x, b.map("add", b.map("abs", x), 1))


@rule("Shrink")
def shrink(b: Builder, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    kept = b.map("hardshrink", x, lambd)
    if not bias:
        return kept
    # Each is 1 at 0, and at its own side of 0; 0 at the other.
    sign = b.map("sub", _by_sign(b, kept, 0), _by_sign(b, b.map("neg", kept), 0))
    return b.map("sub", kept, b.scale(sign, bias))
