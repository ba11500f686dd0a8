"""Which arguments of a region are weights, and what is kept for them."""

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.utils.dlpack import to_dlpack

from tailfuse import _core
from tailfuse._frozen import Kept
from tailfuse._tensors import is_lazy
from tailfuse.torch import gpu
from tailfuse.torch.variants import TRACED

STATISTIC = "tailfuse_statistic"

_version_of = operator.attrgetter("_version")
_latest: "weakref.WeakValueDictionary[object, Weights]" = weakref.WeakValueDictionary()


def current_frame() -> int | None:
    """Dynamo's number for the function that it is compiling. A reset starts them anew."""
    compile_id = torch._guards.CompileContext.current_compile_id()
    return compile_id.frame_id if compile_id else None


def forget_frames() -> None:
    _latest.clear()


def mark_statistics(graph: fx.Graph) -> None:
    """Mark the model's own vectors that the graph only reads, such as a running mean.

    The engine may fold those into the weights, because it compares vectors on each call.
    """
    traced = torch._guards.TracingContext.get().fw_metadata
    placeholders = graph.find_nodes(op="placeholder")
    if traced is None or len(traced.input_info) != len(placeholders):
        return
    for i in traced.static_input_indices:
        value = placeholders[i].meta.get("val")
        if (
            isinstance(value, torch.Tensor)
            and value.dim() == 1
            and not traced.input_info[i].mutates_data
        ):
            placeholders[i].meta[STATISTIC] = True


def frozen_positions(graph: fx.Graph, args: Sequence[Any]) -> list[int]:
    """Only parameters are promised not to change: a weight may also be an activation."""
    pairs = enumerate(zip(graph.find_nodes(op="placeholder"), args, strict=True))
    promised = [i for i, (node, x) in pairs if isinstance(x, nn.Parameter) or node.meta[STATISTIC]]
    # A GPU finds packed weights by address, and each call resolves a lazy tensor to a new one.
    return [i for i in promised if not (is_lazy(args[i]) and gpu.is_gpu(args[i].device))]


def layout_key(args: Sequence[Any]) -> tuple[object, ...]:
    return tuple((x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in args)


class Steady:
    """Parameters that are not frozen. Their layouts seldom change, and are tested all at once."""

    LEAST = 16  # Fewer are not worth it.

    def __init__(self, graph: fx.Graph, args: Sequence[Any]) -> None:
        pairs = enumerate(zip(graph.find_nodes(op="placeholder"), args, strict=True))
        self.positions = [
            i for i, (node, x) in pairs if isinstance(x, nn.Parameter) and _has_one_shape(node)
        ]
        self._latest: tuple[Callable[..., bool], str] | None = None

    def key(self, args: Sequence[Any]) -> str:
        own = [args[i] for i in self.positions]
        latest = self._latest
        if latest is None or not latest[0](*own):
            latest = self._latest = gpu.guard_for(own), repr(layout_key(own))
        return latest[1]


def _has_one_shape(placeholder: fx.Node) -> bool:
    return all(type(extent) is int for extent in placeholder.meta[TRACED].shape)


class Weights(Kept):
    """One model's frozen tensors. A network has hundreds, so no Python runs for each in a call."""

    def __init__(self, args: Sequence[Any], frozen: Sequence[int], *, on_cpu: bool) -> None:
        self._is_alike = gpu.guard_for([args[i] for i in frozen])
        weights = [args[i].detach() for i in frozen]  # No other thread can give these new memory.
        self._is_counted = [not x.is_inference() for x in weights]
        super().__init__(weights, on_cpu=on_cpu)
        self.key = repr(layout_key(weights))  # A string remembers its hash.
        self.held = _core.HeldInputs()
        if not on_cpu:
            return
        positions = list(itertools.accumulate(isinstance(x, torch.Tensor) for x in args))
        for i, (place, x) in enumerate(zip(frozen, weights, strict=True)):
            if i in self.copies:
                self.held.hold(positions[place] - 1, self.copies[i])
            else:
                self.held.borrow(positions[place] - 1, to_dlpack(x))

    def share_cache(self, function: object, weights: Sequence[Any]) -> None:
        """Dynamo has a graph for each kind of shape that a function meets. They pack only once."""
        if any(map(is_lazy, weights)):  # Each has its own copy, and the cache goes by address.
            return
        stamps = (
            (id(x.untyped_storage()), x.data_ptr(), None if x.is_inference() else x._version)
            for x in weights
        )
        key = function, frozenset(zip(stamps, layout_key(weights), strict=True))
        other = _latest.get(key)
        if other and other.has_same_values() and other._copied() == self._copied():
            self.cache = other.cache
        _latest[key] = self

    def _copied(self) -> set[int]:
        return {copy.ctypes.data for copy in self.copies.values()}

    def is_current(self, weights: Sequence[Any]) -> bool:
        return self._is_alike(*weights) and super().is_current(weights)

    def _stamp(self, weights: Sequence[Any]) -> object:
        return (
            list(map(torch.Tensor.data_ptr, weights)),
            list(map(_version_of, itertools.compress(weights, self._is_counted))),
        )
