"""Finds out how eager rounds the operands of a contraction, by giving it numbers that tell."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten

# For each contraction, where its input and its weights are among the arguments, and any bias.
CONTRACTIONS: dict[Any, tuple[int, int, int | None]] = {
    aten.convolution.default: (0, 1, 2),
    aten.mm.default: (0, 1, None),
    aten.addmm.default: (1, 2, 0),
}

_UNIT = 2.0**-10
_TIES = (1 + _UNIT / 2, 1 + 3 * _UNIT / 2)
# What each rule makes of the two ties, in half units above 1.
_RULES = {(1, 3): "none", (0, 4): "even", (2, 4): "away", (0, 2): "truncate"}


class _UpToContraction(fx.Interpreter):
    found: tuple[Any, list[Any]] | None = None  # The op and its arguments.

    def run_node(self, node: fx.Node) -> Any:
        if self.found is None and node.target in CONTRACTIONS:
            self.found = node.target, list(self.fetch_args_kwargs_from_env(node)[0])
        return None if self.found else super().run_node(node)


def _rules(op: Any, args: list[Any]) -> tuple[str | None, str | None]:
    x, w, bias = CONTRACTIONS[op]
    for i in (x, w, bias):  # Of the same shapes and strides, by which cuDNN picks its kernel.
        if i is not None and args[i] is not None:
            args[i] = torch.zeros_like(args[i])

    def half_units(value: float, weight: float) -> int:
        """With one weight that is not 0, the largest result is a single product."""
        args[x].fill_(value)
        args[w][tuple(n // 2 for n in args[w].shape)] = weight
        return round((float(op(*args).max()) - 1) * 2 / _UNIT)

    low, high = _TIES
    of_input = half_units(low, 1), half_units(high, 1)
    of_weights = half_units(1, low), half_units(1, high)
    return _RULES.get(of_input), _RULES.get(of_weights)


def observe(module: fx.GraphModule, args: Sequence[Any]) -> str | None:
    """The rule of the module's first contraction: "none", "even", "away" or "truncate".

    None if it follows none of them, or treats its two operands differently.
    """
    interpreter = _UpToContraction(module)
    interpreter.run(*args, enable_io_processing=False)
    if interpreter.found is None:
        return "none"
    op, operands = interpreter.found
    if any(x.numel() == 0 for x in operands if isinstance(x, torch.Tensor)):
        return "none"
    of_input, of_weights = _rules(op, operands)
    return of_input if of_input == of_weights else None
