"""Arithmetic and activations."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tailfuse.onnx import kinds, views
from tailfuse.onnx.builder import Builder, Value, number
from tailfuse.onnx.model import Node, Unsupported
from tailfuse.onnx.ops.table import RULES, Rule, each, require_one_of, rule

_SOFTPLUS_IS_LINEAR = 20.0  # Past this, log(1 + exp(x)) rounds to x.
_UNARY = "Ceil Erf Exp Expm1 Floor HardSwish Log Log1p Mish Round Sigmoid Sqrt Tanh"
# A row's positional parameters are the op's inputs, and its keywords are the attributes.
_MAPS: dict[str, Callable[..., Value]] = {
    "Elu": lambda b, x, *, alpha=1.0: b.map("elu", x, alpha),
    "LeakyRelu": lambda b, x, *, alpha=0.01: b.map("leaky_relu", x, alpha),
    "Mean": lambda b, first, *rest: b.map("div", _variadic("add", b, first, *rest), 1 + len(rest)),
    "Reciprocal": lambda b, x: b.map("div", 1, x),
    "Selu": lambda b, x, *, alpha=1.6732632, gamma=1.050701: b.scale(b.map("elu", x, alpha), gamma),
    "Softplus": lambda b, x: b.map("softplus", x, 1, _SOFTPLUS_IS_LINEAR),
    "Softsign": lambda b, x: b.map("div", x, b.map("add", b.map("abs", x), 1)),
    "SwiGLU": lambda b, gate, x, *, alpha=1.0: b.map("mul", _swish(b, gate, alpha), x),
    "Swish": lambda b, x, *, alpha=1.0: _swish(b, x, alpha),
    "ThresholdedRelu": lambda b, x, *, alpha=1.0: _if_above(b, x, alpha, x),
}


def _is_idle_mask(op: str, x: Value, mask: Value) -> bool:
    """Exports at one shape keep attention's mask as a constant, even if it hides nothing."""
    if isinstance(x, np.ndarray) or not isinstance(mask, np.ndarray):
        return False
    if op == "bitwise_and":
        return bool(mask.dtype == kinds.BOOL and mask.all())
    return op == "add" and x.op == "matmul" and not mask.any()


def binary(op: str, b: Builder, x: Value, y: Value, *, axis: int | None = None) -> Value:
    if op == "div" and x.dtype not in kinds.FLOATS:
        op = "trunc_divide"
    y = views.lined_up(b, y, x.ndim, axis)
    result = b.map(op, x, y)
    for kept, mask in ((x, y), (y, x)):
        if _is_idle_mask(op, kept, mask):
            return views.broadcast(b, kept, result.shape)
    return result


def unary(op: str, b: Builder, x: Value) -> Value:
    return b.map(op, x)


def _variadic(op: str, b: Builder, first: Value, *rest: Value) -> Value:
    return functools.reduce(functools.partial(b.map, op), rest, first)


RULES.update({op: Rule(function) for op, function in _MAPS.items()})
each(unary, {op: op.lower() for op in _UNARY.split()})
each(unary, {op: op.lower() for op in ("Abs", "Neg", "Relu")}, types=kinds.NUMBERS)
each(binary, {"Add": "add", "Div": "div", "Mul": "mul", "Sub": "sub"}, types=kinds.NUMBERS)
each(_variadic, {"Max": "maximum", "Min": "minimum", "Sum": "add"}, types=kinds.NUMBERS)
rule("Identity", folds=True, types=kinds.ANY)(lambda b, x: x)


@rule("Sign", types=kinds.NUMBERS)
def sign(b: Builder, x: Value) -> Value:
    y = b.map("sign", x)  # That of NaN is 0.
    return b.map("where", b.map("not_equal", x, x), x, y) if x.dtype in kinds.FLOATS else y


@rule("Mod", types=kinds.NUMBERS)
def mod(b: Builder, x: Value, y: Value, *, fmod: int = 0) -> Value:
    return b.map("fmod" if fmod else "remainder", x, y)


def _with_mask(node: Node) -> list[kinds.DType | None]:
    return [None, None if node.opset and node.opset < 10 else kinds.BOOL]


@rule("Dropout", known=["ratio", "training_mode"], folds=True, outputs=2, gives=_with_mask)
def dropout(b: Builder, x: Value, ratio: Any = None, training_mode: Any = None) -> list[Value]:
    if training_mode and (ratio is None or ratio):
        raise Unsupported(
            "dropout in training mode is not supported; export the model in eval mode"
        )
    if not any(b.node.outputs[1:]):
        return [x]
    return [x, views.broadcast(b, np.ones((), bool if b.opset >= 10 else x.dtype), x.shape)]


@rule("Clip", types=kinds.NUMBERS)
def clip(b: Builder, x: Value, min: Any = None, max: Any = None) -> Value:
    if x.dtype in kinds.FLOATS:
        largest = kinds.largest(x.dtype)
        return b.map("clamp", x, -largest if min is None else min, largest if max is None else max)
    raised = x if min is None else b.map("maximum", x, min)
    return raised if max is None else b.map("minimum", raised, max)


def _unless_negative(b: Builder, test: Value, value: Value) -> Value:
    """The value where test >= 0, and 0 elsewhere, which includes NaN."""
    return b.map("threshold", 0, test, value)


def _if_above(b: Builder, x: Value, limit: float, value: Value) -> Value:
    """The value where x > limit, and 0 elsewhere, which includes NaN."""
    excess = b.map("sub", x, limit) if limit else x
    return _unless_negative(b, b.map("threshold", excess, 0, -1), value)


@rule("PRelu")
def prelu(b: Builder, x: Value, slope: Value) -> Value:
    if b.opset < 7 and slope.ndim == 1:
        slope = b.by_channel(slope, x.ndim)
    return b.map("leaky_relu", x, slope)


@rule("Celu")
def celu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    if alpha == 1:
        return b.map("elu", x, 1)
    # elu gives exp(t) - 1 without cancellation, but only for t <= 0.
    t = b.map("div", b.map("minimum", x, 0), abs(alpha))
    below = b.map("elu", t, abs(alpha))
    if alpha < 0:
        below = b.map("mul", below, b.map("exp", b.map("neg", t)))
    return b.map("add", b.map("relu", x), below)


@rule("Gelu")
def gelu(b: Builder, x: Value, *, approximate: str = "none") -> Value:
    require_one_of("approximate", approximate, "none", "tanh")
    return b.map("gelu" if approximate == "none" else "gelu_tanh", x)


def _swish(b: Builder, x: Value, alpha: float) -> Value:
    return b.map("mul", x, b.map("sigmoid", b.scale(x, alpha)))


@rule("GeGLU")
def geglu(b: Builder, gate: Value, x: Value, *, approximate: str = "none") -> Value:
    return b.map("mul", gelu(b, gate, approximate=approximate), x)


@rule("HardSigmoid")
def hard_sigmoid(b: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if (number(alpha), beta) == (number(1 / 6), 0.5):
        return b.map("hardsigmoid", x)
    return b.map("clamp", b.map("add", b.scale(x, alpha), beta), 0, 1)


@rule("Shrink")
def shrink(b: Builder, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    below = _if_above(b, b.map("neg", x), lambd, b.map("add", x, bias))
    lowered = b.map("sub", x, bias)
    if lambd < 0:  # The two ranges overlap, and the lower one comes first.
        return b.map("add", below, _unless_negative(b, b.map("add", x, lambd), lowered))
    return b.map("add", below, _if_above(b, x, lambd, lowered))
