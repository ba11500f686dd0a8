"""Recurrent layers: unrolled over their steps, or as loops if their number follows a dimension."""

import math
from collections.abc import Sequence

import numpy as np

from tailfuse._core import Error
from tailfuse.frontend.sizes import Span, is_open
from tailfuse.onnx import views
from tailfuse.onnx.builder import LARGEST, Builder, Tensor, Value
from tailfuse.onnx.model import Array, Body, Input, Model, Node, Unsupported
from tailfuse.onnx.ops.contractions import linear
from tailfuse.onnx.ops.table import INNER, require_one_of, rule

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
    # With a needless one for the candidate, the sigmoids are the product's tail and take no stages.
    gates = b.map("sigmoid", sums) if peepholes is None else sums

    def gate(index: int, seen: Value) -> Value:
        own = _part(b, gates, index, size)
        if peepholes is None:
            return own
        peeped = b.map("mul", seen, _part(b, peepholes, index, size))
        return b.map("sigmoid", b.map("add", own, peeped))

    admitted = b.map("mul", gate(0, carry), b.map("tanh", _part(b, sums, 3, size)))
    carry = b.map("add", b.map("mul", gate(2, carry), carry), admitted)
    return b.map("mul", gate(1, carry), b.map("tanh", carry)), carry


def _unrolled(
    b: Builder,
    sums: Value,
    r: Value,
    h: Value,
    c: Value,
    peepholes: Value | None,
    is_backward: bool,
) -> tuple[list[Value], Value, Value]:
    """One direction. `sums` has what the inputs and biases add to the gates at each step."""
    states, steps = {}, range(sums.shape[0])
    for t in reversed(steps) if is_backward else steps:
        h, c = _step(b, b.map("add", linear(b, h, r), _entry(b, sums, t)), c, peepholes)
        states[t] = h
    return [states[t] for t in steps], h, c


@rule("Stretch", table=INNER, outputs=3)
def _run_stretch(
    b: Builder, sums: Value, r: Value, h: Value, c: Value, p: Value | None = None, *, back: bool
) -> list[Value]:
    p = None if p is None else b.widened(p)
    states, h, c = _unrolled(b, sums, b.widened(b.tensor(r)), h, c, p, back)
    return [_stack(b, states, 0), h, c]


def _stretch(b: Builder, r: Array, peepholes: Array | None, *, is_backward: bool) -> Model:
    """One direction of the layer, for a few steps. Its states are float32 in any case."""
    single = np.dtype(np.float32)
    ports = [Input("sums", single, ["steps", "batch", r.shape[0]])]
    ports += (Input(name, single, ["batch", r.shape[1]]) for name in ("h", "c"))
    weights = {"r": r} if peepholes is None else {"r": r, "p": peepholes}
    names = ["sums", "r", "h", "c", "p" * ("p" in weights)]
    node = Node("Stretch", b.node.name, names, ["y", "last_h", "last_c"], {"back": is_backward})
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
    zeros = views.zeros(b, [len(backwards), batch, size], x.dtype)
    first_h, first_c = (zeros if s is None else steps_first(s) for s in (initial_h, initial_c))

    def from_inputs(x: Value, d: int) -> Value:
        bias = None
        if biases is not None:
            bias = b.map("add", *(_part(b, _entry(b, biases, d), i, 4 * size) for i in (0, 1)))
        return linear(b, x, _entry(b, w, d), bias)

    if (
        b.may_loop
        and is_open(x.shape[0])
        and sequence_lens is None
        and isinstance(r, np.ndarray)
        and not isinstance(peepholes, Tensor)
        and x.shape[0] > 1
        and x.shape[2:] == w.shape[2:]
        and w.shape[:2] == r.shape[:2]
        and first_h.shape == first_c.shape == zeros.shape
    ):
        loops = [
            b.loop(
                _stretch(b, r[d], None if peepholes is None else peepholes[d], is_backward=way),
                list(
                    map(
                        b.widened, (from_inputs(x, d), _entry(b, first_h, d), _entry(b, first_c, d))
                    )
                ),
                is_backward=way,
            )
            for d, way in enumerate(backwards)
        ]
        y, h, c = (
            _stack(b, [b.cast(each[i], x.dtype) for each in loops], 1 if i == 0 else 0)
            for i in range(3)
        )
        return [b.permute(y, [2, 0, 1, 3]) if layout else y, steps_first(h), steps_first(c)]

    extent = int(x.shape[0])
    steps, *others = set(views.ints(sequence_lens)) or {extent}
    if others:
        raise Unsupported("sequences of different lengths are not supported")
    if not 0 <= steps <= min(extent, _MOST_STEPS):
        raise (Unsupported if 0 <= steps <= extent else Error)(
            f"it has {steps} steps of {extent}, and is unrolled for up to {_MOST_STEPS}"
        )
    if not steps:  # As in ONNX Runtime, the initial states do not come out.
        shape = [batch, extent, len(backwards)] if layout else [extent, len(backwards), batch]
        return [views.zeros(b, [*shape, size], x.dtype), steps_first(zeros), steps_first(zeros)]
    x = views.select(b, x, {0: Span(0, steps)})

    outputs, last_h, last_c = [], [], []
    for d, is_backward in enumerate(backwards):
        peeping = None if peepholes is None else _entry(b, peepholes, d)
        first = _entry(b, first_h, d), _entry(b, first_c, d)
        states, hidden, carry = _unrolled(
            b, from_inputs(x, d), _entry(b, r, d), *first, peeping, is_backward
        )
        past_the_end = [_entry(b, zeros, d)] * (extent - steps)
        outputs.append(_stack(b, [*states, *past_the_end], layout))
        last_h.append(hidden)
        last_c.append(carry)
    return [_stack(b, outputs, 1 + layout), _stack(b, last_h, layout), _stack(b, last_c, layout)]
