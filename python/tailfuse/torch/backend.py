"""The entry point that `torch.compile(model, backend="tailfuse")` finds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from tailfuse._core import Error
from tailfuse._options import Options
from tailfuse.torch import untrace
from tailfuse.torch.frozen import mark_statistics
from tailfuse.torch.gradients import split_for_recomputation
from tailfuse.torch.partition import partition
from tailfuse.torch.race import Timing
from tailfuse.torch.recording import record_fallbacks, refuse_fallbacks

aten = torch.ops.aten

_MODES = {
    None: Timing.BEST_TILE,
    "default": Timing.BEST_TILE,
    "reduce-overhead": Timing.BEST_TILE,
    "max-autotune": Timing.SEVERAL_TILES,
    "max-autotune-no-cudagraphs": Timing.SEVERAL_TILES,
}


def _glu(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half) * x.narrow(dim, half, half).sigmoid()


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode not in _MODES:
        raise Error(f"unknown mode {mode!r}; the modes are {', '.join(filter(None, _MODES))}")
    chosen = Options.parse(options)
    timing = Timing.OFF if chosen.strict else _MODES[mode]
    return compile_graph(module, example_inputs, chosen, timing)


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], chosen: Options, timing: Timing
) -> Callable[..., Any]:
    def compile_forward(aten_module: fx.GraphModule, _: Sequence[Any]) -> Any:
        untrace.restore_draws_in_place(aten_module.graph)
        untrace.restore_shrinks(aten_module.graph)
        untrace.restore_upsampling(aten_module.graph)
        fused, fallbacks = partition(aten_module, chosen, timing)
        if chosen.strict:
            refuse_fallbacks(fallbacks)

        def run(*args: Any) -> Any:
            record_fallbacks(fallbacks)
            return fused.forward(*args)

        return make_boxed_func(run)

    def compile_inference(aten_module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        untrace.restore_max_pool1d(aten_module.graph)
        mark_statistics(aten_module.graph)
        return compile_forward(aten_module, inputs)

    return aot_autograd(
        inference_compiler=compile_inference,
        fw_compiler=compile_forward,
        bw_compiler=lambda aten_module, _: make_boxed_func(aten_module.forward),
        partition_fn=split_for_recomputation,
        decompositions={aten.glu.default: _glu},
    )(module, example_inputs)
