"""Recurrent layers: unrolled over their steps, or as loops if their number follows a dimension."""

import math
from collections.abc import Sequence

import numpy as np

from tailfuse._core import Error
from tailfuse.frontend.sizes import Span, is_open
from tailfuse.onnx import views
from tailfuse.onnx.builder import LARGEST, Builder, Value
from tailfuse.onnx.model import Array, Body, Input, Model, Node
from tailfuse.onnx.ops.contractions import linear
from tailfuse.onnx.ops.table import require_one_of, rule

_MOST_STEPS = 4096
_ACTIVATIONS = ["sigmoid", "tanh", "tanh"]


def _entry(b: Builder, x: Value, index: int) -> Value:
    return b.reshape(views.select(b, x, {0: Span(index, 1)}), x.shape[1:])


def _stack(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    shape = [*parts[0].shape[:axis], 1, *parts[0].shape[axis:]]
    return views.concat(b, [b.reshape(part, shape) for part in parts], axis)


def _part(b: Builder, x: Value, index: int, size: int) -> Value:
    return views.select(b, x, {x.ndim - 1: Span(index * size, size)})


def _step(b: Builder, sums: Value, carry: Value, peepholes: Value | None) -> tuple[Value, Value]:
    """The sums are those of the input, output and forget gates, and then of the candidate."""
    size = carry.shape[-1]

    def gate(index: int, seen: Value) -> Value:
        total = _part(b, sums, index, size)
        if peepholes is not None:
            total = b.map("add", total, b.map("mul", seen, _part(b, peepholes, index, size)))
        return b.map("sigmoid", total)

    admitted = b.map("mul", gate(0, carry), b.map("tanh", _part(b, sums, 3, size)))
    carry = b.map("add", b.map("mul", gate(2, carry), carry), admitted)
    return b.map("mul", gate(1, carry), b.map("tanh", carry)), carry


def _stretch(b: Builder, weights: dict[str, Array], *, is_backward: bool) -> Model:
    """One direction of the layer, for a few steps."""
    single, state = np.dtype(np.float32), (1, "batch", weights["r"].shape[2])
    ports = [Input("x", single, ["steps", "batch", weights["w"].shape[2]])]
    ports += (Input(name, single, state) for name in ("h", "c"))
    names = ["x", "w", "r", "b" * ("b" in weights), "", "h", "c", "p" * ("p" in weights)]
    attributes = {"direction": "reverse" if is_backward else "forward"}
    node = Node("LSTM", b.node.name, names, ["y", "last_h", "last_c"], attributes)
    return Model(b.node.name, b.opset, ports, Body([node], weights, node.outputs))


def _unusual(node: Node) -> str | None:
    named = node.attributes.get("activations", [])
    directions = 1 + (node.attributes.get("direction") == "bidirectional")
    if named and str(named).lower() != str(_ACTIVATIONS * directions):
        return f"with activations {named}"
    if node.attributes.get("clip", math.inf) not in (math.inf, LARGEST):
        return "with attribute clip"
    return "with attribute input_forget" if node.attributes.get("input_forget") else None


@rule("LSTM", known=["sequence_lens"], outputs=3, limit=_unusual)
def lstm(
    b: Builder,
    x: Value,
    w: Value,
    r: Value,
    biases: Value | None = None,
    sequence_lens: Array | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),  # The default activations take neither of these.
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float = math.inf,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Value]:
    require_one_of("direction", direction, "forward", "reverse", "bidirectional")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]

    def steps_first(value: Value) -> Value:
        return b.permute(value, [1, 0, 2]) if layout else value

    x, size = steps_first(x), r.shape[2]
    if r.shape != (len(backwards), 4 * size, hidden_size or size):
        raise Error(f"R has shape {list(r.shape)}, which does not fit its direction and size")
    batch = x.shape[1]
    zeros = views.zeros(b, [len(backwards), batch, size])
    first_h, first_c = (zeros if s is None else steps_first(s) for s in (initial_h, initial_c))
    given = {"w": w, "r": r, "b": biases, "p": peepholes}
    weights = {name: each for name, each in given.items() if isinstance(each, np.ndarray)}
    if (
        b.may_loop
        and is_open(x.shape[0])
        and sequence_lens is None
        and all(name in weights or each is None for name, each in given.items())
        and x.shape[0] > 1
        and x.shape[2:] == w.shape[2:]
        and first_h.shape == first_c.shape == zeros.shape
    ):
        loops = [
            b.loop(
                _stretch(b, {k: each[d : d + 1] for k, each in weights.items()}, is_backward=way),
                [x, *(views.select(b, state, {0: Span(d, 1)}) for state in (first_h, first_c))],
                is_backward=way,
            )
            for d, way in enumerate(backwards)
        ]
        y, h, c = (
            views.concat(b, [each[i] for each in loops], 1 if i == 0 else 0) for i in range(3)
        )
        return [b.permute(y, [2, 0, 1, 3]) if layout else y, steps_first(h), steps_first(c)]

    extent = int(x.shape[0])
    steps, *others = set(views.ints(sequence_lens)) or {extent}
    if others:
        raise Error("sequences of different lengths are not supported")
    if not 0 <= steps <= min(extent, _MOST_STEPS):
        raise Error(f"it has {steps} steps of {extent}, and is unrolled for up to {_MOST_STEPS}")
    if not steps:  # As in ONNX Runtime, the initial states do not come out.
        shape = [batch, extent, len(backwards)] if layout else [extent, len(backwards), batch]
        return [views.zeros(b, [*shape, size]), steps_first(zeros), steps_first(zeros)]
    x = views.select(b, x, {0: Span(0, steps)})

    outputs, last_h, last_c = [], [], []
    for d, is_backward in enumerate(backwards):
        bias = None
        if biases is not None:
            bias = b.map("add", *(_part(b, _entry(b, biases, d), i, 4 * size) for i in (0, 1)))
        from_inputs, recurrence = linear(b, x, _entry(b, w, d), bias), _entry(b, r, d)
        peeping = None if peepholes is None else _entry(b, peepholes, d)
        hidden, carry = _entry(b, first_h, d), _entry(b, first_c, d)
        states = {}
        for t in reversed(range(steps)) if is_backward else range(steps):
            sums = b.map("add", linear(b, hidden, recurrence), _entry(b, from_inputs, t))
            hidden, carry = _step(b, sums, carry, peeping)
            states[t] = hidden
        past_the_end = [_entry(b, zeros, d)] * (extent - steps)
        outputs.append(_stack(b, [*(states[t] for t in range(steps)), *past_the_end], layout))
        last_h.append(hidden)
        last_c.append(carry)
    return [_stack(b, outputs, 1 + layout), _stack(b, last_h, layout), _stack(b, last_c, layout)]
