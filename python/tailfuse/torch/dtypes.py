"""The types that the engine has, and the one that PyTorch picks for an op's operands."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

NARROW = torch.bfloat16, torch.float16  # The engine stores these, and computes in float32.
FLOATS = torch.float32, *NARROW
NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in (*FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool)
}
BY_NAME = {name: dtype for dtype, name in NAMES.items()}


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def of_number(number: object) -> torch.dtype:
    if isinstance(number, float):
        return torch.get_default_dtype()
    return torch.bool if isinstance(number, bool) else torch.int64


def common(operands: Iterable[Any]) -> torch.dtype:
    """As `torch.result_type`: a scalar tensor, and then a number, count only by their kind."""
    ranks: list[list[torch.dtype]] = [[], [], []]
    for x in operands:
        if hasattr(x, "dtype"):
            ranks[0 if x.shape else 1].append(x.dtype)
        else:
            ranks[2].append(of_number(x))
    return max((functools.reduce(torch.promote_types, each) for each in ranks if each), key=_kind)


def floating(dtype: torch.dtype) -> torch.dtype:
    """Of the result of an op such as `exp`."""
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def summed(dtype: torch.dtype) -> torch.dtype:
    """Of a sum or a product."""
    return dtype if dtype.is_floating_point else torch.int64
