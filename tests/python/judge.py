"""Decide whether a compiled model's result is as good as an honest float32 one.

    reference = Reference(model, inputs)    # before anything runs: it works on copies
    ratio = reference.ratio(compiled(*inputs))

`judge(got, model, inputs)` does both for a model and inputs still in their starting state,
and `run_case(factory, compile_fn)` runs a whole case. A ratio of at most 1 passes.

The ratio is `inf` unless structure, shape, dtype and the positions of NaN, +Inf and -Inf
equal float32 eager's. Otherwise it is the largest `|got - ref| / allowed`, where `ref` is the
float64 result and

    allowed = max(1e-4 + 1e-4 * |ref|, 4 * largest eager error in the neighbourhood).

The neighbourhood is not spatial. The overall maximum, or one over a window, would let the
large rounding error at an outlier excuse the very elements that Winograd or Strassen spoil.
An element's own error is no good either, as it can be near zero by luck. So eager is run
again several times with inputs and parameters moved by up to one part in a million, about
what a long serial sum loses. These runs count as eager errors and measure how noisy each
element is; its neighbourhood is all elements at most twice as noisy.
"""

import copy
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

ATOL = 1e-4
RTOL = 1e-4
SLACK = 4.0
JITTER = 2.0**-20
JITTERED_RUNS = 8
NEIGHBOURHOOD = 2.0


def _jitter(tensor: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.empty(tensor.shape, dtype=torch.float64).uniform_(-1, 1, generator=generator)
    return (tensor.double() * (1 + JITTER * noise)).to(tensor.dtype)


def _run(
    model: nn.Module, inputs: Sequence[Tensor], change: Callable[[Tensor], Tensor]
) -> tuple[object, list[Tensor]]:
    """Run on copies whose float tensors went through `change`; return result and final state."""
    model, inputs = copy.deepcopy((model, tuple(t.detach() for t in inputs)))
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers(), *inputs):
            if tensor.is_floating_point():
                tensor.data = change(tensor.data)
        return model(*inputs), [*inputs, *model.buffers()]


def _allowed(exact: Tensor, samples: Sequence[Tensor]) -> Tensor:
    """Return the error allowed for each element, given float32 eager samples of it."""
    errors = torch.stack([(s.double() - exact).abs().flatten() for s in samples])
    errors = errors.nan_to_num(nan=0.0, posinf=0.0)
    noise = errors.square().mean(0).sqrt()
    ranked, order = noise.sort()
    worst_so_far = errors.amax(0)[order].cummax(0).values
    last = torch.searchsorted(ranked, NEIGHBOURHOOD * noise, right=True) - 1
    local = worst_so_far[last].reshape(exact.shape)
    return torch.maximum(ATOL + RTOL * exact.abs(), SLACK * local)


def _compare(got: object, exact: Tensor, samples: Sequence[Tensor]) -> tuple[float, str]:
    eager = samples[0]
    if not isinstance(got, Tensor):
        return math.inf, f"{type(got).__name__} instead of a tensor"
    if (got.shape, got.dtype) != (eager.shape, eager.dtype):
        return math.inf, f"{got.dtype}{list(got.shape)} instead of {eager.dtype}{list(eager.shape)}"
    got = got.detach()
    if not eager.is_floating_point():
        return (0.0, "equal") if torch.equal(got, eager) else (math.inf, "integers differ")
    for name, test in (("NaN", torch.isnan), ("+Inf", torch.isposinf), ("-Inf", torch.isneginf)):
        if wrong := int((test(got) != test(eager)).sum()):
            return math.inf, f"{name} positions differ in {wrong} elements"
    finite = eager.isfinite()
    if not finite.any():
        return 0.0, "no finite elements"
    exact = torch.where(exact.isfinite(), exact, eager.double())
    ratios = torch.where(finite, (got.double() - exact).abs() / _allowed(exact, samples), 0.0)
    at = tuple(int(i) for i in torch.unravel_index(ratios.argmax(), ratios.shape))
    return float(ratios[at]), f"{float(got[at]):.8g} for {float(exact[at]):.8g} at {at}"


class Reference:
    """What one call of a float32 model should produce. Never changes its arguments."""

    def __init__(self, model: nn.Module, inputs: Sequence[Tensor]) -> None:
        generator = torch.Generator().manual_seed(0)
        self._exact = _run(model, inputs, Tensor.double)
        self._samples = [_run(model, inputs, lambda t: t)]
        for _ in range(JITTERED_RUNS):
            self._samples.append(_run(model, inputs, lambda t: _jitter(t, generator)))

    def _worst(self, got: object, part: int, label: str) -> tuple[float, str]:
        leaves, structure = tree_flatten(got)
        exact, expected = tree_flatten(self._exact[part])
        if structure != expected:
            return math.inf, f"{label} structure differs"
        samples = zip(*(tree_flatten(sample[part])[0] for sample in self._samples), strict=True)
        verdicts = [_compare(*row) for row in zip(leaves, exact, samples, strict=True)]
        named = [(ratio, f"{label} {i}: {why}") for i, (ratio, why) in enumerate(verdicts)]
        return max(named, default=(0.0, f"no {label}"))

    def explain(self, got: object) -> tuple[float, str]:
        """Return the ratio for a result, and a line about its worst element."""
        return self._worst(got, 0, "output")

    def explain_state(self, model: nn.Module, inputs: Sequence[Tensor]) -> tuple[float, str]:
        """Like `explain`, for the inputs and buffers as the call left them."""
        return self._worst([*inputs, *model.buffers()], 1, "input or buffer")

    def ratio(self, got: object) -> float:
        """Return the ratio for a result; at most 1 passes."""
        return self.explain(got)[0]


def judge(got: object, model: nn.Module, inputs: Sequence[Tensor]) -> float:
    """Return the ratio for `got`; `model` and `inputs` must be as they were before the call."""
    return Reference(model, inputs).ratio(got)


def run_case(
    factory: Callable[[], tuple[nn.Module, tuple[Tensor, ...]]],
    compile_fn: Callable[[nn.Module], Callable[..., object]],
) -> tuple[float, str]:
    """Compile and run one case, judging its outputs and its effect on inputs and buffers."""
    model, inputs = factory()
    reference = Reference(model, inputs)
    torch.compiler.reset()
    with torch.no_grad():
        got = compile_fn(model)(*inputs)
    return max(reference.explain(got), reference.explain_state(model, inputs))
