"""One graph of fixed shapes, compiled, with any weights that it owns."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tailfuse import _core, _cuda, _graphs
from tailfuse._core import Error
from tailfuse._frozen import FrozenWeights
from tailfuse._graphs import Network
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


def shape_of(tensor: Any, name: str) -> tuple[int, ...]:
    if type(tensor) is np.ndarray:
        return cast(tuple[int, ...], tensor.shape)
    what = f"input {name}"
    if _cuda.is_cuda(tensor):
        return tuple(_cuda.Call(tensor, what, None).view(tensor, what)[1])
    return tuple(_as_array(tensor, what).shape)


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
        shapes = [node.shape for node in _graphs.outputs(network.graph)]
        self._outputs = list(zip(output_names, shapes, strict=True))

        self._weights = [network.weights.get(x.name) for x in _graphs.sources(network.graph)]
        self._held = _core.HeldInputs()
        for position, array in enumerate(self._weights):
            if array is not None:
                self._held.hold(position, array)
        self._uploads: dict[int, tuple[list[Any], list[Any]]] = {}  # Views and owners, by GPU.

        self._params = [i for i, node in enumerate(network.passed()) if node.op == "param"]
        frozen = options.freeze or network.is_frozen
        self._frozen = FrozenWeights[_core.WeightCache]() if frozen and self._params else None
        self._cpu_cache = cpu_cache
        self._program = options.compile(network.graph, freeze=frozen)

    def run(self, given: Sequence[Any], out: Any, stream: int | None) -> Any:
        first = given[0] if given else None
        cache = None  # A frozen program then uses its own.
        if self._frozen:
            cache = self._frozen.kept_for([given[i] for i in self._params], _core.WeightCache)
        if stream is not None or (type(first) is not np.ndarray and _cuda.is_cuda(first)):
            results = self._run_on_gpu(given, out, stream, cache)
        else:
            arrays = list(map(_as_array, given, self._labels))
            results = self._results(out)
            self._program.run(arrays, results, 0, cache or self._cpu_cache, self._held)
        if out is not None:
            return out
        return results[0] if len(results) == 1 else tuple(results)

    def explain(self) -> str:
        return self._program.explain()

    def _run_on_gpu(
        self, given: Sequence[Any], out: Any, stream: int | None, cache: _core.WeightCache | None
    ) -> Sequence[Any]:
        if not given:
            raise Error("a stream was given, but there is no input to say on which GPU")
        call = _cuda.Call(given[0], self._labels[0], stream)
        passed = iter(list(map(call.view, given, self._labels)))
        results = (
            [call.empty(shape) for _, shape in self._outputs] if out is None else self._out(out)
        )
        outputs = [
            call.view(y, f"output {name}")
            for (name, _), y in zip(self._outputs, results, strict=True)
        ]
        weights = self._weights_on(int(given[0].__dlpack_device__()[1]))
        call.run(self._program, [view or next(passed) for view in weights], outputs, cache)
        return results

    def _weights_on(self, device: int) -> list[Any]:
        if device not in self._uploads:
            views: list[Any] = [None] * len(self._weights)
            buffers = []
            for i, array in enumerate(self._weights):
                if array is not None:
                    buffers.append(buffer := _core.CudaBuffer(device, array.nbytes, 0))
                    buffer.write(np.ascontiguousarray(array))
                    buffer.synchronize()  # Calls may come on any stream.
                    views[i] = buffer.address, array.shape, ()
            self._uploads.setdefault(device, (views, buffers))
        return self._uploads[device][0]

    def _out(self, out: Any) -> Sequence[Any]:
        given = out if isinstance(out, tuple | list) else (out,)
        if len(given) != len(self._outputs):
            raise Error(f"the graph has {len(self._outputs)} outputs but out holds {len(given)}")
        return given

    def _results(self, out: Any) -> list[NDArray[np.float32]]:
        if out is None:
            return [_core.empty(shape, ()) for _, shape in self._outputs]
        results = []
        for (name, _), tensor in zip(self._outputs, self._out(out), strict=True):
            results.append(_as_array(tensor, f"output {name}"))
            if not results[-1].flags.writeable:
                raise Error(f"output {name} is read-only")
        return results
