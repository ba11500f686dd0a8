"""The rule for gradients: within 1e-4 of the norm against float64, or four times eager's error."""

import contextlib
import copy

import torch
from helpers import fused
from narrow import converted
from torch.utils import _pytree as pytree

from tailfuse._report import Report
from tailfuse.torch.recording import current_report

TINY = 2.0**-30  # So that no absolute tolerance could pass for a relative one.


@contextlib.contextmanager
def reported():
    """What both passes do meanwhile."""
    token = current_report.set(report := Report())
    try:
        yield report
    finally:
        current_report.reset(token)


def gradients(model, call, inputs, scale=TINY):
    """Of the floats among the inputs, and of the parameters."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    leaves = [*inputs, *(model.parameters() if hasattr(model, "parameters") else ())]
    torch.manual_seed(1)
    results = pytree.tree_leaves(call(*inputs))
    generator = torch.Generator().manual_seed(2)
    given = [(scale * torch.randn(y.shape, generator=generator)).to(y.dtype) for y in results]
    wanted = [x for x in leaves if x.requires_grad]
    return torch.autograd.grad(results, wanted, given, materialize_grads=True)


def excess(got, eager, exact):
    """The worst error, as a share of what the rule allows."""
    shares = [0]
    for ours, theirs, true in zip(got, eager, exact, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        error, allowed = (ours - true).norm(), max(1e-4 * true.norm(), 4 * (theirs - true).norm())
        shares.append(error and float((error / allowed).nan_to_num(torch.inf)))
    return max(shares)


def worst(model, inputs, call=None, left_to_pytorch=(), scale=TINY, context=contextlib.nullcontext):
    """That share for a model or a function. Both passes must run in the engine, but for these."""
    wide, wide_inputs = converted((model, inputs), torch.float64)
    exact = gradients(wide, wide, wide_inputs, scale)
    twin = copy.deepcopy(model)

    def within(function):
        def run(*given):
            with context():
                return function(*given)

        return run

    eager = gradients(twin, within(twin), inputs, scale)
    with reported() as report:
        got = gradients(model, within(fused(model) if call is None else call), inputs, scale)
    assert {op for op, _ in report._fallbacks} == set(left_to_pytorch), report._fallbacks
    return excess(got, eager, exact)
