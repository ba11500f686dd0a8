"""Attention alone, as the sequence grows."""

import functools
import math
from collections.abc import Callable

import torch
from harness import Times, best_turns, resident_growth
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tailfuse import _core

HEADS, DEPTH = 8, 64
LENGTHS = (1_000, 10_000)


def _spelled(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
    later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(later, -math.inf).softmax(-1) @ v


_CAUSAL = functools.partial(scaled_dot_product_attention, is_causal=True)
FORMS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {  # Ours, and eager's best.
    "no mask": (scaled_dot_product_attention, scaled_dot_product_attention),
    "causal": (_CAUSAL, _CAUSAL),
    "causal, spelled out": (_spelled, _CAUSAL),
}


@torch.no_grad()
def measure(form: str, length: int) -> tuple[int, Times]:
    """The bytes by which a call raises the resident memory, and the times."""
    ours, eager = FORMS[form]
    given = [torch.randn(1, HEADS, length, DEPTH) for _ in range(3)]
    fast = torch.compile(lambda *x: ours(*x), backend="tailfuse", options={"strict": True})
    torch.testing.assert_close(fast(*given), eager(*given), rtol=1e-4, atol=1e-4)
    _core.empty_cache()
    growth = resident_growth(lambda: fast(*given))
    calls = {"eager": functools.partial(eager, *given), "tailfuse": functools.partial(fast, *given)}
    return growth, best_turns(calls, 0.2)
