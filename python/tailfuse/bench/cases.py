"""A problem's weights and inputs, drawn alike in every process."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tailfuse._graphs import Network
from tailfuse.bench import float_types, problems
from tailfuse.bench.sizing import Problem

if TYPE_CHECKING:
    from torch import nn


class GraphCase:
    """Needs PyTorch only where it is asked for a module or for tensors."""

    def __init__(self, problem: Problem, place: str, *, widened: bool = False) -> None:
        network = problem.network()
        self.problem = problem
        self._drawn_as = network.graph
        self.graph = float_types.retyped(
            Network(network.graph), "float32" if widened else None
        ).graph
        self.arrays = problems.draw_inputs(
            network.graph, network.weights, params_only=True, widened=widened
        )
        self._sources = list(zip(self.graph.sources(), self.arrays, strict=True))
        self._owned = set(network.weights)
        self.place = place

    def draw(self, seed: int) -> None:
        problems.redraw_inputs(self._drawn_as, self.arrays, seed)

    def network(self) -> Network:
        return Network(self.graph, {x.name: a for x, a in self._sources if x.name in self._owned})

    def passed(self) -> list[Any]:
        """What a call of `network` takes."""
        return [array for node, array in self._sources if node.name not in self._owned]

    def tensors(self, op: str = "input") -> list[Any]:
        from tailfuse.bench.torch_model import to_tensor

        return [to_tensor(a).to(self.place) for x, a in self._sources if x.op == op]

    @functools.cached_property
    def model(self) -> "nn.Module":
        from tailfuse.bench.torch_model import to_module

        return to_module(self.graph, self.arrays)[0].to(self.place)


class FileCase:
    def __init__(self, problem: Problem, place: str, *, widened: bool = False) -> None:
        from tailfuse.bench.model_file import ModelFile

        self.problem = problem
        self.file = ModelFile(problem.name, dtype=problem.dtype)
        self._widened = widened
        self.file.set_batch(problem.batch)
        self.place = place
        self._inputs: Sequence[Any] = ()

    def draw(self, seed: int) -> None:
        from tailfuse.bench.model_file import converted, moved

        self._inputs = ()  # Frees the last before the next is drawn.
        drawn = self.file.inputs(seed)
        self._inputs = moved(converted(drawn, "float32") if self._widened else drawn, self.place)

    def tensors(self) -> list[Any]:
        return list(self._inputs)

    @functools.cached_property
    def model(self) -> "nn.Module":
        model = self.file.build().to(self.place)
        return model.float() if self._widened else model


Case = GraphCase | FileCase


def open_case(problem: Problem, place: str, *, widened: bool = False) -> Case:
    """A `widened` case holds the same values, but all its floats in float32."""
    return (FileCase if problem.graph_text is None else GraphCase)(problem, place, widened=widened)
