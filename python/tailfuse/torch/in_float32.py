"""Runs a graph that has types of 16 bits in float32, rounding only where it casts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from tailfuse.torch.dtypes import NARROW


def _widened(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return x.float() if x.dtype in NARROW else x
    return torch.float32 if isinstance(x, torch.dtype) and x in NARROW else x


class _Interpreter(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.aten._to_copy.default:
            return _widened(target(*args, **kwargs))
        args, kwargs = pytree.tree_map(_widened, (args, kwargs))
        return target(*args, **kwargs)


def run(module: fx.GraphModule, args: Sequence[Any]) -> Any:
    return _Interpreter(module).run(*map(_widened, args), enable_io_processing=False)
