"""Graphs as callables, without PyTorch."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tailfuse import _core, _cuda, _graphs
from tailfuse._core import Error
from tailfuse._frozen import FrozenWeights
from tailfuse._options import Options

_FLOAT32 = np.dtype(np.float32)


def _as_array(tensor: Any, what: str) -> NDArray[np.float32]:
    """View a tensor as a NumPy array, without a copy."""
    if type(tensor) is np.ndarray and tensor.dtype is _FLOAT32 and tensor.flags.aligned:
        return tensor  # The checks below would take most of a small call's time.
    if isinstance(tensor, np.ma.MaskedArray):
        raise Error(f"{what} is a masked array; fill it first")
    array: Any
    if isinstance(tensor, np.ndarray | np.generic):
        array = np.asarray(tensor)
    elif hasattr(tensor, "__dlpack__"):
        try:
            array = np.from_dlpack(tensor.detach() if hasattr(tensor, "detach") else tensor)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise Error(f"{what} cannot be read as a float32 tensor on the CPU: {error}") from error
    else:
        raise Error(f"{what} must be a NumPy array or a DLPack tensor, not {type(tensor).__name__}")
    if array.dtype != np.float32:
        raise Error(f"{what} has dtype {array.dtype} but must be float32")
    if not array.flags.aligned:
        raise Error(f"{what} is not aligned to 4 bytes")
    return cast(NDArray[np.float32], array)


class Program:
    """A compiled graph; `tailfuse.load` makes one. Any number of threads may call it at once."""

    def __init__(self, graph: _core.Graph, options: Options) -> None:
        sources = _graphs.sources(graph)
        self._names = [node.name for node in sources]
        self._labels = [f"input {name}" for name in self._names]
        self._params = [i for i, node in enumerate(sources) if node.op == "param"]
        self._outputs = [(node.name, node.shape) for node in _graphs.outputs(graph)]
        self._frozen = FrozenWeights[_core.WeightCache]() if options.freeze else None
        self._program = options.compile(graph, freeze=options.freeze)

    def __call__(
        self, /, *inputs: Any, out: Any = None, stream: int | None = None, **named: Any
    ) -> Any:
        """Run on the graph's inputs and params, given in its order or by name.

        Returns a NumPy array, or a tuple of them for several outputs. With `out`, a tensor or a
        tuple of tensors, it writes there and returns that. CUDA tensors give CUDA results, which
        are only enqueued: on `stream`, or else on PyTorch's current stream or the default one.
        """
        given = self._bind(inputs, named)
        if stream is not None or (type(given[0]) is not np.ndarray and _cuda.is_cuda(given[0])):
            return self._call_on_gpu(given, out, stream)
        arrays = list(map(_as_array, given, self._labels))
        results = self._results(out)
        cache = (
            self._frozen.kept_for([given[i] for i in self._params], _core.WeightCache)
            if self._frozen
            else None
        )
        self._program.run(arrays, results, 0, cache)
        if out is not None:
            return out
        return results[0] if len(results) == 1 else tuple(results)

    def explain(self) -> str:
        """Describe the rewrites, stages, tiles, FLOPs and bytes, for row-major tensors."""
        return self._program.explain()

    def _call_on_gpu(self, given: tuple[Any, ...], out: Any, stream: int | None) -> Any:
        call = _cuda.Call(given[0], f"input {self._names[0]}", stream)
        inputs = [call.view(x, f"input {name}") for name, x in zip(self._names, given, strict=True)]
        results = (
            [call.empty(shape) for _, shape in self._outputs] if out is None else self._out(out)
        )
        outputs = [
            call.view(y, f"output {name}")
            for (name, _), y in zip(self._outputs, results, strict=True)
        ]
        cache = (
            self._frozen.kept_for([given[i] for i in self._params], _core.WeightCache)
            if self._frozen
            else None
        )
        call.run(self._program, inputs, outputs, cache)
        if out is not None:
            return out
        return results[0] if len(results) == 1 else tuple(results)

    def _out(self, out: Any) -> Sequence[Any]:
        given = out if isinstance(out, tuple | list) else (out,)
        if len(given) != len(self._outputs):
            raise Error(f"the graph has {len(self._outputs)} outputs but out holds {len(given)}")
        return given

    def _bind(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        if len(inputs) == len(self._names) and not named:
            return inputs
        takes = f"the graph takes {', '.join(self._names)}"
        if len(inputs) > len(self._names):
            raise Error(f"{len(inputs)} inputs were given, but {takes}")
        rest = self._names[len(inputs) :]
        for name in named:
            if name not in rest:
                fault = "is given twice" if name in self._names else "is unknown"
                raise Error(f"input {name} {fault}: {takes}")
        if missing := [name for name in rest if name not in named]:
            raise Error(f"missing input {', '.join(missing)}: {takes}")
        return (*inputs, *(named[name] for name in rest))

    def _results(self, out: Any) -> list[NDArray[np.float32]]:
        if out is None:
            return [_core.empty(shape, ()) for _, shape in self._outputs]
        results = []
        for (name, _), tensor in zip(self._outputs, self._out(out), strict=True):
            results.append(_as_array(tensor, f"output {name}"))
            if not results[-1].flags.writeable:
                raise Error(f"output {name} is read-only")
        return results


def load(path: str | os.PathLike[str], *, options: Mapping[str, Any] | None = None) -> Program:
    """Compile a `.tfg` graph."""
    return Program(_graphs.read_graph(path), Options.parse(options))
