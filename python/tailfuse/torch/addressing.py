"""Finds an `as_strided` of a tensor whose strides Dynamo had wrong.

Dynamo has put its own answers to `x.stride()` into the graph as plain numbers. So the op's
arguments may suit Dynamo's strides or eager's, and only running the model's own code is right.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._subclasses.functional_tensor import FunctionalTensor

from tailfuse.torch import strides


def _check(op: str, x: torch.Tensor, shape: Any, believed: Any) -> None:
    # After an in-place op, the graph holds a dense tensor in the place of a slice.
    for each in (x, x.from_functional()) if isinstance(x, FunctionalTensor) else ():
        layout = strides.example_layout(each)
        if layout.shape == shape and not strides.has(layout, believed):
            raise RuntimeError(f"the input of {op} has other strides than in eager")


def _add_check(node: fx.Node) -> fx.Node | None:
    name = str(getattr(node.target, "__name__", node.target))
    if not name.startswith("as_strided") or not node.all_input_nodes:
        return None
    x = node.all_input_nodes[0]
    believed = x.meta.get("example_value")
    if not isinstance(believed, torch.Tensor) or not strides.has_example(believed):
        return None
    with node.graph.inserting_before(node):
        return node.graph.call_function(_check, (name, x, *strides.example_layout(believed)))


@contextlib.contextmanager
def checked(module: fx.GraphModule) -> Iterator[None]:
    """Meanwhile, tracing Dynamo's graph fails at such an op."""
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    checks = [check for graph in graphs for check in map(_add_check, graph.nodes) if check]
    try:
        yield
    finally:
        for check in checks:
            check.graph.erase_node(check)
