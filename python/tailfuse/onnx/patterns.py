"""Ops that exporters spell out, recognised as each tensor is made, so the engine sees one op."""

import math
from collections.abc import Callable

import numpy as np

from tailfuse.frontend.sizes import always
from tailfuse.onnx import kinds
from tailfuse.onnx.builder import Builder, Tensor

Operand = Tensor | float
_LARGEST_TABLE = 1 << 22  # Elements. Each variant makes a copy of it.
_GATES = {"sigmoid": "silu", "hardsigmoid": "hardswish"}


def _near(factor: float, wanted: float, dtype: kinds.DType) -> bool:
    """To within the rounding of a few float32 constants, from the type's own factor or divisor."""
    own, divisor = np.array([wanted, 1 / wanted], dtype).tolist()
    return any(math.isclose(factor, each, rel_tol=5e-7) for each in (wanted, own, 1 / divisor))


def _argument(x: Operand | None, op: str) -> Tensor | None:
    """The first operand of `x`, if `op` made it."""
    if isinstance(x, Tensor) and x.op == op and isinstance(x.operands[0], Tensor):
        return x.operands[0]
    return None


def _orders(x: Operand | None, op: str) -> list[tuple[Tensor, Operand]]:
    """The operands of a commutative op, each way round that puts a tensor first."""
    if not isinstance(x, Tensor) or x.op != op:
        return []
    first, second = x.operands
    return [(p, q) for p, q in ((first, second), (second, first)) if isinstance(p, Tensor)]


def _factor(x: Operand | None, base: Tensor) -> float | None:
    """k, if `x` is `base` times the number k."""
    if x is base:
        return 1.0
    inner, factor = _unscaled(x) if isinstance(x, Tensor) else (None, 1.0)
    return factor if inner is base else None


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    for tensor, factor in _orders(x, "mul"):
        if isinstance(factor, float):
            return tensor, factor
    dividend = _argument(x, "div")
    if dividend and isinstance(divisor := x.operands[1], float) and divisor:
        return dividend, 1 / divisor
    return x, 1.0


def _monomial(y: Operand, x: Tensor, depth: int = 3) -> tuple[float, int] | None:
    """k and n, if y is k * x^n with its factors in any order."""
    if y is x or not isinstance(y, Tensor):
        return (y, 0) if isinstance(y, float) else (1.0, 1)
    if y.op != "mul" or not depth:
        return None
    left, right = (_monomial(each, x, depth - 1) for each in y.operands)
    return left and right and (left[0] * right[0], left[1] + right[1])


def _is_cubic_of_gelu(argument: Tensor, x: Tensor) -> bool:
    """sqrt(2 / pi) * (x + 0.044715 * x^3)"""
    inner, factor = _unscaled(argument)
    for linear, term in _orders(inner, "add"):
        if linear is x and _near(factor, math.sqrt(2 / math.pi), x.dtype):
            weight, power = _monomial(term, x) or (0.0, 0)
            return power == 3 and _near(weight, 0.044715, x.dtype)
    return False


def _activation(x: Tensor, gate: Tensor) -> tuple[str, float] | None:
    """The op f and the number k for which x * gate == k * f(x)."""
    if gate.op in _GATES and gate.operands[0] is x:
        return _GATES[gate.op], 1.0
    if _argument(_argument(gate, "tanh"), "softplus") is x:
        return "mish", 1.0
    for curve, one in _orders(gate, "add"):
        factor = _factor(_argument(curve, "erf"), x)
        if one == 1.0 and factor and _near(factor, math.sqrt(0.5), x.dtype):
            return "gelu", 2.0
        if one == 1.0 and (cubic := _argument(curve, "tanh")) and _is_cubic_of_gelu(cubic, x):
            return "gelu_tanh", 2.0
    return None


def _gated(b: Builder, product: Tensor) -> Tensor | None:
    """GELU's half may multiply x, the gate or their product."""
    for left, right in _orders(product, "mul"):
        if isinstance(right, float):
            inner, factor = _unscaled(left)
            return inner if inner.op.startswith("gelu") and factor * right == 1 else None
        gate, gate_factor = _unscaled(right)
        for x, own_factor in ((left, 1.0), _unscaled(left)):
            if found := _activation(x, gate):
                return b.tensor(b.scale(b.map(found[0], x), found[1] * own_factor * gate_factor))
    return None


