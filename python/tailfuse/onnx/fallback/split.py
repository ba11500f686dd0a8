"""Running a model's parts in turn."""

import contextlib
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tailfuse import _core, _cuda, _tensors
from tailfuse._core import Error
from tailfuse._options import FALLBACK, MOST_THREADS, Options
from tailfuse._timeline import current_timeline
from tailfuse.onnx import feeds, sizes, support
from tailfuse.onnx.fallback.runtime import Session
from tailfuse.onnx.loops import Runner
from tailfuse.onnx.model import Array, Model, Part

_NOTHING = np.zeros(1, np.float32)


def _stand_in(extents: Array) -> Array:
    """A tensor of that shape, which takes no memory."""
    return np.ndarray(extents.ravel().tolist(), _NOTHING.dtype, _NOTHING, 0, [0] * extents.size)


def _nodes(count: int) -> str:
    return f"{count} node{'s' * (count != 1)}"


class _Region:
    def __init__(self, part: Part, runner: Runner) -> None:
        self._part = part
        self._runner = runner
        self._is_planned = sizes.are_fixed(part.model)

    def run(self, given: list[Any]) -> Sequence[Any]:
        for i in self._part.shaped:
            given[i] = _stand_in(given[i])
        results = self._runner.run(given, None, None)
        self._is_planned = True
        return results if type(results) is tuple else (results,)

    def explain(self) -> str:
        plan = self._runner.explain() if self._is_planned else "its first call will plan it\n"
        if plan.startswith("part "):  # The call has met a limit, and was split again.
            plan = textwrap.indent(plan, "  ")
        return f"in tailfuse: {_nodes(len(self._part.model.body.nodes))}\n{plan}"


class _Remainder:
    def __init__(self, model: Model, number: int, threads: int) -> None:
        part = model.parts[number - 1]
        sessions = sum(each.faults is not None for each in model.parts)
        # After a region the engine's threads would spin, on the cores that this part needs.
        self._sleepers = threads if len(model.parts) > 1 else 1
        self._source = part.model.source
        self._ops = Counter(node.op for node in part.model.body.walk())
        self._faults = support.counted(part.faults or ())
        causes = ", ".join(dict.fromkeys(fault.split()[0] for fault in self._faults))
        self._title = f"part {number}, in ONNX Runtime{f': {causes}' if causes else ''}"
        own_threads = min(threads, max(MOST_THREADS // sessions, 1))  # Each session has a pool.
        try:
            self._session = Session(part.model, own_threads, is_alone=sessions == 1)
        except Error as error:
            raise Error(f"{self._source}: {self._title}: {error}") from error

    def run(self, given: list[Any]) -> Sequence[Any]:
        timeline = current_timeline.get()
        try:
            with timeline.timing(self._title, FALLBACK) if timeline else contextlib.nullcontext():
                return _core.while_asleep(self._sleepers, lambda: self._session.run(given))
        except Error as error:
            raise Error(f"{self._source}: {error}") from error

    def explain(self) -> str:
        lacks = f"  the engine lacks {', '.join(self._faults)}\n" if self._faults else ""
        ops = ", ".join(f"{count} {op}" for op, count in self._ops.most_common())
        return f"in ONNX Runtime: {_nodes(self._ops.total())}\n{lacks}  it runs {ops or 'no op'}\n"


class Split:
    def __init__(
        self, model: Model, options: Options, runner_of: Callable[[Model, Options], Runner]
    ) -> None:
        self._model = model
        threads = options.threads or _core.machine().threads
        self._runners = [
            _Region(part, runner_of(part.model, options))
            if part.faults is None
            else _Remainder(model, number, threads)
            for number, part in enumerate(model.parts, 1)
        ]
        last_reader = {name: part for part in model.parts for name in part.reads}
        self._spent = [
            {x for x in part.reads if last_reader[x] is part}.difference(model.body.outputs)
            for part in model.parts
        ]

    def run(self, given: Sequence[Any], out: Any, stream: int | None) -> Any:
        model = self._model
        if stream is not None or any(map(_cuda.is_cuda, given)):
            raise Error(f"{model.source}: a model that needs the fallback runs only on the CPU")
        values = {
            x.name: feeds.for_any_part(x, each) for x, each in zip(model.inputs, given, strict=True)
        }
        for part, runner, spent in zip(model.parts, self._runners, self._spent, strict=True):
            operands = [values[name] for name in part.reads]
            values.update(zip(part.model.body.outputs, runner.run(operands), strict=True))
            for name in spent:
                del values[name]
        results = [values[name] for name in model.body.outputs]
        if out is not None:
            self._write(results, out if isinstance(out, tuple | list) else (out,))
            return out
        return results[0] if len(results) == 1 else tuple(results)

    def _write(self, results: Sequence[Any], out: Sequence[Any]) -> None:
        if len(out) != len(results):
            raise Error(f"the graph has {len(results)} outputs but out holds {len(out)}")
        targets = []
        for port, result, tensor in zip(self._model.output_ports, results, out, strict=True):
            what = f"output {port.name}"
            _tensors.begin_write(tensor, what)
            targets.append(target := _tensors.view(tensor, what, port.dtype))
            if not isinstance(result, np.ndarray) or not target.flags.writeable:
                raise Error(f"{what} is read-only, or no tensor")
            if target.shape != result.shape:
                raise Error(f"{what} has shape {list(target.shape)}, not {list(result.shape)}")
        for target, result in zip(targets, results, strict=True):
            target[...] = result

    def explain(self) -> str:
        count = len(self._runners)
        return "".join(
            f"part {number} of {count}, {runner.explain()}"
            for number, runner in enumerate(self._runners, 1)
        )
