"""Graphs and ONNX models as callables, without PyTorch."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tailfuse import _core, _cuda, _extras, _foreign, _graphs, _ports, _timeline
from tailfuse._compiled import Compiled
from tailfuse._core import Error
from tailfuse._graphs import Network
from tailfuse._locks import importing
from tailfuse._options import Options
from tailfuse._ports import Port
from tailfuse.onnx.model import Model

if TYPE_CHECKING:
    from tailfuse._profile import Profile
    from tailfuse.onnx.loops import Runner

Source = str | os.PathLike[str] | bytes | bytearray | memoryview


class Program:
    """A compiled graph or model; `tailfuse.load` makes one.

    Any number of threads may call it at once. It can be pickled, with its weights and options.
    """

    def __init__(self, source: _core.Graph | Network | Model, options: Options) -> None:
        self._source = Network(source) if isinstance(source, _core.Graph) else source
        self._options = options
        self._runner: Compiled | Runner
        if isinstance(self._source, Network):
            self._runner = Compiled(self._source, options)
        else:
            from tailfuse.onnx import runners

            self._runner = runners.runner_of(self._source, options)
        self._names = self._source.input_names

    def __call__(
        self, /, *inputs: Any, out: Any = None, stream: int | None = None, **named: Any
    ) -> Any:
        """Run on the inputs, and any params that are not stored, in their order or by name.

        Returns a NumPy array, or a tuple of them for several outputs. With `out`, a tensor or a
        tuple of tensors, it writes there and returns that. CUDA tensors give CUDA results, which
        are only enqueued: on `stream`, or else on PyTorch's current stream or the default one.
        """
        if named or len(inputs) != len(self._names):
            inputs = self._bind(inputs, named)
        return self._runner.run(inputs, out, stream)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._options)

    @property
    def inputs(self) -> list[Port]:
        """What a call passes, in order."""
        return _ports.inputs(self._source)

    @property
    def outputs(self) -> list[Port]:
        """What a call returns, in order."""
        return _ports.outputs(self._source)

    def explain(self) -> str:
        """Describe the rewrites, stages, tiles, FLOPs and bytes, for row-major tensors.

        A model with symbolic dimensions is described as it was last called.
        """
        return self._runner.explain()

    def profile(self, /, *inputs: Any, **named: Any) -> "Profile":
        """Time each stage, over several calls with these inputs on the CPU."""
        with importing:
            from tailfuse._profile import Profile

        given = self._bind(inputs, named)
        for name, tensor in zip(self._names, given, strict=True):
            if _cuda.is_cuda(tensor):
                raise Error(f"profile: it times calls on the CPU, but input {name} is on a GPU")
        for _ in range(_timeline.WARM_UPS):
            self(*given)
        return Profile(_timeline.repeat(lambda: _timeline.Timeline(lambda: self(*given))))

    def _bind(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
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


def is_onnx(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def _read_graph(path: str | os.PathLike[str]) -> _core.Graph:
    try:
        return _graphs.read_graph(path)
    except Error:
        _foreign.refuse(Path(path))
        raise


def read_onnx(source: Source, folder: Path | None = None, *, falls_back: bool = False) -> Model:
    """Whatever its name. `folder` holds the external data of a model that is given as bytes."""
    _extras.require("onnx", ["onnx"], "an ONNX model")
    from tailfuse.onnx import reading

    if isinstance(source, str | os.PathLike):
        return reading.read_model(Path(source), falls_back=falls_back)
    if not isinstance(source, bytes | bytearray | memoryview):
        given = type(source).__name__
        remedy = ": pass model.SerializeToString()" if given == "ModelProto" else ""
        raise Error(f"a model is given as a path or as ONNX's bytes, not as {given}{remedy}")
    return reading.read_bytes(bytes(source), folder, falls_back=falls_back)


def read(source: Source, *, falls_back: bool = False) -> Network | Model:
    if isinstance(source, str | os.PathLike) and not is_onnx(source):
        with importing:  # It takes milliseconds, which an ONNX model can save.
            from tailfuse import _stored

        return _stored.with_weights(_read_graph(source), Path(source))
    return read_onnx(source, falls_back=falls_back)


def load(path: Source, *, options: Mapping[str, Any] | None = None) -> Program:
    """Compile a `.tfg` graph, an `.onnx` model, or an ONNX model's bytes."""
    chosen = Options.parse(options)
    return Program(read(path, falls_back=bool(chosen.fallback)), chosen)
