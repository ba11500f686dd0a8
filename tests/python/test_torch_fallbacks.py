"""Nothing is lost by compiling: fallbacks run as written, and so do tiny regions."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_tensors, fused
from torch.profiler import ProfilerActivity, profile

import tailfuse
from tailfuse.torch import names


def warm_events(call, *inputs):
    call(*inputs)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        call(*inputs)
    return recorded.events()


def runs_in_the_engine(call, *inputs):
    return any(event.name.startswith(names.REGION) for event in warm_events(call, *inputs))


def allocated(call, *inputs):
    return sum(max(event.self_cpu_memory_usage, 0) for event in warm_events(call, *inputs))


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), "upsample_bilinear2d"),
        (lambda x: F.interpolate(x, 3, mode="bicubic", antialias=True), "_upsample_bicubic2d_aa"),
        (lambda x: F.glu(x, 1), "glu"),
        (lambda x: F.hardshrink(x), "hardshrink"),
        (
            lambda x: F.multilabel_margin_loss(x[0, 0], torch.ones(4, 4, dtype=torch.long)),
            "multilabel_margin_loss_forward",
        ),
    ],
)
def test_an_op_falls_back_whole(function, op):
    x = torch.randn(1, 2, 4, 4, dtype=torch.float64, requires_grad=True)
    assert tailfuse.explain(function, x).fallback_ops == [f"aten.{op}.default"]
    results = [call(x).sum() for call in (fused(function, strict=False), function)]
    assert_same_tensors(*([y, *torch.autograd.grad(y, x)] for y in results))


def set_slice(cache, new, i):
    cache[:3, 3:5, 1:] = new[:3, :, 1:]
    return cache.sum(1)


def copy_twice(cache, new, i):
    cache.index_copy_(1, i, new)
    cache[0, i] += new[1]
    return cache.amax(1)


def fill_rows(cache, new, i):
    rows = cache * 2
    for row in range(4):
        rows[:, row] = new[:, 0] * row
    return rows


def stores(cache):
    return cache, torch.randn(4, 2, 64), torch.tensor([7, 2])


@pytest.mark.parametrize(("function", "copies"), [(set_slice, 0), (copy_twice, 0), (fill_rows, 1)])
@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_a_small_store_does_not_copy_a_large_tensor(function, copies, dynamic):
    fast = fused(function, strict=False, dynamic=dynamic)
    cache, *rest = stores(torch.randn(4, 1000, 64))
    twin = cache.clone()
    assert_same_tensors((fast(cache, *rest), cache), (function(twin, *rest), twin))
    assert allocated(fast, cache, *rest) < (copies + 0.5) * cache.nbytes
    assert_same_tensors(fused(function)(cache.clone(), *rest), function(cache.clone(), *rest))


def old_values_are_read(cache, new, i):
    changed = cache.index_copy(1, i, new)
    gap = (changed - cache).sum(1)
    cache.copy_(changed)
    return gap


def new_values_are_returned(cache, new, i):
    changed = cache.index_copy(1, i, new)
    cache.copy_(changed)
    return changed[1:]


def a_view_outlives_the_store(cache, new, i):
    doubled = cache * 2
    return doubled[:, 7], doubled.index_copy(1, i, new)


def the_source_is_a_view(cache, new, i):
    doubled = cache * 2
    return doubled.slice_scatter(doubled[:, :4], 1, 1, 5), cache.index_copy(1, i, new)


@pytest.mark.parametrize(
    "function",
    [old_values_are_read, new_values_are_returned, a_view_outlives_the_store, the_source_is_a_view],
)
@torch.no_grad()
def test_a_store_leaves_alone_what_is_still_needed(function):
    cache, *rest = stores(torch.randn(4, 1000, 64))
    twin = cache.clone()
    got, expected = fused(function, strict=False)(cache, *rest), function(twin, *rest)
    assert_same_tensors((got, cache), (expected, twin))
    cache.zero_()
    assert_same_tensors(got, expected)


@torch.no_grad()
def test_a_region_too_small_to_pay_stays_in_eager():
    def function(x):
        return x.relu() + 1

    fast, tiny, large = (
        fused(function, strict=False, dynamic=True),
        torch.randn(8),
        torch.randn(9999),
    )
    assert [runs_in_the_engine(fast, x) for x in (tiny, large, tiny)] == [False, True, False]
    assert torch.equal(fast(tiny), function(tiny))
    assert runs_in_the_engine(fused(function), tiny)
    assert runs_in_the_engine(fused(lambda x: function(function(x)), strict=False), tiny)
    report = tailfuse.explain(function, tiny)
    assert "but for 1 region too small to pay" in report.summary
    assert report.fallback_ops == []
    assert "too small" not in str(tailfuse.explain(function, large))


def test_a_tiny_region_names_an_index_out_of_range_too():
    with pytest.raises(IndexError, match=r"aten\.embedding\.default: index 9 is out of range"):
        fused(F.embedding, strict=False)(torch.tensor([9]), torch.ones(3, 2))
