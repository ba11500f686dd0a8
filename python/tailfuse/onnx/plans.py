"""A model's compiled graphs, one for each of the latest shapes that it was called with."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tailfuse import _core
from tailfuse._compiled import Compiled, shape_of
from tailfuse._core import Error
from tailfuse._locks import new_lock
from tailfuse._options import Options
from tailfuse.onnx import sizes
from tailfuse.onnx.model import Array, Input, Model, Shape
from tailfuse.onnx.support import LARGEST_SETTING
from tailfuse.onnx.translate import translate

_MOST_PLANS = 8
_SMALL = 1 << 14  # Elements.


def _setting(port: Input, given: Any) -> tuple[Shape, bytes]:
    try:
        array = np.asarray(given)
    except (RuntimeError, TypeError, ValueError) as error:
        raise Error(f"input {port.name} must be a list or an array on the CPU: {error}") from error
    if array.size and not np.can_cast(array.dtype, port.dtype, "same_kind"):
        raise Error(f"input {port.name} has dtype {array.dtype} but must be {port.dtype}")
    if array.size > LARGEST_SETTING:
        limit = f"may hold {LARGEST_SETTING} values, not {array.size}"
        raise Error(f"input {port.name} is read while planning, and so {limit}")
    converted = array.astype(port.dtype)
    if port.dtype.kind in "iu" and (lost := array[converted != array]).size:
        raise Error(f"input {port.name} holds {lost[0]}, which does not fit {port.dtype}")
    return array.shape, converted.tobytes()


def _given(port: Input, part: Any) -> Shape | Array:
    """What one part of a plan's key says of its input."""
    shape: Shape = part[0] if port.is_setting else part
    if not port.accepts(shape):
        fault = f"has shape {list(shape)} but the model expects {port.shown()}"
        raise Error(f"input {port.name} {fault}")
    return np.frombuffer(part[1], port.dtype).reshape(shape) if port.is_setting else shape


class _Packing:
    """Packed weights that some plans share. It finds them by address, so it keeps those in use."""

    def __init__(self) -> None:
        self.cache = _core.WeightCache()
        self.plans = 0
        self._arrays: dict[object, Array] = {}

    def adopt(self, array: Array) -> Array:
        """Each translation derives its own small constants, such as a batch norm's scale."""
        key = (array.shape, array.tobytes()) if array.size <= _SMALL else id(array)
        return self._arrays.setdefault(key, array)


class _Plan(NamedTuple):
    compiled: Compiled
    packing: _Packing


class _Compiler:
    def __init__(self, model: Model, options: Options) -> None:
        self._model = model
        self._options = options
        self._lock = new_lock()
        self._packing = _Packing()

    def __call__(self, *key: Any) -> _Plan:
        ports = self._model.inputs
        network = translate(self._model, list(map(_given, ports, key)))
        with self._lock:
            if self._packing.plans == _MOST_PLANS:  # It never forgets, so it must be replaced.
                self._packing = _Packing()
            packing = self._packing
            packing.plans += 1
            weights = {name: packing.adopt(array) for name, array in network.weights.items()}
        names = [port.name for port in ports if not port.is_setting], self._model.output_names
        network = replace(network, weights=weights)
        return _Plan(Compiled(network, self._options, names, packing.cache), packing)


class Plans:
    def __init__(self, model: Model, options: Options) -> None:
        self._names = model.input_names
        self._model = model
        self._has_settings = any(port.is_setting for port in model.inputs)
        self._plan = functools.lru_cache(_MOST_PLANS)(_Compiler(model, options))
        self._latest: _Plan | None = None
        if sizes.are_fixed(model):  # Whatever is wrong with it then shows at once.
            self._latest = self._plan(*sizes.input_shapes(model))

    def run(self, given: Sequence[Any], out: Any, stream: int | None) -> Any:
        key: Any = map(shape_of, given, self._names)
        if self._has_settings:
            pairs = list(zip(self._model.inputs, given, strict=True))
            key = [_setting(p, x) if p.is_setting else shape_of(x, p.name) for p, x in pairs]
            given = [x for port, x in pairs if not port.is_setting]
        self._latest = plan = self._plan(*key)
        return plan.compiled.run(given, out, stream)

    def explain(self) -> str:
        if self._latest:
            return self._latest.compiled.explain()
        try:
            shapes = sizes.input_shapes(self._model)
        except Error as error:
            raise Error(
                f"{self._model.source}: its plan depends on a call; make one first"
            ) from error
        return self._plan(*shapes).compiled.explain()
