"""Convolutions and matrix products."""

from typing import Any

from tailfuse.torch import strides
from tailfuse.torch.builder import Builder, Unsupported, Value
from tailfuse.torch.rules.table import aten, rule
from tailfuse.torch.rules.views import transpose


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
    return y.with_strides(strides.convolution(y.shape, x.layout, weight.layout, *geometry))


@rule(aten.mm.default)
def _mm(b: Builder, x: Value, matrix: Value, bias: Value | None = None) -> Value:
    return b.apply("linear", x, transpose(b, matrix), bias)


@rule(aten.addmm.default)
def _addmm(
    b: Builder, addend: Value, x: Value, matrix: Value, beta: float = 1, alpha: float = 1
) -> Value:
    if alpha == 0:
        raise Unsupported("alpha is 0")
    if alpha == beta == 1 and addend.shape == matrix.shape[1:]:
        return _mm(b, x, matrix, addend)
    y = b.scale(_mm(b, x, matrix), alpha)
    return y if beta == 0 else b.apply("add", y, b.scale(addend, beta))
