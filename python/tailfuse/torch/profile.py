"""Times calls of a model: the engine's stages by its own clock, and the rest by PyTorch's."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd import profiler
from torch.utils import _pytree as pytree

from tailfuse import _timeline
from tailfuse._core import Error
from tailfuse._profile import Profile
from tailfuse._timeline import Span, Timeline
from tailfuse.torch import names
from tailfuse.torch.trial import trial

_CALL = "a call that tailfuse profiles"
_LOG_LEVEL = "KINETO_LOG_LEVEL"


def _require_cpu(values: Sequence[Any]) -> None:
    for x in values:
        if isinstance(x, torch.Tensor) and x.device.type != "cpu":
            cause = f"it times calls on the CPU, but a tensor is on {x.device}"
            raise Error(f"profile: {cause}; on a GPU, use torch.profiler")


class _State:
    """Undoes what graphs write to tensors that no copy covers, such as a closure's buffers."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[torch.Tensor, int, torch.Tensor]] = {}
        self._is_first_call = True

    def note(self, arguments: Sequence[Any]) -> None:
        if not self._is_first_call:
            return
        _require_cpu(arguments)
        for x in arguments:
            if type(x) is torch.Tensor and not x.is_inference() and id(x) not in self._saved:
                self._saved[id(x)] = x, x._version, x.clone()

    def restore(self) -> None:
        self._is_first_call = False
        for key, (x, version, values) in list(self._saved.items()):
            if x._version != version and x.shape == values.shape:
                x.copy_(values)
            else:
                del self._saved[key]

    def close(self) -> None:
        """Dynamo's caches may keep this object."""
        self.restore()
        self._saved.clear()


@contextlib.contextmanager
def _quiet_log() -> Iterator[None]:
    """PyTorch's profiler logs each start and stop, and an error if there is no GPU."""
    is_set = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, "6")
    try:
        yield
    finally:
        if not is_set:
            del os.environ[_LOG_LEVEL]


def _ops_within(event: Any, origin: float) -> Iterator[Span]:
    """The outermost ones. Unlike other events, an op has a namespace."""
    for child in event.cpu_children:
        if "::" not in child.name:
            yield from _ops_within(child, origin)
        elif not child.name.startswith(names.REGION):
            span = child.time_range
            yield Span(child.name, 1e-6 * (span.start - origin), 1e-6 * span.elapsed_us())


def profile_model(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    named: Mapping[str, Any],
    options: Mapping[str, Any] | None,
) -> Profile:
    _require_cpu(pytree.tree_leaves((inputs, named)))
    _require_cpu(list(model.parameters()) if isinstance(model, nn.Module) else [])
    if profiler._is_profiler_enabled:
        raise Error("profile: it uses torch.profiler, which is running already")
    state = _State()
    with trial(model, inputs, named, options, state.note) as copy:
        owners = names.owners_in(copy.model) if isinstance(copy.model, nn.Module) else {}

        def timed() -> Timeline:
            call = copy.prepare()
            with profiler.record_function(_CALL):
                timeline = Timeline(call, owners)
            state.restore()
            return timeline

        try:
            for _ in range(_timeline.WARM_UPS):
                timed()
            with _quiet_log(), profiler.profile(use_kineto=True) as recorded:
                calls = _timeline.repeat(timed)
        finally:
            state.close()
    marks = [event for event in recorded.function_events if event.name == _CALL]
    for timeline, mark in zip(calls, marks, strict=True):
        timeline.outside += _ops_within(mark, mark.time_range.start)
    return Profile(calls)
