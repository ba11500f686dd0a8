"""Calls of PyTorch's namesake for each pointwise op in the op table, as source text."""

import torch
import torch.nn.functional as F

from tailfuse import _core


def _eager_accepts(call):
    x = torch.ones(2)
    try:
        eval(call.format(x="x", y="x"), {"torch": torch, "F": F, "x": x})
    except (AttributeError, RuntimeError, TypeError):
        return False
    return True


def _calls(op, operands):
    """With PyTorch's defaults, with numbers and with tensors, as far as it takes those."""
    function = f"F.{op}" if hasattr(F, op) else f"torch.{op}"
    endings = ([], ["0.3", "0.7"][: operands - 1], ["{y}"] * (operands - 1))
    calls = dict.fromkeys(f"{function}({', '.join(['{x}', *ending])})" for ending in endings)
    return list(filter(_eager_accepts, calls))


# In a call, {x} and {y} stand for tensors. The list is empty for an op that has no namesake.
CALLS = {op: _calls(op, operands) for op, operands in _core.ops(pointwise=True).items()}
