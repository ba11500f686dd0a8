"""Pools."""

from collections.abc import Sequence
from typing import Any

from tailfuse.torch import strides
from tailfuse.torch.builder import Builder, Unsupported, Value
from tailfuse.torch.rules.table import Results, aten, each, rule


def _pool(op: str, rank: int, b: Builder, x: Value, **attributes: Any) -> Value:
    if len(attributes.get("window", ())) == 1:
        attributes["window"] = list(attributes["window"]) * rank
    y = b.apply(op, x, **attributes)
    if op == "max_pool" and rank == 3 and len(x.shape) == 4:
        return y.with_strides(strides.unbatched_max_pool3d(y.shape, x.layout))
    keeps_format = len(x.shape) == rank + 2 and (rank == 2 or op.endswith("max_pool"))
    return y.with_strides(strides.same_format(y.shape, x.layout)) if keeps_format else y


def _max_pool(
    rank: int,
    b: Builder,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (),
    dilation: Sequence[int] = (),
    ceil_mode: bool = False,
) -> Results:
    named = {"stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    return _pool("max_pool", rank, b, x, window=kernel_size, **named), None


def _avg_pool(
    rank: int,
    b: Builder,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    if divisor_override is not None:
        raise Unsupported("it has a divisor_override")
    named = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    return _pool(
        "avg_pool", rank, b, x, window=kernel_size, count_include_pad=count_include_pad, **named
    )


each(_max_pool, {aten.max_pool2d_with_indices.default: 2, aten.max_pool3d_with_indices.default: 3})
each(_avg_pool, {aten.avg_pool2d.default: 2, aten.avg_pool3d.default: 3})


@rule(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_avg_pool(b: Builder, x: Value, output_size: Sequence[int]) -> Value:
    return _pool("adaptive_avg_pool", len(output_size), b, x, shape=output_size)


@rule(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max_pool(b: Builder, x: Value, output_size: Sequence[int]) -> Results:
    y = _pool("adaptive_max_pool", len(output_size), b, x, shape=output_size)
    return (y.contiguous() if len(output_size) == 3 else y), None
