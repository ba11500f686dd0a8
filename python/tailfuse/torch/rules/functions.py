"""Pointwise functions that take several of the engine's ops."""

from tailfuse.torch import dtypes
from tailfuse.torch.builder import Builder, Operand, Value
from tailfuse.torch.rules.table import aten, each_loose, loose


@loose(aten.exp2.default)
def _exp2(b: Builder, x: Value) -> Value:
    return b.map("pow", 2.0, x)


@loose(aten.frac.default)
def _frac(b: Builder, x: Value) -> Value:
    return b.map("sub", x, b.map("trunc", x))


@loose(aten.sgn.default)
def _sgn(b: Builder, x: Value) -> Value:
    return b.map("sign", x)


@loose(aten.xlogy.Tensor, aten.xlogy.Scalar_Other, aten.xlogy.Scalar_Self)
def _xlogy(b: Builder, x: Operand, y: Operand) -> Value:
    dtype = dtypes.floating(dtypes.common([x, y]))
    x, y = b.tensor(x, dtype), b.tensor(y, dtype)
    is_zero = b.map("bitwise_and", b.map("equal", x, 0), b.map("equal", y, y))
    return b.where(is_zero, 0.0, b.map("mul", x, b.map("log", y)))


@loose(aten.lerp.Scalar, aten.lerp.Tensor)
def _lerp(b: Builder, x: Value, end: Value, weight: Operand) -> Value:
    """From the nearer end, as eager does, so that each end is met exactly."""
    gap = b.map("sub", end, x)
    weight = b.cast(weight, gap.dtype) if isinstance(weight, Value) else weight
    forwards = b.map("add", x, b.map("mul", gap, weight))
    rest = b.map("sub", 1, weight) if isinstance(weight, Value) else 1 - weight
    backwards = b.map("sub", end, b.map("mul", gap, rest))
    if isinstance(weight, Value):
        return b.where(b.map("less", b.map("abs", weight), 0.5), forwards, backwards)
    return forwards if abs(weight) < 0.5 else backwards


def _add_scaled(op: str, b: Builder, x: Value, y: Value, z: Value, value: float = 1) -> Value:
    dtype = dtypes.common([x, y, z])
    scaled = b.apply("mul", b.cast(y, dtype), b.typed(value, dtype))
    return b.map("add", x, b.map(op, scaled, z))


each_loose(_add_scaled, {aten.addcmul.default: "mul", aten.addcdiv.default: "div"})
