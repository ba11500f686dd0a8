"""Makes a second derivative through a compiled graph an error, whatever it is taken for.

PyTorch raises one only on the way to a tensor that the forward pass has saved. For any other, such
as a bias, it would leave that term out.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tailfuse._core import Error

_COMPILED = "CompiledFunctionBackward"
_WHY = "a gradient of a compiled model cannot be differentiated; call the model uncompiled"


class _Anchor(torch.autograd.Function):
    """An empty tensor that depends on all these, and keeps none of them."""

    @staticmethod
    def forward(_: Any, *inputs: Tensor) -> Tensor:
        return inputs[0].new_empty(0)

    @staticmethod
    def backward(_: Any, *gradients: Any) -> Any:
        raise Error(_WHY)


class _Final(torch.autograd.Function):
    """The same gradient, tied to an anchor."""

    @staticmethod
    def forward(_: Any, gradient: Tensor, anchor: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(_: Any, *gradients: Any) -> Any:
        raise Error(_WHY)


def _node_behind(results: Sequence[Any], first: int) -> Any:
    """Made after the one numbered `first`, as a result may also be a view of an input."""
    for y in results:
        for each in (y, y._base) if isinstance(y, Tensor) else ():
            node = None if each is None else each.grad_fn
            if node is not None and node.name() == _COMPILED and node._sequence_nr() > first:
                return node
    return None


def refused(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        inputs = [x for x in args if isinstance(x, Tensor) and x.requires_grad]
        # First, for the call may change an input, which would then depend on it.
        anchor = _Anchor.apply(*inputs) if inputs else None
        results = compiled(*args)
        made = None if anchor is None else anchor.grad_fn
        if made is not None and (node := _node_behind(results, made._sequence_nr())):

            def tie(gradients: Sequence[Tensor | None], _: Any) -> Any:
                if not torch.is_grad_enabled():  # Or else `create_graph` is set.
                    return None
                return tuple(None if x is None else _Final.apply(x, anchor) for x in gradients)

            node.register_hook(tie)
        return results

    return call
