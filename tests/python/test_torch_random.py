"""Random programs of fused ops, fallbacks, views, mutation and graph breaks, against eager."""

import contextlib
import random
import warnings
import zlib
from dataclasses import replace

import pytest
import torch
from helpers import assert_close, sampled, significant_strides
from pointwise_calls import CALLS
from torch._dynamo.utils import counters
from torch_programs import MUTATIONS, TYPED, draw

from tailfuse.torch import in_place, joint, saving_costs, small, stretches

NO_GRADIENTS = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]
# For any other reason to leave a whole function to eager, a program fails.
PYTORCH_CANNOT_TRACE = ".*(modified by an inplace operation|as_strided has other|internal overlap)"


@pytest.fixture(autouse=True)
def _as_if_large(monkeypatch, request):
    """These tensors are tiny. Half of the programs take the paths that large ones would."""
    if zlib.crc32(request.node.name.encode()) % 2:
        monkeypatch.setattr(small, "are_small", lambda _: False)
        monkeypatch.setattr(in_place, "_LEAST_SPARED", -1 << 20)
        monkeypatch.setattr(joint, "_LEAST_INNER_CHANNELS", 1)
        monkeypatch.setattr(stretches, "_LEAST_FREED", 0)
        monkeypatch.setattr(saving_costs, "_CHEAP_TERMS", 1)


def observe(program, function, *, overwrites, **variation):
    """All that a caller can see. It `overwrites` some tensors before the backward pass."""
    leaves, (state, *inputs) = program.arguments(**variation)
    torch.manual_seed(1)
    results = function(state, *inputs)
    seen = {
        "results": [y.detach().clone() for y in results],
        "arguments": [x.detach().clone() for x in (*state, *inputs)],
    }
    losses = [
        (y * torch.linspace(-1, 2, y.numel()).view(y.shape)).sum()
        for y in results
        if y.requires_grad
    ]
    tensors = dict(enumerate(state)) | {"v0": inputs[0], "v1": inputs[1]}
    tensors |= dict(zip(program.results, results, strict=True))
    for name in overwrites:
        tensors[name].detach().fill_(3)
    if losses:
        sum(losses).backward()
    seen["gradients"] = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
    seen["next draw"] = torch.rand(3)
    return seen, [significant_strides(y) for y in results]


def try_eager(program, **settings):
    try:
        return observe(program, program.function(), **settings)
    except (RuntimeError, ValueError):
        return None


def what_eager_lets_change(program):
    """With every value as a result: a compiled graph goes back through its unused results too."""
    whole = replace(program, results=program.values)
    names = [*range(len(program.state)), "v0", "v1", *program.results]
    expected = try_eager(whole, overwrites=[])[0]["gradients"]

    def is_harmless(name):
        seen = try_eager(whole, overwrites=[name])
        return seen and all(map(torch.equal, seen[0]["gradients"], expected))

    return list(filter(is_harmless, names))


def is_well_conditioned(program, more_rows):
    """Eager's answers hardly move with the last bits of the arguments."""
    exact, moved = (
        try_eager(program, overwrites=[], more_rows=more_rows, noise=noise) for noise in (0, 3e-7)
    )
    try:
        torch.testing.assert_close(moved and moved[0], exact and exact[0], atol=2e-5, rtol=2e-5)
    except AssertionError:
        return False
    return exact is not None


def check(seed, favoured=()):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while not is_well_conditioned(program := draw(rng, favoured), 0):
        pass
    print(program, program.layouts, f"{program.gradients=} {program.dynamic=}", sep="\n")
    overwrites = what_eager_lets_change(program) if program.gradients else []
    options = {"freeze": not program.gradients and rng.random() < 0.3}
    dynamic = rng.choice([True, None]) if program.dynamic else False
    fast = torch.compile(program.function(), backend="tailfuse", dynamic=dynamic, options=options)
    graphs = counters["aot_autograd"]["total"]
    for more_rows in (0, 2) if program.dynamic and is_well_conditioned(program, 2) else (0,):
        settings = {"overwrites": [] if more_rows else overwrites, "more_rows": more_rows}
        expected, expected_strides = observe(program, program.function(), **settings)
        with (
            warnings.catch_warnings(action="error", category=RuntimeWarning),
            torch._functorch.config.patch(activation_memory_budget=rng.choice([0.0, 1.0, 1.0])),
            contextlib.nullcontext() if program.gradients else rng.choice(NO_GRADIENTS)(),
        ):
            warnings.filterwarnings("ignore", PYTORCH_CANNOT_TRACE)
            got, strides = observe(program, fast, **settings)
        assert_close(got, expected)
        assert strides == expected_strides
    assert counters["aot_autograd"]["total"] > graphs


@pytest.mark.parametrize("seed", sampled(range(50), keep=range(25)))
def test_program(seed):
    check(seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(50, 1000))
def test_more_programs(seed):
    check(seed)


@pytest.mark.long
@pytest.mark.parametrize("op", [op for op in CALLS if CALLS[op]])
def test_program_rich_in_a_pointwise_op(op):
    check(zlib.crc32(op.encode()), CALLS[op])


@pytest.mark.long
@pytest.mark.parametrize("seed", range(1000, 1300))
def test_program_rich_in_types_or_stores(seed):
    check(seed, TYPED if seed % 3 else MUTATIONS)
