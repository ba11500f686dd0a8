"""A model's translations, and its plans for the latest shapes that it was called with."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tailfuse import _core, _cuda
from tailfuse._compiled import Bound, Compiled, shape_of
from tailfuse._core import Error
from tailfuse._locks import new_lock
from tailfuse._options import Options
from tailfuse._tensors import is_float
from tailfuse.onnx import feeds, settings, sizes
from tailfuse.onnx.loops import Pieces, Repeated
from tailfuse.onnx.model import Array, Input, Model, Node, Shape, Unsupported
from tailfuse.onnx.translate import translate

_MOST_VARIANTS = 8
_SMALL = 1 << 14  # Elements.


def _setting(port: Input, given: Any) -> tuple[Shape, bytes]:
    array = feeds.setting(port, given)
    return array.shape, array.tobytes()


def _given(port: Input, part: Any) -> Shape | Array:
    """What one part of a plan's key says of its input."""
    shape: Shape = part[0] if port.is_setting else part
    feeds.check_shape(port, shape)
    return np.frombuffer(part[1], port.dtype).reshape(shape) if port.is_setting else shape


class _Packing:
    """Packed weights that variants share. It finds them by address, so it keeps those in use."""

    def __init__(self) -> None:
        self.cache = _core.WeightCache()
        self.variants = 0
        self._arrays: dict[object, Array] = {}

    def adopt(self, array: Array) -> Array:
        """Each translation derives its own small constants, such as a batch norm's scale."""
        is_small = array.size <= _SMALL
        key = (array.shape, array.tobytes()) if is_small else _core.places([array])
        return self._arrays.setdefault((key, array.dtype), array)


class _Variant(NamedTuple):
    """One translation. It serves the shapes at which each of its rules would decide the same."""

    settings: list[object]
    pieces: Pieces
    packing: _Packing


class _Plan(NamedTuple):
    variant: _Variant
    bounds: list[Bound]

    def explain(self) -> str:
        return self.variant.pieces.explain(self.bounds)


class _Refusal(NamedTuple):
    """It is kept as a plan is, so that the fallback does not wait for a translation each time."""

    message: str
    node: Node

    def error(self) -> Unsupported:
        error = Unsupported(self.message)
        error.node = self.node
        return error


class _Variants:
    def __init__(self, model: Model, options: Options, *, on_gpu: bool) -> None:
        self._model = model
        self._options = options
        self._on_gpu = on_gpu
        self._lock = new_lock()
        self._packing = _Packing()
        self._kept: list[_Variant] = []  # The latest first. It is replaced, and never changed.

    def __call__(self, *key: Any) -> _Plan | _Refusal:
        ports = self._model.inputs
        given = list(map(_given, ports, key))
        values = [part for port, part in zip(ports, key, strict=True) if port.is_setting]
        shapes = [each for each in given if isinstance(each, tuple)]
        for variant in self._kept:
            if variant.settings == values:
                try:
                    bounds = variant.pieces.bind(*shapes)
                    break
                except Error:  # If the shapes are wrong, translating says why.
                    pass
        else:
            try:
                variant = self._translate(given, values)
            except Unsupported as refusal:
                return _Refusal(str(refusal), refusal.node)
            bounds = variant.pieces.bind(*shapes)
        others = [each for each in self._kept if each is not variant]
        self._kept = [variant, *others[: _MOST_VARIANTS - 1]]
        return _Plan(variant, bounds)

    def _translate(self, given: list[Shape | Array], values: list[object]) -> _Variant:
        model = self._model
        symbols, on_gpu = sizes.symbols(model, given), self._on_gpu
        # Loops cut their tensors with NumPy.
        pieces = translate(model, given, symbols, may_loop=not on_gpu, on_gpu=on_gpu)
        with self._lock:
            if self._packing.variants == _MOST_VARIANTS:  # It never forgets, so it is replaced.
                self._packing = _Packing()
            packing = self._packing
            packing.variants += 1
            networks = [
                replace(x, weights={name: packing.adopt(each) for name, each in x.weights.items()})
                for x, _ in pieces
            ]
        inputs = [port.name for port in model.inputs if not port.is_setting]
        compiled = []
        for network in networks:
            outputs = model.output_names if network is networks[-1] else network.output_names
            names = [*inputs, *network.input_names[len(inputs) :]], outputs
            compiled.append(Compiled(network, self._options, names, packing.cache))
        loops = [
            [
                Repeated(Plans(loop.model, self._options), places, loop.is_backward)
                for loop, places in piece.loops
            ]
            for piece in pieces[:-1]
        ]
        return _Variant(values, Pieces(compiled, loops), packing)


class Plans:
    def __init__(self, model: Model, options: Options, *, on_gpu: bool = False) -> None:
        self._names = model.input_names
        self._model = model
        self._options = options
        self._has_settings = any(port.is_setting for port in model.inputs)
        loose = {x.name for x in model.inputs if not is_float(x.dtype)} | settings.exponents(model)
        self._loose = [i for i, name in enumerate(self._names) if name in loose]  # Lists will do.
        self._is_for_gpu = on_gpu
        self._for_gpu: dict[frozenset[str], Plans] = {}  # By the inputs that are on the CPU.
        variants = _Variants(model, options, on_gpu=on_gpu)
        nodes = sum(1 for _ in model.body.walk())
        self._cached = functools.lru_cache(_core.shapes_kept(nodes))(variants)
        self._latest: _Plan | None = None
        if sizes.are_fixed(model):  # Whatever is wrong with it then shows at once.
            self._latest = self._plan(sizes.input_shapes(model))

    def _plan(self, key: Any) -> _Plan:
        if isinstance(plan := self._cached(*key), _Refusal):
            raise plan.error()
        return plan

    def _run_on_gpu(self, given: Sequence[Any], out: Any, stream: int | None) -> Any:
        """Small integers and exponents may stay on the CPU, and are then settings."""
        pairs = zip(self._names, given, strict=True)
        on_cpu = frozenset(name for name, x in pairs if not _cuda.is_cuda(x))
        on_cpu &= settings.small_integers(self._model) | settings.exponents(self._model)
        if (plans := self._for_gpu.get(on_cpu)) is None:
            model = settings.marked(self._model, on_cpu)
            plans = self._for_gpu[on_cpu] = Plans(model, self._options, on_gpu=True)
        results = plans.run(given, out, stream)
        self._latest = plans._latest
        return results

    def run(self, given: Sequence[Any], out: Any, stream: int | None) -> Any:
        if not self._is_for_gpu:
            for x in given:
                if stream is not None or (type(x) is not np.ndarray and _cuda.is_cuda(x)):
                    return self._run_on_gpu(given, out, stream)
            if self._loose:
                given = list(given)
                for i in self._loose:
                    given[i] = feeds.converted(self._model.inputs[i], given[i])
        key: Any = map(shape_of, given, self._names)
        if self._has_settings:
            pairs = list(zip(self._model.inputs, given, strict=True))
            key = [_setting(p, x) if p.is_setting else shape_of(x, p.name) for p, x in pairs]
            given = [x for port, x in pairs if not port.is_setting]
        self._latest = plan = self._plan(key)
        return plan.variant.pieces.run(given, out, stream, plan.bounds)

    def explain(self) -> str:
        if self._latest:
            return self._latest.explain()
        try:
            sizes.setting_values(self._model, {})
            shapes = sizes.input_shapes(self._model)
        except Error as error:
            raise Error(
                f"{self._model.source}: its plan depends on a call; make one first"
            ) from error
        return self._plan(shapes).explain()
