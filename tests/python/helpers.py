import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from tailfuse._options import Options
from tailfuse.torch.partition import partition

ROOT = Path(__file__).parents[2]


def sampled(cases, *, keep, mark=pytest.mark.slow):
    """The cases of a sweep, of which `make test` runs those in `keep`."""
    return [case if case in keep else pytest.param(case, marks=mark) for case in cases]


def model_of(forward, **parts):
    """A module of a class of its own, with random norm parameters."""
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(model, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)
    with torch.no_grad():
        for norm in (m for m in model.modules() if "Norm" in type(m).__name__):
            for tensor in norm.parameters():
                tensor.normal_()
            if getattr(norm, "running_var", None) is not None:
                norm.running_mean.normal_()
                norm.running_var.uniform_(0.5, 2)
    return model


def network():
    """A little of every kind of block that real networks have."""

    def forward(m, x):
        x = F.relu(m.norm(m.stem(x)))
        y = m.project(F.relu6(m.depthwise(F.max_pool2d(x, 3, 2, 1))))
        y = m.refine(F.pad(F.silu(m.group_norm(y)), (1, 1, 1, 1), "reflect")) + y
        grown = m.smooth(F.interpolate(y, scale_factor=2))
        shuffled = m.prelu(F.pixel_shuffle(m.widen(y), 2))
        return m.last(torch.cat([x, grown, shuffled], 1))[..., 1:].tanh()

    return model_of(
        forward,
        stem=nn.Conv2d(3, 16, 3, padding=1, bias=False),
        norm=nn.BatchNorm2d(16),
        depthwise=nn.Conv2d(16, 16, 3, padding=1, groups=16),
        project=nn.Conv2d(16, 8, 1),
        group_norm=nn.GroupNorm(2, 8),
        refine=nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 3)),
        smooth=nn.Conv2d(8, 8, 3, padding=1),
        widen=nn.Conv2d(8, 20, 1),
        prelu=nn.PReLU(5),
        last=nn.Conv2d(29, 2, 3, padding=2, dilation=2),
    ).eval()


def layouts(x):
    """The same values: contiguous, channels last, axes reversed, and a slice of channels last."""
    axes = list(range(x.dim()))
    wide = torch.cat([x, x], 1).movedim(1, -1).contiguous().movedim(-1, 1)
    reverse = x.permute(axes[::-1]).contiguous().permute(axes[::-1])
    return [x, x.movedim(1, -1).contiguous().movedim(-1, 1), reverse, wide[:, x.shape[1] :]]


def fused(model, *, dynamic=None, **options):
    """Strict by default, so that a test cannot pass by falling back."""
    return torch.compile(
        model, backend="tailfuse", dynamic=dynamic, options={"strict": True} | options
    )


def assert_close(got, expected):
    torch.testing.assert_close(
        got, expected, atol=1e-4, rtol=1e-4, equal_nan=True, check_dtype=False
    )


def significant_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_like_eager(model, *inputs, **options):
    """Values and buffers against float64, strides against float32 eager."""
    exact = copy.deepcopy(model).double()
    with torch.no_grad():
        eager = copy.deepcopy(model)(*inputs)
        expected = exact(*(x.double() for x in inputs))
        got = fused(model, **options)(*inputs)
    assert_close(got, expected)
    assert_close(list(model.buffers()), list(exact.buffers()))
    assert got.dtype == eager.dtype
    assert significant_strides(got) == significant_strides(eager)


def assert_same_tensors(got, expected):
    """Types and strides too. Integers must be equal."""
    for x, y in zip(pytree.tree_leaves(got), pytree.tree_leaves(expected), strict=True):
        tolerance = 1e-4 if y.is_floating_point() else 0
        torch.testing.assert_close(x, y, atol=tolerance, rtol=tolerance, equal_nan=True)
        assert significant_strides(x) == significant_strides(y)


def through_engine(function, *inputs, may_fall_back=False):
    """Skips Dynamo, which would take most of a property test's time."""
    module, fallbacks = partition(
        make_fx(torch.func.functionalize(lambda *args: function(*args)))(*inputs),
        Options(strict=True),
    )
    assert may_fall_back or not fallbacks, fallbacks
    return module(*inputs)
