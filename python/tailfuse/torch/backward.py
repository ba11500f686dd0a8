"""A compiled backward pass."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._C import _functorch

from tailfuse._options import Options
from tailfuse.torch.conform import for_pytorch
from tailfuse.torch.partition import partition
from tailfuse.torch.race import Timing
from tailfuse.torch.recording import record_fallbacks

_BATCHED = [("the backward pass", "vmap has batched its gradients")]


def _is_batched(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (
        _functorch.is_legacy_batchedtensor(x) or _functorch.is_functorch_wrapped_tensor(x)
    )


class Backward:
    """It empties the list of its arguments, and so frees each saved value after its last use."""

    def __init__(self, module: fx.GraphModule, options: Options, timing: Timing) -> None:
        self._boxed_call = True  # PyTorch's wrappers copy only the attributes of an instance.
        self._module = module
        inputs = module.graph.find_nodes(op="placeholder")
        self._gradients = [i for i, x in enumerate(inputs) if x.name.startswith("tangents")]
        unfrozen = replace(options, freeze=False)
        self._fused, self._fallbacks = partition(module, unfrozen, timing, is_backward=True)
        self._fused.graph.set_codegen(fx.graph._BoxedCodeGen())
        self._fused.recompile()

    @functools.cached_property
    def _eager(self) -> fx.GraphModule:
        return fx.GraphModule(self._module, for_pytorch(self._module.graph))

    def __call__(self, args: list[Any]) -> Any:
        is_batched = any(_is_batched(args[i]) for i in self._gradients)
        record_fallbacks(_BATCHED if is_batched else self._fallbacks)
        with torch._C._DisableAutocast():  # The graph has its casts already.
            return self._eager.forward(*args) if is_batched else self._fused.forward(args)
