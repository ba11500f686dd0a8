"""PyTorch in float64 as the judge of a model, with operands rounded as TF32 rounds them."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tailfuse.bench.check import TOLERANCE

aten = torch.ops.aten


class _RoundedOperands(TorchDispatchMode):
    def __init__(self, convolutions: bool, linear: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._positions: dict[Any, tuple[int, int]] = {}
        if convolutions:
            self._positions[aten.convolution.default] = (0, 1)
        if linear:
            self._positions |= {aten.mm.default: (0, 1), aten.addmm.default: (1, 2)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = list(args)
        for i in self._positions.get(func, ()):
            bits = args[i].float().view(torch.int32)
            bits = (bits + 0xFFF + ((bits >> 13) & 1)) & ~0x1FFF
            args[i] = bits.view(torch.float32).double()
        return func(*args, **(kwargs or {}))


def exact(model: nn.Module, inputs: Sequence[Any], tf32: tuple[bool, bool]) -> Any:
    """`tf32` says whether to round for convolutions, and for linear layers."""
    wide = copy.deepcopy(model).double()
    inputs = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
    with torch.no_grad(), _RoundedOperands(*tf32):
        return wide(*inputs)


def error_ratio(got: Any, expected: Any) -> float:
    """The largest error as a share of the tolerance. At most 1 passes."""
    worst = 0.0
    ours: Tensor
    for ours, theirs in zip(pytree.tree_leaves(got), pytree.tree_leaves(expected), strict=True):
        if ours.shape != theirs.shape:
            return float("inf")
        ratios = (ours - theirs).abs() / (TOLERANCE + TOLERANCE * theirs.abs())
        same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        ratios = ratios.nan_to_num(float("inf"), float("inf")).masked_fill(same, 0)
        worst = max(worst, float(ratios.max()) if ratios.numel() else 0.0)
    return worst
