"""Runs a copy of a model through the backend, and collects what it reports."""

import copy
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from tailfuse._options import Options
from tailfuse._report import Report
from tailfuse.torch.backend import compile_graph
from tailfuse.torch.race import Timing
from tailfuse.torch.recording import current_report

_NO_LIMIT = 1 << 30


class _CopyComputedTensors(TorchFunctionMode):
    """`deepcopy` refuses a tensor with a history, such as an activation or a normed weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _call(model: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    return model(*inputs)


def explain_model(
    model: Callable[..., Any], inputs: Sequence[Any], options: Mapping[str, Any] | None
) -> Report:
    chosen = Options.parse(options)
    timing = Timing.OFF if chosen.strict else Timing.BEST_TILE

    def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return compile_graph(module, example_inputs, replace(chosen, strict=False), timing)

    if isinstance(model, nn.Module):
        model = getattr(model, "_orig_mod", model)  # It may be compiled already.
    with _CopyComputedTensors():
        model, inputs = copy.deepcopy((model, inputs))
    # Dynamo caches by code object. With one of our own, the model's recompile limit is not spent.
    call = types.FunctionType(_call.__code__.replace(), globals())
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    report = Report()
    token = current_report.set(report)
    try:
        with (
            torch._dynamo.config.patch(
                recompile_limit=_NO_LIMIT, accumulated_recompile_limit=_NO_LIMIT
            ),
            torch.random.fork_rng(devices=gpus),
            torch.no_grad(),
        ):
            torch.compile(call, backend=backend, dynamic=False)(model, inputs)
    finally:
        current_report.reset(token)
        torch._dynamo.reset_code(call.__code__)
    return report
