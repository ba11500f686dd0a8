"""The rule for 16 bits: eager's types and strides, and at most 1.25 times its RMS error."""

import copy
import math
from typing import NamedTuple

import torch
from helpers import significant_strides
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tailfuse.torch.dtypes import NARROW

MOST = 1.25


class Mode(NamedTuple):
    """A model that is converted to a type, or stays float32 under autocast to it."""

    dtype: torch.dtype
    autocast: bool = False

    def __str__(self):
        return "autocast-" * self.autocast + str(self.dtype).removeprefix("torch.")

    def convert(self, tree):
        return tree if self.autocast else converted(tree, self.dtype)

    def context(self):
        return torch.autocast("cpu", self.dtype, enabled=self.autocast)


CONVERTED = [Mode(dtype) for dtype in NARROW]
MODES = [*CONVERTED, *(Mode(dtype, autocast=True) for dtype in NARROW)]


def converted(tree, dtype):
    """Copies of the modules and the floats in it."""

    def one(x):
        if isinstance(x, torch.nn.Module):
            return copy.deepcopy(x).to(dtype)
        return x.to(dtype, copy=True) if torch.is_tensor(x) and x.is_floating_point() else x

    return pytree.tree_map(one, tree)


class _Pool3dIn16Bits(TorchDispatchMode):
    """Eager has none on the CPU. This one rounds once."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.avg_pool3d.default and args[0].dtype in NARROW:
            return op(args[0].float(), *args[1:]).to(args[0].dtype)
        return op(*args, **(kwargs or {}))


def _rms(x):
    largest = float(x.abs().max()) if x.numel() else 0  # The square of float64's would overflow.
    return largest and largest * math.sqrt((x / largest).square().mean())


def error_ratio(got, eager, exact):
    """Of one tensor. Where eager or float64 is not finite, either's value or a finite one does."""
    got, eager, exact = (x.detach().double() for x in (got, eager, exact))
    finite = eager.isfinite() & exact.isfinite()
    matches = [torch.isclose(got, x, 0, 0, equal_nan=True) for x in (eager, exact)]
    if not torch.where(
        exact.isfinite(), got.isfinite() | matches[0], matches[0] | matches[1]
    ).all():
        return math.inf
    error = _rms((got - exact)[finite])
    allowed = max(_rms((eager - exact)[finite]), 2**-24 * _rms(exact[finite]))
    return error and (error / allowed if allowed else math.inf)


def assert_within_rule(got, eager, exact):
    """Returns the worst ratio. A result of another type must equal eager's or float64's."""
    worst = 0
    leaves = (pytree.tree_leaves(each) for each in (got, eager, exact))
    for i, (x, y, z) in enumerate(zip(*leaves, strict=True)):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        assert significant_strides(x) == significant_strides(y)
        if not x.is_floating_point():
            assert ((x == y) | (x == z)).all()
        elif x.dtype in NARROW or not torch.allclose(x.double(), z.double(), 1e-6, 1e-6):
            ratio = error_ratio(x, y, z)
            assert ratio <= MOST, f"result {i} has {ratio:.3f} times eager's error"
            worst = max(worst, ratio)
    return worst


def _observed(function, model, inputs):
    torch.manual_seed(1)
    return function(*inputs), list(model.buffers()) if hasattr(model, "buffers") else []


def check_model(model, inputs, mode, compile_it):
    """Results and buffers. The model may be a function."""
    model, inputs = mode.convert((model, inputs))
    twin, own = copy.deepcopy(model), copy.deepcopy(model)
    wide, wide_inputs = converted((model, inputs), torch.float64)
    exact = _observed(wide, wide, wide_inputs)
    with mode.context():
        try:
            eager = _observed(twin, twin, inputs)
        except NotImplementedError:
            with _Pool3dIn16Bits():
                eager = _observed(model, model, inputs)
        got = _observed(compile_it(own), own, inputs)
    return assert_within_rule(got, eager, exact)
