"""Compiled functions whose shapes change from call to call."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch.nn import functional

from tailfuse import _core
from tailfuse.torch import strides
from tailfuse.torch.strides import Layout

SHAPES = [(2, 6, 8, 12), (3, 6, 9, 7), (5, 6, 4, 14), (2, 6, 13, 22), (7, 6, 5, 5)]
CONV, NORM, LINEAR = nn.Conv2d(6, 6, 3, 2, 1), nn.BatchNorm2d(6).eval(), nn.Linear(6, 6)
FUNCTIONS = {
    "conv": lambda x: functional.max_pool2d(NORM(CONV(x)).relu(), 2, ceil_mode=True),
    "rows": lambda x: functional.layer_norm(LINEAR(x.flatten(2).transpose(1, 2)), [6]),
    "heads": lambda x: x.tanh().view(x.shape[0], 2, 3, -1).permute(0, 3, 1, 2).contiguous(),
    "slices": lambda x: torch.cat([x[..., 1:], x[..., -1, None].exp()], 3)[:, :, ::2] + 1,
    "halves": lambda x: torch.mul(*x.exp().chunk(2, 1)).unsqueeze(1).expand(-1, 2, -1, -1, -1) + 1,
    "upsampling": lambda x: functional.interpolate(CONV(x), scale_factor=2.0),
    "padding": lambda x: functional.pad(x, (1, 2, 2, 1), mode="reflect").mean((2, 3)),
    "dropout": lambda x: torch.native_dropout(x.sigmoid(), 0.5, True)[0],
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
@torch.no_grad()
def test_a_region_is_translated_once_for_each_of_dynamos_graphs(name, layout, torch_translations):
    function = FUNCTIONS[name]
    options = {"strict": True, "freeze": layout == torch.channels_last}
    fast = torch.compile(function, backend="tailfuse", dynamic=True, options=options)
    for shape in SHAPES:
        x = torch.randn(shape).contiguous(memory_format=layout)
        with torch.random.fork_rng():
            got = fast(x)
        torch.testing.assert_close(got, function(x), rtol=1e-4, atol=1e-4, check_stride=True)
    graphs = len(_debug_get_cache_entry_list(function.__code__))
    # Older releases of PyTorch put more guards on that pool's sizes, with any backend.
    assert (
        len(torch_translations)
        == graphs
        < (5 if name == "conv" and torch.__version__ < "2.16" else 3)
    )

    torch.compiler.reset()
    plain = torch.compile(function, backend="aot_eager", dynamic=True)
    for shape in SHAPES:
        plain(torch.randn(shape).contiguous(memory_format=layout))
    assert graphs <= len(_debug_get_cache_entry_list(function.__code__))


@torch.no_grad()
def test_a_size_that_becomes_a_number_has_a_variant_for_each_value(torch_translations):
    def function(x):
        return (x / x.shape[1]).var(1)

    fast = torch.compile(function, backend="tailfuse", dynamic=True, options={"strict": True})
    for shape in ((2, 3), (4, 3), (4, 5), (6, 5), (7, 3)):
        torch.testing.assert_close(fast(x := torch.randn(shape)), function(x))
    assert len(torch_translations) == 2


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_regions_of_the_same_ops_share_a_translation_but_not_their_weights(
    freeze, torch_translations
):
    layers = [nn.Linear(40, 40) for _ in range(4)]

    def function(x):
        for layer, slope in zip(layers, (0.1, 0.1, 0.2, 0.1), strict=True):
            x = functional.leaky_relu(layer(x), slope).logcumsumexp(1)
        return x

    fast = torch.compile(function, backend="tailfuse", dynamic=True, options={"freeze": freeze})
    for rows in (30, 31, 30, 30, 64):
        x = torch.randn(rows, 40) / 10
        torch.testing.assert_close(fast(x), function(x), rtol=1e-4, atol=1e-4)
    assert len(torch_translations) == 2


@torch.no_grad()
def test_frozen_weights_keep_two_forms_over_many_shapes():
    conv, rng = nn.Conv2d(128, 128, 3, padding=1), random.Random(0)
    fast = torch.compile(conv, backend="tailfuse", dynamic=True, options={"freeze": True})
    before = _core.memory_use().in_use
    for _ in range(100):
        fast(torch.randn(1, 128, rng.randint(2, 20), rng.randint(21, 40)))
    assert 0 < _core.memory_use().in_use - before <= 2 * 64 / 9 * conv.weight.nbytes


@pytest.mark.parametrize("inference", [False, True])
def test_dynamos_graphs_of_one_function_share_their_packed_weights(inference):
    def function(x):
        return conv(x).relu() if x.shape[2] > 8 else conv(x).tanh()

    def check(function, height):
        fast = torch.compile(function, backend="tailfuse", options={"freeze": True})
        x = torch.randn(1, 128, height, 16)
        torch.testing.assert_close(fast(x), function(x), rtol=1e-4, atol=1e-4)
        return _core.memory_use().in_use

    with torch.inference_mode(inference), torch.no_grad():
        conv = nn.Conv2d(128, 128, 1)
        assert len({check(function, height) for height in (12, 14, 8)}) == 1
        assert len(_debug_get_cache_entry_list(function.__code__)) == 3
        conv.weight.mul_(2)
        for height in (8, 12, 14):
            check(function, height)
        conv.weight.data[5, 7] = 3  # Nothing notices this, but whatever is compiled anew sees it.
        check(lambda x: conv(x).relu(), 12)
        torch.compiler.reset()
        check(function, 12)


@pytest.mark.parametrize("name", ["conv", "rows", "slices"])
@torch.no_grad()
def test_dynamo_has_no_more_guards_than_for_aot_eager(name):
    def guards(backend):
        torch._dynamo.reset()
        torch.compile(FUNCTIONS[name], backend=backend, dynamic=True)(torch.randn(SHAPES[0]))
        (entry,) = _debug_get_cache_entry_list(FUNCTIONS[name].__code__)
        return len(entry.guard_manager.code_parts)

    assert 0 < guards("tailfuse") <= guards("aot_eager")


def test_a_reshape_has_the_strides_that_pytorch_gives_it():
    rng, extents = random.Random(0), (1, 2, 3, 4, 6, 12)
    shapes = [s for rank in range(5) for s in itertools.product(extents, repeat=rank)]
    by_size = {}
    for shape in shapes:
        by_size.setdefault(torch.Size(shape).numel(), []).append(shape)
    for _ in range(3000):
        x = torch.empty([2 * n for n in rng.choice(shapes)], device="meta")
        x = x[
            tuple(rng.choice([slice(None), slice(n // 2), slice(None, None, 2)]) for n in x.shape)
        ]
        x = x.permute(rng.sample(range(x.dim()), x.dim())) if rng.random() < 0.3 else x
        shape = rng.choice(by_size.get(x.numel(), [(x.numel(),)]))
        assert (
            strides.viewed(Layout(tuple(x.shape), x.stride()), shape) == x.reshape(shape).stride()
        )


def test_a_parameter_among_many_may_change_its_layout():
    model = nn.Sequential(*[nn.Linear(8, 8) for _ in range(10)])
    x = torch.randn(3, 8)
    with torch.no_grad():
        compiled = torch.compile(model, backend="tailfuse")
        torch.testing.assert_close(compiled(x), model(x))
        model[4].weight.data = torch.randn(8, 8).t()
        torch.testing.assert_close(compiled(x), model(x))
