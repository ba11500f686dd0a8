"""Runs a compiled model beside a copy in eager, under one seed."""

import copy

import torch
from helpers import assert_close, fused


def _both(model, observe, options):
    seen = []
    for wrap in (lambda own: fused(own, **{"strict": False} | options), lambda own: own):
        own = copy.deepcopy(model)
        torch.manual_seed(1)
        seen.append((observe(own, wrap(own)), torch.rand(3)))
    return seen


def assert_same_result(model, *inputs, **options):
    """Values, strides and the state of the generator."""

    def observe(_, call):
        with torch.no_grad():
            return [call(x) for x in inputs]

    got, expected = _both(model, observe, options)
    assert_close(got, expected)
    assert [y.stride() for y in got[0]] == [y.stride() for y in expected[0]]


def assert_same_gradients(model, *inputs, step=lambda call, x: call(x), **options):
    """`step` makes the result, and may do more before the backward pass."""

    def observe(own, call):
        seen = []
        for x in inputs:
            y = step(call, x.clone())
            y.backward(torch.linspace(-1, 2, y.numel()).view(y.shape))
            seen += [y.detach(), {name: p.grad for name, p in own.named_parameters()}]
            own.zero_grad()
        return seen, list(own.buffers())

    got, expected = _both(model, observe, options)
    assert_close(got, expected)
    assert not any(g.isnan().any() for g in got[0][0][1].values() if g is not None)


def saved_sizes(call, *inputs):
    """The number of elements of each tensor that a warm call saves for its backward pass."""
    call(*inputs)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()) or x, lambda x: x
    ):
        call(*inputs)
    return sizes
