"""One graph, compiled, with any weights that it owns."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tailfuse import _core, _cuda, _tensors
from tailfuse._core import Error
from tailfuse._frozen import FrozenWeights, Kept
from tailfuse._graphs import Network
from tailfuse._options import Options
from tailfuse._timeline import Timeline, current_timeline

_MOST_SMALL_ELEMENTS = 1024


def shape_of(tensor: Any, name: str) -> tuple[int, ...]:
    if type(tensor) is np.ndarray:
        shape: tuple[int, ...] = tensor.shape  # `cast` would build its type on every call.
        return shape
    what = f"input {name}"
    if _tensors.is_lazy(tensor):
        return tuple(tensor.shape)
    if _cuda.is_cuda(tensor):
        return tuple(_cuda.Call(tensor, what, None).view(tensor, what, None)[1])
    return tuple(_tensors.view(tensor, what, None).shape)


class Bound(NamedTuple):
    """A program at one size of each dimension."""

    program: _core.Program
    shapes: Sequence[Sequence[int]]  # Of its outputs.
    are_small: bool  # NumPy then allocates them sooner than the pool does.

    @classmethod
    def of(cls, program: _core.Program) -> "Bound":
        shapes = program.output_shapes()
        return cls(program, shapes, sum(map(math.prod, shapes)) <= _MOST_SMALL_ELEMENTS)


def _bind(program: _core.Program, weights: Sequence[Any], *shapes: Sequence[int]) -> Bound:
    passed = iter(shapes)
    return Bound.of(program.for_inputs([next(passed) if x is None else x.shape for x in weights]))


class Compiled:
    def __init__(
        self,
        network: Network,
        options: Options,
        names: tuple[Sequence[str], Sequence[str]] | None = None,
        cpu_cache: _core.WeightCache | None = None,
    ) -> None:
        """`names` are the caller's for the inputs and outputs, if they are not the graph's."""
        input_names, output_names = names or (network.input_names, network.output_names)
        self._labels = [f"input {name}" for name in input_names]
        self._output_labels = [f"output {name}" for name in output_names]
        self._names = input_names
        sources = network.graph.sources()
        self._weights = [network.weights.get(x.name) for x in sources]
        self._held = _core.HeldInputs()
        for position, array in enumerate(self._weights):
            if array is not None:
                self._held.hold(position, array)
        self._uploads: dict[int, tuple[list[Any], list[Any]]] = {}  # Views and owners, by GPU.

        passed = [node for node in sources if node.name not in network.weights]
        self._dtypes = [_tensors.dtype_named(node.dtype) for node in passed]
        self._output_dtypes = list(map(network.graph.dtype, network.graph.output_ids()))
        self._in_numpy = list(map(_tensors.dtype_named, self._output_dtypes))
        self._params = [i for i, node in enumerate(passed) if node.op == "param"]
        frozen = options.freeze or (bool(network.weights) and not self._params)
        self._frozen = FrozenWeights[Kept]() if frozen and self._params else None
        self._cpu_cache = cpu_cache
        self._network = network
        self._threads = int(options.threads or 0)
        program = options.compile(network.graph, freeze=frozen)
        self.bind = functools.partial(_bind, program, self._weights)
        self._latest = Bound.of(program)
        self._is_fixed = not network.graph.dimensions
        self._bound = functools.lru_cache(_core.shapes_kept(len(network.graph)))(self.bind)

    def run(
        self, given: Sequence[Any], out: Any, stream: int | None, bound: Bound | None = None
    ) -> Any:
        """`bound` is what `bind` has made of the inputs' shapes."""
        if bound is None:
            bound = (
                self._latest if self._is_fixed else self._bound(*map(shape_of, given, self._names))
            )
            self._latest = bound
        first = given[0] if given else None
        if stream is not None or (type(first) is not np.ndarray and _cuda.is_cuda(first)):
            results = self._run_on_gpu(bound, given, out, stream)
        else:
            cache = self._cpu_cache  # Without one, a frozen program uses its own.
            if self._frozen:
                given, cache = self._with_frozen(given, _tensors.view, on_cpu=True)
            arrays = list(map(_tensors.readable, given, self._labels, self._dtypes))
            results = self._results(bound, out)
            timeline = current_timeline.get()
            profile = self._begin_run(timeline) if timeline else None
            bound.program.run(arrays, results, self._threads, cache, self._held, profile)
        if out is not None:
            return out
        return results[0] if len(results) == 1 else tuple(results)

    def explain(self) -> str:
        return self._latest.program.explain()

    def _begin_run(self, timeline: Timeline) -> _core.Profile:
        origins = self._network.origins
        return timeline.begin_run(self._network.graph, lambda i, node: origins.get(i, node.name))

    def _with_frozen(
        self,
        given: Sequence[Any],
        check: Callable[[Any, str, np.dtype[Any]], object],
        *,
        on_cpu: bool,
    ) -> tuple[Sequence[Any], _core.WeightCache | None]:
        """The tensors to read, and the params' cache."""
        if self._frozen is None:
            return given, None
        params = [given[i] for i in self._params]

        def keep() -> Kept:
            for i in self._params:
                check(given[i], self._labels[i], self._dtypes[i])
            return Kept(params, on_cpu=on_cpu)

        kept = self._frozen.kept_for(params, keep)
        if not kept.copies:
            return given, kept.cache
        copies = {self._params[i]: copy for i, copy in kept.copies.items()}
        return [copies.get(i, x) for i, x in enumerate(given)], kept.cache

    def _run_on_gpu(
        self, bound: Bound, given: Sequence[Any], out: Any, stream: int | None
    ) -> Sequence[Any]:
        if not given:
            raise Error("a stream was given, but there is no input to say on which GPU")
        call = _cuda.Call(given[0], self._labels[0], stream)
        given, cache = self._with_frozen(given, call.view, on_cpu=False)
        passed = iter(list(map(call.view, given, self._labels, self._dtypes)))
        dtypes = self._output_dtypes
        results = list(map(call.empty, bound.shapes, dtypes)) if out is None else self._out(out)
        outputs = list(map(call.view, results, self._output_labels, self._in_numpy))
        weights = self._weights_on(int(given[0].__dlpack_device__()[1]))
        call.run(bound.program, [view or next(passed) for view in weights], outputs, cache)
        return results

    def _weights_on(self, device: int) -> list[Any]:
        if device not in self._uploads:
            views: list[Any] = [None] * len(self._weights)
            buffers = []
            for i, array in enumerate(self._weights):
                if array is not None:
                    buffers.append(buffer := _core.CudaBuffer(device, array.nbytes, 0))
                    buffer.write(_tensors.bits(np.ascontiguousarray(array)))
                    buffer.synchronize()  # Calls may come on any stream.
                    views[i] = buffer.address, array.shape, ()
            self._uploads.setdefault(device, (views, buffers))
        return self._uploads[device][0]

    def _out(self, out: Any) -> Sequence[Any]:
        given = out if isinstance(out, tuple | list) else (out,)
        if len(given) != len(self._output_labels):
            raise Error(
                f"the graph has {len(self._output_labels)} outputs but out holds {len(given)}"
            )
        for tensor, what in zip(given, self._output_labels, strict=True):
            _tensors.begin_write(tensor, what)
        return given

    def _results(self, bound: Bound, out: Any) -> list[_tensors.Array]:
        if out is not None:
            return list(map(_tensors.writable, self._out(out), self._output_labels, self._in_numpy))
        if bound.are_small:
            return list(map(np.empty, bound.shapes, self._in_numpy))
        return list(map(_tensors.empty, bound.shapes, self._output_dtypes))