def _group_norm(b: Builder, result: Tensor) -> Tensor | None:
    """reshape(instance_norm(reshape(x, [batch, groups, -1])))"""
    norm = _argument(result, "reshape")
    grouped = _argument(norm, "instance_norm")
    if not norm or not grouped or grouped.op != "reshape" or len(norm.operands) > 1:
        return None
    batch, groups = grouped.shape[:2]
    if result.ndim < 2 or result.shape[0] != batch or not groups or result.shape[1] % groups:
        return None
    x = b.reshape(grouped, result.shape)
    return b.apply("group_norm", x, groups=groups, **norm.attributes)


def _layer_norm(b: Builder, quotient: Tensor) -> Tensor | None:
    """d / sqrt(mean(d * d) + eps), where d = x - mean(x)"""
    centred = _argument(quotient, "div")
    x = _argument(centred, "sub")
    if not centred or not x or not isinstance(mean := centred.operands[1], Tensor):
        return None
    for variance, eps in _orders(_argument(quotient.operands[1], "sqrt"), "add"):
        if (
            _argument(mean, "mean") is x
            and (centred, centred) in _orders(_argument(variance, "mean"), "mul")
            and variance.attributes == mean.attributes
            and mean.attributes["keepdim"]
            and isinstance(eps, float)
            and 0 <= eps < math.inf
        ):
            return b.apply("layer_norm", x, axes=sorted(mean.attributes["axes"]), eps=eps)
    return None


def _affine(b: Builder, result: Tensor) -> Tensor | None:
    """A constant scale of a bare norm is its weight, and a constant added to that is its bias."""
    for op, operands_so_far in (("mul", 1), ("add", 2)):
        for norm, param in _orders(result, op):
            if norm.op not in ("group_norm", "layer_norm") or len(norm.operands) != operands_so_far:
                continue
            if not isinstance(param, Tensor) or param.array is None:
                continue
            axes = norm.attributes.get("axes", [1])
            spread = [n if axis in axes else 1 for axis, n in enumerate(norm.shape)]
            if [*[1] * (norm.ndim - param.ndim), *param.shape] == spread:
                values = b.reshape(param.array, [norm.shape[axis] for axis in axes])
                return b.apply(norm.op, *norm.operands, values, **norm.attributes)
    return None


def _lookup(b: Builder, product: Tensor) -> Tensor | None:
    """linear(cast(ids == [0, 1, ...]), w) is a row of w, or zeros where no position matches."""
    hot, w, *bias = product.operands
    if not isinstance(w, Tensor) or w.array is None or w.size > _LARGEST_TABLE:
        return None
    count = w.shape[1]
    for ids, places in _orders(_argument(hot, "cast"), "equal"):
        is_column = ids.dtype.kind == "i" and ids.ndim == product.ndim and always(ids.shape[-1], 1)
        if not is_column or not isinstance(places, Tensor) or places.array is None:
            continue
        if np.array_equal(places.array.ravel(), range(count)) and np.isfinite(w.array).all():
            ids = b.tensor(b.reshape(ids, ids.shape[:-1]))
            is_valid = b.map("equal", ids, b.map("clamp", ids, 0, count - 1))
            table = np.pad(w.array.T, [(0, 1), (0, 0)])
            rows = b.apply("index", table, b.map("where", is_valid, ids, count), axes=[0])
            return b.map("add", rows, *bias) if bias else rows
    return None


# By the last op of each.
_PATTERNS: dict[str, list[Callable[[Builder, Tensor], Tensor | None]]] = {
    "mul": [_gated, _affine],
    "add": [_affine],
    "div": [_layer_norm],
    "linear": [_lookup],
    "reshape": [_group_norm],
}


def recognise(b: Builder, tensor: Tensor) -> Tensor:
    for pattern in _PATTERNS.get(tensor.op, ()):
        if tensor.dtype in kinds.FLOATS and (found := pattern(b, tensor)):
            return found
    return tensor
