import copy
import importlib
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

ROOT = Path(__file__).parents[2]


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


def shared_module(folder, name):
    """Import test data that only the maintainers' checkouts have beside them."""
    path = ROOT.parent / "shared" / folder
    if not (path / f"{name}.py").exists():
        pytest.skip(f"{path} is absent", allow_module_level=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path)
        patch.setattr(sys, "dont_write_bytecode", True)
        return importlib.import_module(name)
