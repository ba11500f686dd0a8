"""The entry point that `torch.compile(model, backend="tailfuse")` finds."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

from tailfuse._core import Error
from tailfuse._options import Options
from tailfuse.torch.partition import partition
from tailfuse.torch.recording import record_fallbacks, refuse_fallbacks
from tailfuse.torch.rules import RULES


def _recompute_in_backward(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Split forward from backward so that no fused intermediate has to be saved.

    What the engine lacks, a dropout mask for one, is saved as usual.
    """
    for node in joint.graph.nodes:
        source = node.args[0] if node.target is operator.getitem else node
        if source.target in RULES:
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        if "recompute" in node.meta:
            node.meta["ac_graph_id"] = 0
    return min_cut_rematerialization_partition(joint, *args, **kwargs)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode not in (None, "default"):
        raise Error(f"mode {mode!r} belongs to inductor; tailfuse takes options only")
    chosen = Options.parse(options)

    def compile_forward(aten_module: fx.GraphModule, _: Sequence[Any]) -> Any:
        fused, fallbacks = partition(aten_module, chosen)
        if chosen.strict:
            refuse_fallbacks(fallbacks)

        def run(*args: Any) -> Any:
            record_fallbacks(fallbacks)
            return fused.forward(*args)

        return make_boxed_func(run)

    return aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=lambda aten_module, _: make_boxed_func(aten_module.forward),
        partition_fn=_recompute_in_backward,
    )(module, example_inputs)
