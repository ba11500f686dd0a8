"""The entry point that `torch.compile(model, backend="tailfuse")` finds."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch._inductor
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import SkipFrame, TorchDynamoException
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from tailfuse._core import Error
from tailfuse._options import Options
from tailfuse.torch import addressing, backward, dtypes, gradients, origins, overlap, second_order
from tailfuse.torch.frozen import forget_frames, mark_statistics
from tailfuse.torch.partition import partition
from tailfuse.torch.race import Timing
from tailfuse.torch.recording import current_report, record_fallbacks
from tailfuse.torch.tracing import Tracing, mend_call

aten = torch.ops.aten


def _timing(mode: str | None) -> Timing:
    """The modes are those that the installed PyTorch knows."""
    if mode is None:
        return Timing.BEST_TILE
    modes = torch._inductor.list_mode_options()
    if not isinstance(mode, str) or mode not in modes:
        raise Error(f"unknown mode {mode!r}; the modes are {', '.join(modes)}")
    return Timing.SEVERAL_TILES if modes[mode].get("max_autotune") else Timing.BEST_TILE


def _glu(x: torch.Tensor, dim: int = -1) -> Any:
    if x.dtype not in dtypes.FLOATS:
        return NotImplemented  # PyTorch runs it, and in one pass.
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half) * x.narrow(dim, half, half).sigmoid()


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,  # A label of `torch.compile`'s, for its own logs.
) -> Callable[..., Any]:
    timing, chosen = _timing(mode), Options.parse_for_pytorch(options)
    return compile_graph(module, example_inputs, chosen, Timing.OFF if chosen.strict else timing)


backend.reset = forget_frames  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it.


class _Compilers:
    """What AOTAutograd calls with the graphs that it has traced."""

    def __init__(self, options: Options, timing: Timing, input_count: int) -> None:
        self._options = options
        self._timing = timing
        self._input_count = input_count
        self.tracing = Tracing()
        self.has_graph = False
        self.has_backward = False
        self.changed_inputs: list[int] = []

    def inference(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        self._receive(module)
        mark_statistics(module.graph)
        return self.forward(module, inputs)

    def split(self, joint: fx.GraphModule, inputs: Any, **named: Any) -> Any:
        if not inputs:  # The body of a nested compile region, which PyTorch runs.
            return min_cut_rematerialization_partition(joint, inputs, **named)
        self._receive(joint)
        self.has_backward = True
        return gradients.split(joint, named["num_fwd_outputs"])

    def forward(self, module: fx.GraphModule, _: Sequence[Any]) -> Any:
        mend_call(module.graph)
        self.changed_inputs = overlap.changed_inputs(self._input_count)
        fused, fallbacks = partition(module, self._options, self._timing)
        if self._options.strict:
            record_fallbacks(fallbacks, strict=True)

        def run(*args: Any) -> Any:
            record_fallbacks(fallbacks)
            if (report := current_report.get()) and (modules := origins.current_modules.get()):
                return origins.run(fused, args, report, modules)
            return fused.forward(*args)

        return make_boxed_func(run)

    def backward(self, module: fx.GraphModule, _: Sequence[Any]) -> Any:
        return backward.Backward(module, self._options, self._timing)

    def _receive(self, module: fx.GraphModule) -> None:
        self.has_graph = True
        self.tracing.mark_doubtful(module)


def _leave_to_eager(error: Exception, options: Options) -> NoReturn:
    why = "PyTorch cannot trace it: " + str(error).partition("\n")[0]
    record_fallbacks([("the whole function", why)], strict=options.strict)
    warnings.warn(f"tailfuse: a function runs in eager. {why}", RuntimeWarning, 2)
    raise SkipFrame(why) from error


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], chosen: Options, timing: Timing
) -> Callable[..., Any]:
    compilers = _Compilers(chosen, timing, len(example_inputs))
    trace_and_compile = aot_autograd(
        inference_compiler=compilers.inference,
        fw_compiler=compilers.forward,
        bw_compiler=compilers.backward,
        partition_fn=compilers.split,
        decompositions={aten.glu.default: _glu},
        keep_inference_input_mutations=True,  # Or a backward pass could not change a buffer.
    )
    try:
        with compilers.tracing.as_eager(), addressing.checked(module):
            compiled = trace_and_compile(module, example_inputs)
    except (RuntimeError, ValueError, AssertionError) as error:
        if compilers.has_graph or isinstance(error, TorchDynamoException):
            raise
        _leave_to_eager(error, chosen)
    if compilers.has_backward:
        compiled = second_order.refused(compiled)
    changed = compilers.changed_inputs
    return overlap.checked(compiled, module, example_inputs, changed, strict=chosen.strict)
