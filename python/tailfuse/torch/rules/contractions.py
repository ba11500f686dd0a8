"""Convolutions and matrix products."""

from typing import Any

from tailfuse.frontend.sizes import always
from tailfuse.torch import strides
from tailfuse.torch.builder import Builder, Unsupported, Value
from tailfuse.torch.rules.table import aten, rule
from tailfuse.torch.rules.views import select, transpose


@rule(aten.convolution.default)
def _convolution(b: Builder, x: Value, weight: Value, bias: Value | None, *geometry: Any) -> Value:
    stride, padding, dilation, transposed, output_padding, groups = geometry
    named = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        y = b.apply("conv_transpose", x, weight, bias, output_padding=output_padding, **named)
    else:
        y = b.apply("conv", x, weight, bias, **named)
    if b.on_gpu:
        return y.with_strides(strides.cudnn_convolution(y.shape, x.layout, weight.layout))
    found = strides.convolution(y.shape, x.layout, weight.layout, *geometry, dtype=x.dtype)
    return y.with_strides(found)


@rule(aten.mm.default, aten.mv.default, aten.dot.default, aten.bmm.default)
def _product(b: Builder, x: Value, y: Value) -> Value:
    if b.on_gpu and len(y.shape) == 2:
        return b.apply("linear", x, transpose(b, y))
    # One matrix for the whole batch is a linear layer's, whose tail fuses.
    if (
        len(y.shape) == 3
        and not b.on_gpu
        and (always(y.shape[0], 1) or always(y.layout.strides[0], 0))
    ):
        y = select(b, y, 0, 0)
    return b.apply("matmul", x, y)


@rule(aten.addmm.default, aten.addmv.default, aten.baddbmm.default)
def _add_product(
    b: Builder, addend: Value, x: Value, y: Value, beta: float = 1, alpha: float = 1
) -> Value:
    if alpha == 0:
        raise Unsupported("alpha is 0")
    if (
        alpha == beta == 1
        and len(y.shape) == 2
        and len(addend.shape) == 1
        and addend.shape == y.shape[1:]
    ):
        return b.apply("linear", x, transpose(b, y), addend)
    product = b.scale(_product(b, x, y), alpha)
    return product if beta == 0 else b.apply("add", product, b.scale(addend, beta))
