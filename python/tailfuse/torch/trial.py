"""Runs a copy of a model through the backend, and leaves no trace in the user's own."""

import contextlib
import copy
import os
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from tailfuse._options import Options
from tailfuse.torch.backend import compile_graph
from tailfuse.torch.race import Timing

_NO_LIMIT = 1 << 30


class _CopyComputedTensors(TorchFunctionMode):
    """`deepcopy` refuses a tensor with a history, such as an activation or a normed weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _call(model: Callable[..., Any], inputs: Sequence[Any], named: Mapping[str, Any]) -> Any:
    return model(*inputs, **named)


class Trial(NamedTuple):
    model: Callable[..., Any]  # The copy.
    prepare: Callable[[], Callable[[], Any]]  # One call, with a copy of the inputs for it alone.
    breaks: Collection[str]  # The place and the cause of each graph break so far.


def _break_after(module: fx.GraphModule) -> dict[str, str]:
    """By its place, if a break ends this graph."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break or not reason.user_stack:
        return {}
    frame, cause = reason.user_stack[-1], str(reason.reason).strip().partition("\n")[0]
    place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return {place: f"{place} ({cause})"}


@contextlib.contextmanager
def trial(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    named: Mapping[str, Any],
    options: Mapping[str, Any] | None,
    before_graph: Callable[[Sequence[Any]], None] = lambda _: None,
) -> Iterator[Trial]:
    """`before_graph` is shown the arguments of each compiled graph that is about to run."""
    chosen = Options.parse_for_pytorch(options)
    timing = Timing.OFF if chosen.strict else Timing.BEST_TILE
    breaks: dict[str, str] = {}

    def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        breaks.update(_break_after(module))
        graph = compile_graph(module, example_inputs, replace(chosen, strict=False), timing)

        def run(*args: Any) -> Any:
            before_graph(args)
            return graph(*args)

        return run

    if isinstance(model, nn.Module):
        model = getattr(model, "_orig_mod", model)  # It may be compiled already.
    leaves = pytree.tree_leaves((inputs, named))
    weights = [x for x in leaves if isinstance(x, nn.Module | nn.Parameter)]
    copied_once: dict[int, Any] = {}
    with _CopyComputedTensors():
        model, _ = copy.deepcopy((model, weights), copied_once)
    # Dynamo caches by code object. With one of our own, the model's recompile limit is not spent.
    call = types.FunctionType(_call.__code__.replace(), globals())
    compiled = torch.compile(call, backend=backend, dynamic=False)

    def prepare() -> Callable[[], Any]:
        with _CopyComputedTensors():
            arguments = copy.deepcopy((inputs, named), dict(copied_once))
        return lambda: compiled(model, *arguments)

    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with (
            torch._dynamo.config.patch(
                recompile_limit=_NO_LIMIT, accumulated_recompile_limit=_NO_LIMIT
            ),
            torch.random.fork_rng(devices=gpus),
            torch.no_grad(),
        ):
            yield Trial(model, prepare, breaks.values())
    finally:
        torch._dynamo.reset_code(call.__code__)
