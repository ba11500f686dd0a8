"""PyTorch in float64 as the judge of a model, with operands rounded as TF32 rounds them."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tailfuse.torch import dtypes, gpu, race
from tailfuse.torch.rounding import CONTRACTIONS

aten = torch.ops.aten


def _with_rounded_operands(op: Any, args: Sequence[Any], rule: str) -> list[Any]:
    """On CUDA, PyTorch has a kernel of its own for depthwise convolutions, which never rounds."""
    args = list(args)
    if op is aten.convolution.default and not args[6] and args[8] == args[0].shape[1] > 1:
        return args
    for i in CONTRACTIONS[op][:2] if rule != "none" else ():
        bits = args[i].float().view(torch.int32)
        carry = {"even": 0xFFF + ((bits >> 13) & 1), "away": 0x1000, "truncate": 0}[rule]
        args[i] = ((bits + carry) & ~0x1FFF).view(torch.float32).to(args[i].dtype)
    return args


@contextlib.contextmanager
def eager_with_tf32(rule: str) -> Iterator[None]:
    """The CPU's float32 contractions follow CUDA's flags, as a stand-in for cuDNN and cuBLAS."""

    def operands(op: Any, args: Sequence[Any]) -> list[Any]:
        rounds = gpu.tf32_flag_of(op)() and args[0].dtype == torch.float32
        return _with_rounded_operands(op, args, rule if rounds else "none")

    def convolution(*args: Any) -> Any:
        return aten._convolution(*operands(aten.convolution.default, args), *[False] * 4)

    def mm(*args: Any) -> Any:
        return torch.mm(*operands(aten.mm.default, args), out=args[0].new_empty(0))

    def addmm(*args: Any, **named: Any) -> Any:
        return torch.addmm(*operands(aten.addmm.default, args), **named, out=args[0].new_empty(0))

    def avg_pool3d(x: torch.Tensor, *rest: Any) -> Any:
        """The CPU lacks it for 16 bits, and CUDA does not."""
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return aten.avg_pool3d.out(wide, *rest, out=wide.new_empty(0)).to(x.dtype)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # Of kernels that are overridden.
            for kernel in (convolution, mm, addmm, avg_pool3d):
                library.impl(kernel.__name__, kernel, "CPU")
        yield


class _RoundedOperands(TorchDispatchMode):
    def __init__(self, rules: tuple[str, str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rules = rules

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in CONTRACTIONS:
            rule = self._rules[func is not aten.convolution.default]
            args = _with_rounded_operands(func, args, rule)
        return func(*args, **(kwargs or {}))


def exact(model: nn.Module, inputs: Sequence[Any], tf32: tuple[bool, bool]) -> Any:
    """`tf32` says whether to round for convolutions, and for linear layers. Ties go to even."""
    wide = copy.deepcopy(model).double()
    inputs = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
    with (
        torch.no_grad(),
        _RoundedOperands(("even" if tf32[0] else "none", "even" if tf32[1] else "none")),
    ):
        return wide(*inputs)


def _before_rounding(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Of the values that round to a result of 16 bits, those that are nearest to the exact ones."""
    if got.dtype not in dtypes.NARROW or expected.dtype != torch.float64:
        return got
    limits = (torch.full_like(got, side) for side in (-torch.inf, torch.inf))
    low, high = ((got.double() + got.nextafter(limit).double()) / 2 for limit in limits)
    return expected.clamp(low, high)


def error_ratio(got: Any, expected: Any) -> float:
    """The largest error as a share of the tolerance. At most 1 passes."""
    ours, theirs = pytree.tree_leaves(got), pytree.tree_leaves(expected)
    if [y.shape for y in ours] != [y.shape for y in theirs]:
        return float("inf")
    return race.difference(list(map(_before_rounding, ours, theirs)), theirs)
