"""Tells a report which part of the model each region and fallback stands for."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from tailfuse._report import Origin, Report
from tailfuse.torch import names
from tailfuse.torch.rounding import CONTRACTIONS
from tailfuse.torch.support import is_fallback

REGION = "tailfuse_region_origin"  # In the meta of a region's call.
FALLBACKS = "tailfuse_fallback_origins"  # In the meta of a partitioned module, one for each.
READERS = "tailfuse_readers"  # Likewise: see `names.readers`.

# The convolutions and linear layers in an op.
LAYERS: dict[Any, int] = {
    **dict.fromkeys(CONTRACTIONS, 1),
    torch.ops.aten._native_multi_head_attention.default: 2,
    torch.ops.aten._transformer_encoder_layer_fwd.default: 4,
}

current_modules: ContextVar[names.Modules | None] = ContextVar("tailfuse_modules", default=None)


def _elements(node: fx.Node) -> int:
    values = pytree.tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    shapes = [x.shape for x in values if isinstance(x, torch.Tensor) and not x.is_nested]
    return sum(math.prod(n for n in shape if isinstance(n, int)) for shape in shapes)


def of(nodes: Iterable[fx.Node]) -> Origin:
    """Its modules are given by their code, as only a call can tell their paths."""
    ops = list(filter(is_fallback, nodes))  # Those that would be real work for PyTorch.
    contractions = sum(LAYERS.get(node.target, 0) for node in ops)
    modules = list(map(names.module_code, ops))
    return Origin(modules, len(ops), contractions, sum(map(_elements, ops)))


class _Run(fx.Interpreter):
    def __init__(
        self, module: fx.GraphModule, report: Report, path_of: Callable[[str], str]
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._report = report
        self._path_of = path_of

    def whole(self, origin: Origin) -> Origin:
        return origin._replace(modules=list(map(self._path_of, origin.modules)))

    def run_node(self, n: fx.Node) -> Any:
        report = self._report
        regions, fallbacks = len(report._regions), len(report._fallbacks)
        result = super().run_node(n)
        if REGION in n.meta:
            origin = self.whole(n.meta[REGION])
            report._region_origins |= dict.fromkeys(range(regions, len(report._regions)), origin)
            # If it stepped aside, it has listed its ops in their order.
            share = origin.elements // max(origin.ops, 1)
            for i, name in zip(
                range(fallbacks, len(report._fallbacks)), origin.modules, strict=False
            ):
                report._fallback_origins[i] = Origin([name], elements=share)
        return result


def run(module: fx.GraphModule, args: Sequence[Any], report: Report, modules: names.Modules) -> Any:
    """Run a partitioned module, whose fallbacks the report has just been given."""
    path_of = modules.paths_in_call((code, args[i]) for code, i in module.meta[READERS])
    interpreter = _Run(module, report, path_of)
    fallbacks = module.meta[FALLBACKS]
    start = len(report._fallbacks) - len(fallbacks)
    report._fallback_origins.update(enumerate(map(interpreter.whole, fallbacks), start))
    return list(interpreter.run(*args, enable_io_processing=False))
