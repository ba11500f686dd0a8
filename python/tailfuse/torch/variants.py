"""A region's translations on the CPU. Each serves all shapes at which its rules decide alike."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from tailfuse import _core
from tailfuse._options import Options
from tailfuse.torch.builder import Builder, Form, Mask, Value
from tailfuse.torch.conform import INNER, traced_order
from tailfuse.torch.strides import Layout
from tailfuse.torch.translate import Plan, Role, described, translate

TRACED = "tailfuse_traced"  # In a placeholder's `meta`: the symbolic value that tracing had for it.
_MOST_VARIANTS = 8


def _numbers(value: Any) -> Sequence[Any]:
    return (*value.shape, *value.stride()) if isinstance(value, torch.Tensor) else (value,)


def _numbers_of_result(x: Any) -> Sequence[Any]:
    form = x.value.form if isinstance(x, Mask) else x
    return (*form.layout[0], *form.layout[1]) if isinstance(form, Form) else (x,)


def _with_numbers(x: Any, numbers: Sequence[Any]) -> Any:
    if isinstance(x, Mask):
        return Mask(Value(x.value.id, *_with_numbers(x.value.form, numbers)), x.keep)
    if not isinstance(x, Form):
        return numbers[0]
    rank = len(numbers) // 2
    return Form(Layout(tuple(numbers[:rank]), tuple(numbers[rank:])), x.dtype)


def signature(graph: fx.Graph) -> str:
    """Regions with the same one translate alike, as the blocks of a network often do."""
    positions = {node: f"%{i}" for i, node in enumerate(graph.nodes)}
    return repr(
        [
            (_numbers(node.meta[TRACED]), getattr(node.meta[TRACED], "dtype", None))
            if node.op == "placeholder"
            else (
                node.target,
                fx.map_arg((node.args, node.kwargs), positions.__getitem__),
                list(map(traced_order, pytree.tree_leaves(node.meta.get("val")))),
                INNER in node.meta,
            )
            for node in graph.nodes
        ]
    )


class _Variant:
    def __init__(
        self,
        graph: fx.Graph,
        options: Options,
        role: Role,
        args: Sequence[Any],
        frozen: Collection[int],
        fixed: Collection[int],
    ) -> None:
        builder = Builder()
        self._places: list[int] = []  # Where each dimension is among the arguments' numbers.
        self._pattern: list[Any] = []
        placeholders = graph.find_nodes(op="placeholder")
        arguments = [
            described(x) if i in fixed else self._opened(builder, x, node.meta.get(TRACED))
            for i, (node, x) in enumerate(zip(placeholders, args, strict=True))
        ]
        self._plan = plan = translate(graph, builder, arguments, frozen)
        if plan.graph.output_ids():  # Or else only sizes are asked for.
            plan.chosen = options.compile_on_cpu(plan.graph, plan.frozen, *role)
        self._open: list[Any] = []  # The numbers of all results and masks, for one evaluation.
        self._results: list[tuple[Any, slice, object]] = []
        for x in (*plan.results, *plan.masks):
            first = len(self._open)
            self._open += _numbers_of_result(x)
            kind = x.dtype if isinstance(x, Form) else id(x)
            self._results.append((x, slice(first, len(self._open)), kind))

    def _opened(self, builder: Builder, argument: Any, traced: Any) -> Any:
        """With a dimension for each number that tracing has left open."""
        numbers, symbols = list(_numbers(argument)), _numbers(traced)
        for i, symbol in enumerate(symbols if len(symbols) == len(numbers) else ()):
            if isinstance(symbol, torch.SymInt) and type(numbers[i]) is int:
                numbers[i], index = builder.dimensions.extent(str(symbol), numbers[i])
                if index == len(self._places):
                    self._places.append(len(self._pattern) + i)
        self._pattern += numbers
        if not isinstance(argument, torch.Tensor):
            return numbers[0]
        rank = argument.dim()
        return Form(Layout(tuple(numbers[:rank]), tuple(numbers[rank:])), argument.dtype)

    def bind(self, numbers: tuple[Any, ...]) -> Plan | None:
        """Given those of all arguments that are not fixed."""
        if len(numbers) != len(self._pattern):
            return None
        plan, sizes = self._plan, [numbers[place] for place in self._places]
        if _core.evaluate(self._pattern, sizes) != numbers or not plan.graph.admits(sizes):
            return None
        if not sizes:
            return plan
        try:
            program = plan.chosen and plan.chosen.at(sizes)
        except _core.Error:  # Translating at these sizes says why.
            return None

        values = _core.evaluate(self._open, sizes)
        known: dict[object, Any] = {}  # A model's caches are dozens of results of one layout.
        made = []
        for x, own, kind in self._results:
            key = values[own], kind
            if key not in known:
                known[key] = _with_numbers(x, key[0])
            made.append(known[key])
        results, masks = made[: len(plan.results)], made[len(plan.results) :]
        return dataclasses.replace(plan, sources=[], results=results, masks=masks, chosen=program)


class Variants:
    """It serves all regions of one signature, whichever weights they have."""

    def __init__(self, graph: fx.Graph, options: Options, role: Role) -> None:
        self._graph = graph
        self._options = options
        self._role = role
        self._kept: list[tuple[object, _Variant]] = []  # Latest first, and replaced as a whole.
        self._latest: tuple[object, Plan] | None = None

    def plan(
        self,
        args: Sequence[Any],
        frozen: Collection[int],
        fixed: Collection[int],
        layouts: Sequence[Any],
        weights: object,
    ) -> Plan:
        """`layouts` is the key of the arguments that change, and `weights` of those `fixed`."""
        known = frozen, fixed, weights
        if (latest := self._latest) and latest[0] == (known, layouts):
            return latest[1]
        flat: list[Any] = []
        for each in layouts:
            flat += each[0] + each[1] if type(each) is tuple else (each,)
        numbers = tuple(flat)
        for entry in self._kept:
            if entry[0] == known and (plan := entry[1].bind(numbers)):
                break
        else:
            positions = frozenset(frozen), frozenset(fixed)
            entry = known, _Variant(self._graph, self._options, self._role, args, *positions)
            plan = entry[1].bind(numbers)
            assert plan is not None
        self._kept = [
            entry,
            *[each for each in self._kept if each is not entry][: _MOST_VARIANTS - 1],
        ]
        self._latest = (known, layouts), plan
        return plan
