"""Circular and hyperbolic functions. Those that the engine lacks keep their accuracy near 0."""

import math

from tailfuse.onnx.builder import Builder, Value
from tailfuse.onnx.ops.pointwise import unary
from tailfuse.onnx.ops.table import each, rule

_FAR = 1e8  # From here on, sqrt(x * x + 1) rounds to x.

each(unary, {"Atan": "atan", "Cos": "cos", "Sin": "sin", "Tan": "tan"})


@rule("Asin")
def asin(b: Builder, x: Value) -> Value:
    cosine = b.map("sqrt", b.map("mul", b.map("sub", 1, x), b.map("add", x, 1)))
    return b.map("atan", b.map("div", x, cosine))


@rule("Acos")
def acos(b: Builder, x: Value) -> Value:
    tangent_of_half = b.map("sqrt", b.map("div", b.map("sub", 1, x), b.map("add", x, 1)))
    return b.scale(b.map("atan", tangent_of_half), 2)


def _halves(b: Builder, x: Value) -> tuple[Value, Value]:
    """2 sinh(x / 2) and cosh(x / 2). exp(x) itself would overflow before sinh(x) does."""
    up, down = (b.map("expm1", b.scale(x, factor)) for factor in (0.5, -0.5))
    return b.map("sub", up, down), b.map("add", b.scale(b.map("add", up, down), 0.5), 1)


@rule("Sinh")
def sinh(b: Builder, x: Value) -> Value:
    return b.map("mul", *_halves(b, x))


@rule("Cosh")
def cosh(b: Builder, x: Value) -> Value:
    twice, _ = _halves(b, x)
    return b.map("add", b.map("mul", twice, b.scale(twice, 0.5)), 1)


def _logarithm(b: Builder, x: Value, excess: Value) -> Value:
    """log(1 + excess), where 1 + excess tends to 2 x, which could overflow."""
    far = b.map("add", b.map("log", x), math.log(2))
    return b.map("where", b.map("greater", x, _FAR), far, b.map("log1p", excess))


@rule("Asinh", widens=True)
def asinh(b: Builder, x: Value) -> Value:
    size, square = b.map("abs", x), b.map("mul", x, x)
    root_less_one = b.map("div", square, b.map("add", b.map("sqrt", b.map("add", square, 1)), 1))
    return b.map("mul", _logarithm(b, size, b.map("add", size, root_less_one)), b.map("sign", x))


@rule("Acosh")
def acosh(b: Builder, x: Value) -> Value:
    below = b.map("sub", x, 1)
    root = b.map("mul", b.map("sqrt", below), b.map("sqrt", b.map("add", x, 1)))
    return _logarithm(b, x, b.map("add", below, root))


@rule("Atanh")
def atanh(b: Builder, x: Value) -> Value:
    return b.scale(b.map("sub", b.map("log1p", x), b.map("log1p", b.map("neg", x))), 0.5)
