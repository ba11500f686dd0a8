"""A rule's results where every input is known: the engine computes them at once."""

from collections.abc import Sequence
from typing import Any

from tailfuse._compiled import Compiled
from tailfuse._options import Options
from tailfuse.onnx import emit
from tailfuse.onnx.builder import Builder, Tensor, require_modest
from tailfuse.onnx.model import Array, Node
from tailfuse.onnx.ops.table import Rule

# A weight should not bring a fast method's error with it.
_EXACTLY = Options(threads=1, rewrites={"winograd": False, "strassen": False})


def results(rule: Rule, node: Node, opset: int, inputs: Sequence[Any]) -> list[Array]:
    builder = Builder(opset)
    made = rule.apply(builder, node, inputs)[: len(node.outputs)]
    values: dict[str, Any] = {str(i): x for i, x in enumerate(made)}
    if computed := [name for name, x in values.items() if isinstance(x, Tensor)]:
        for tensor in emit.needed([values[name] for name in computed]):
            require_modest(tensor.shape)
        network = emit.pieces(builder, values, computed)[0].network
        found = Compiled(network, _EXACTLY).run([], None, None)
        values.update(zip(computed, found if len(computed) > 1 else [found], strict=True))
    return list(values.values())
