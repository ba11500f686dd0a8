"""How each contender is made ready to run a problem, with the options that suit it best."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from tailfuse._core import Error
from tailfuse._options import Options
from tailfuse._program import Program, is_onnx
from tailfuse.bench import problems
from tailfuse.bench.cases import Case, FileCase, GraphCase
from tailfuse.bench.contenders import Contender
from tailfuse.bench.protocol import Protocol
from tailfuse.onnx.model import Model

Call = Callable[[], Any]
Bind = Callable[[], Call]  # Returns a call on the inputs that the case drew last.

# What an engine would import during its first call, which is to time its work and not that.
IMPORTS = {
    "tailfuse": ("tailfuse.torch.backend",),
    "inductor": ("tailfuse.bench.inductor_ready",),
    "onnxruntime": ("torch.onnx", "onnxscript", "torch._dynamo"),
    "openvino": ("torch.onnx", "onnxscript", "torch._dynamo"),
}


@dataclass
class Entry:
    contender: Contender
    case: Case
    protocol: Protocol
    folder: Path
    uses_torch: bool

    def __post_init__(self) -> None:
        self.onnx_file = _own_file(self.case) if "onnxscript" in self.contender.packages else None

    def bind_module(self, module: Callable[..., Any]) -> Bind:
        return lambda: functools.partial(module, *self.case.tensors())


def _tailfuse(entry: Entry) -> Bind:
    case, frozen = entry.case, entry.contender.frozen
    if isinstance(case, GraphCase) and not entry.uses_torch:
        # Reading an ONNX file is part of a first call, as it is for the peers.
        name = case.problem.name
        reads = is_onnx(name) and not entry.contender.widened
        network = case.problem.network() if reads else case.network()
        program = Program(network, Options(freeze=frozen))
        return lambda: functools.partial(program, *case.passed())
    import torch

    from tailfuse.torch.backend import backend

    options: Any = {"freeze": frozen or (isinstance(case, GraphCase) and case.network().is_frozen)}
    return entry.bind_module(torch.compile(case.model, backend=backend, options=options))


def _eager(entry: Entry) -> Bind:
    return entry.bind_module(entry.case.model)


def _inductor(entry: Entry) -> Bind:
    import torch._inductor.config

    torch._inductor.config.freezing = entry.contender.frozen
    torch._inductor.config.fallback_random = True  # Dropout then draws the reference's mask.
    return entry.bind_module(torch.compile(entry.case.model))


def _own_file(case: Case) -> tuple[str, dict[str, int]] | None:
    """The problem's ONNX file and its symbolic extents, unless its batch or type is another."""
    if not isinstance(case, GraphCase) or case.problem.dtype or not is_onnx(case.problem.name):
        return None
    model = problems.read(case.problem.name)
    assert isinstance(model, Model)
    ports = [port for port in model.inputs if not port.is_setting]
    pairs = list(zip(ports, (x.shape for x in case.passed()), strict=True))
    if not all(port.accepts(shape) for port, shape in pairs):
        return None
    extents = (pair for port, shape in pairs for pair in zip(port.dims or (), shape, strict=True))
    return case.problem.name, {dim: extent for dim, extent in extents if isinstance(dim, str)}


def _onnx_file(entry: Entry) -> tuple[str, dict[str, int]]:
    if entry.onnx_file:
        return entry.onnx_file
    import torch

    path = str(entry.folder / "model.onnx")
    inputs = tuple(entry.case.tensors())
    torch.onnx.export(entry.case.model, inputs, path, dynamo=True, verbose=False)
    return path, {}


def _arrays(case: Case) -> list[Any]:
    tensors = [x for x in case.tensors() if hasattr(x, "numpy")]
    if any(str(x.dtype) == "torch.bfloat16" for x in tensors):
        raise Error("it takes NumPy's own types, and bfloat16 is none of them")
    return [x.numpy() for x in tensors]


def _feed(entry: Entry) -> list[Any]:
    """For the ONNX file that a peer runs. A problem's own takes its settings too."""
    case, arrays = entry.case, _arrays(entry.case)
    if not entry.onnx_file or not isinstance(case, GraphCase) or not case.problem.settings:
        return arrays
    from tailfuse.onnx import sizes

    model = problems.read(case.problem.name)
    assert isinstance(model, Model)
    values = sizes.setting_values(model, case.problem.settings)
    return [values[port.name] if port.is_setting else arrays.pop(0) for port in model.inputs]


def onnxruntime_session(path: str | Path, threads: int, extents: Mapping[str, int]) -> Any:
    """`extents` fixes symbolic dimensions by name."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    for name, extent in extents.items():
        options.add_free_dimension_override_by_name(name, extent)
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def openvino_hints(threads: int) -> dict[str, object]:
    return {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }


def _onnxruntime(entry: Entry) -> Bind:
    path, extents = _onnx_file(entry)
    session = onnxruntime_session(path, entry.protocol.threads, extents)
    names = [port.name for port in session.get_inputs()]
    return lambda: functools.partial(session.run, None, dict(zip(names, _feed(entry), strict=True)))


def _openvino(entry: Entry) -> Bind:
    import openvino

    hints = openvino_hints(entry.protocol.threads)
    core, (path, extents) = openvino.Core(), _onnx_file(entry)
    model = core.read_model(path)
    if extents:
        model.reshape({i: list(x.shape) for i, x in enumerate(_feed(entry))})
    request = core.compile_model(model, "CPU", hints).create_infer_request()

    def infer(feed: list[Any]) -> Any:
        return request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()

    return lambda: functools.partial(infer, _feed(entry))


@contextlib.contextmanager
def _parameters_made() -> Iterator[list[Any]]:
    from torch.nn.modules.module import register_module_parameter_registration_hook

    made: list[Any] = []
    with register_module_parameter_registration_hook(lambda _, __, value: made.append(value)):
        yield made


def _copy_params(case: GraphCase, model: Any, made: list[Any], path: str) -> None:
    """A graph's params have no names that a module shares: pair them by size, and then in order."""
    kept = {id(x) for x in model.parameters()}
    unpaired = list({id(x): x for x in (*made, *model.parameters()) if id(x) in kept}.values())
    for param in case.tensors("param"):
        found = [i for i, x in enumerate(unpaired) if x.squeeze().shape == param.squeeze().shape]
        if not found:
            raise Error(f"{path}: ModelNew has no parameter for the graph's {list(param.shape)}")
        target = unpaired.pop(found[0])
        target.copy_(param.reshape(target.shape))


def _model_new(entry: Entry) -> Bind:
    from tailfuse.bench.model_file import ModelFile

    case, path = entry.case, entry.contender.path or ""
    load = functools.partial(ModelFile, path, ["ModelNew"], case.problem.dtype)
    if isinstance(case, FileCase):
        file = case.file if path == case.file.path else load()
        model = file.build("ModelNew", case.file.init_inputs())
    else:
        file = load()
        with _parameters_made() as made:
            model = file.build("ModelNew", None if "get_init_inputs" in file.names else ())
        _copy_params(case, model, made, path)
    return entry.bind_module(model.to(case.place))


ENGINES: dict[str, Callable[[Entry], Bind]] = {
    "tailfuse": _tailfuse,
    "eager": _eager,
    "inductor": _inductor,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "model_new": _model_new,
}


def import_for(contender: Contender) -> None:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # It then sends nothing.
    for name in (*IMPORTS.get(contender.engine, ()), *contender.packages):
        import_module(name)
