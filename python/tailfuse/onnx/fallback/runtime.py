"""Sessions of ONNX Runtime."""

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tailfuse import _extras
from tailfuse._core import Error
from tailfuse._locks import importing
from tailfuse._tensors import dtype_named
from tailfuse.onnx import kinds
from tailfuse.onnx.fallback.encoding import Encoded
from tailfuse.onnx.fallback.without_bfloat16 import has_bfloat16, holds_bfloat16, replaced
from tailfuse.onnx.kinds import Kind
from tailfuse.onnx.model import Body, Input, Model, Node
from tailfuse.onnx.session_options import CPU

_ONLY_FATAL = 4  # What it would log, it raises too.


def _library() -> Any:
    _extras.require("onnxruntime", ["onnxruntime"], "the fallback")
    with importing:
        import onnxruntime

    return onnxruntime


@functools.cache
def _share_an_arena() -> None:
    """It serves only the sessions that ask for it. The user may have made one already."""
    library = _library()
    kind, memory = library.OrtAllocatorType.ORT_ARENA_ALLOCATOR, library.OrtMemType.DEFAULT
    with contextlib.suppress(Exception):
        place = library.OrtMemoryInfo("Cpu", kind, 0, memory)
        library.create_and_register_allocator(place, library.OrtArenaCfg({}))


def _opened(
    model: Model, threads: int, *, will_run: bool = True, is_alone: bool = True
) -> tuple[Any, list[Any]]:
    """A session, and the weights that must live as long."""
    library, encoded = _library(), Encoded(model)
    options = library.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _ONLY_FATAL
    # Or its threads would spin on, while the engine's need the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not is_alone:  # Or each part of a model would keep the memory of its largest call.
        _share_an_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
    if not will_run:
        options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    # The session reads the weights where they lie only if it gets them in both ways.
    weights = list(map(library.OrtValue.ortvalue_from_numpy, encoded.weights.values()))
    if weights:
        options.add_external_initializers(list(encoded.weights), weights)
    for name, value in zip(encoded.weights, weights, strict=True):
        options.add_initializer(name, value)
    # The user may have put tailfuse's class in the place of the public one.
    own_class = library.capi.onnxruntime_inference_collection.InferenceSession
    try:
        return own_class(encoded.data, options, [CPU], enable_fallback=0), weights
    except Exception as error:  # Its errors have no base class of their own.
        raise Error(f"ONNX Runtime refuses it: {error}") from error


class Session:
    def __init__(self, model: Model, threads: int, *, is_alone: bool) -> None:
        self._widened = [i for i, x in enumerate(model.inputs) if holds_bfloat16(x)]
        self._rounded = {i: x.dtype for i, x in enumerate(model.output_ports) if holds_bfloat16(x)}
        self._model = model = replaced(model, kinds.FLOAT32)
        self._inputs, self._outputs = model.input_names, model.output_names
        # ONNX Runtime returns the bytes of a float8 type as uint8.
        ports = enumerate(model.output_ports)
        self._narrow = {i: x.dtype for i, x in ports if x.dtype.name.startswith("float8")}
        self._held: tuple[Any, list[Any]] | None = _opened(model, threads, is_alone=is_alone)
        _sessions.add(self)

    def abandon(self) -> None:
        """A forked child lacks the session's threads, and to free it would be to wait for them."""
        if self._held:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._held))
            self._held = None

    def run(self, given: Sequence[Any]) -> list[Any]:
        self._held = held = self._held or _opened(self._model, threads=1)
        given = list(given)
        for i in self._widened:
            given[i] = given[i].astype(np.float32)
        try:
            results: list[Any] = held[0].run(
                self._outputs, dict(zip(self._inputs, given, strict=True))
            )
        except MemoryError:
            raise
        except Exception as error:
            raise Error(f"in ONNX Runtime: {error}") from error
        for i, dtype in self._narrow.items():
            results[i] = results[i].view(dtype)
        for i, dtype in self._rounded.items():
            results[i] = results[i].astype(dtype)
        return results


def _abandon_all() -> None:
    for session in _sessions:
        session.abandon()


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
os.register_at_fork(after_in_child=_abandon_all)


def _output_kinds(model: Model) -> list[Kind]:
    session, _ = _opened(model, threads=1, will_run=False)
    return [kinds.parsed(port.type) for port in session.get_outputs()]


class Probe:
    """Asks ONNX Runtime for the types of a node's results, which it knows in any domain."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._found: dict[str, list[Kind | None]] = {}

    def __call__(self, node: Node, known: Mapping[str, Kind | None]) -> list[Kind | None]:
        is_plain = not any(isinstance(x, Body | np.ndarray) for x in node.attributes.values())
        given, wanted = list(map(known.get, node.inputs)), list(map(bool, node.outputs))
        form = repr([node.op, node.opset, node.attributes, given, wanted])
        if not is_plain or form not in self._found:
            self._found[form] = self._ask(node, known)
        return self._found[form]

    def _ask(self, node: Node, known: Mapping[str, Kind | None]) -> list[Kind | None]:
        stored, read = self._model.body.constants, list(dict.fromkeys(node.outer_reads()))
        outputs = list(filter(None, node.outputs))
        alone = replace(
            self._model,
            inputs=[Input.of(name, known.get(name)) for name in read if name not in stored],
            body=Body([node], {name: stored[name] for name in read if name in stored}, outputs),
        )
        try:
            found = _output_kinds(replaced(alone, kinds.FLOAT32))
            if has_bfloat16(alone):  # The results that follow its stand-in have that type.
                others = _output_kinds(replaced(alone, kinds.FLOAT16))
                pairs = zip(found, others, strict=True)
                found = [x if x == y else dtype_named("bfloat16") for x, y in pairs]
        except Error as error:
            raise Error(f"node {node.name} ({node.op}): {error}") from error
        return list(map(dict(zip(outputs, found, strict=True)).get, node.outputs))
