"""`tailfuse convert`."""

import argparse
from collections.abc import Callable
from pathlib import Path

from tailfuse import _files, _foreign, _program, _stored
from tailfuse._core import Error
from tailfuse._graphs import Network
from tailfuse.bench import problems
from tailfuse.cli import overwriting, tensor_files, terminal
from tailfuse.onnx.model import Model


def _require_replaceable(model: str, network: Network, target: Path) -> None:
    own: dict[Path, Callable[[Path], bool]] = {target: _stored.is_saved_graph}
    if network.weights:
        own[_stored.weights_path(target)] = lambda _: _stored.has_saved_weights(target, network)
    for path, is_own in own.items():
        _files.require_writable(path)
        overwriting.require_unread(path, overwriting.files_of(model), overwriting.FORCE)
        overwriting.require_own(path, is_own, "as `tailfuse convert` left it", overwriting.FORCE)


def main(arguments: argparse.Namespace) -> None:
    target = Path(arguments.graph)
    if not _program.is_onnx(arguments.model):
        _foreign.refuse(Path(arguments.model))
        raise Error(f"{arguments.model}: a model's name must end in .onnx")
    if target.suffix.lower() != ".tfg":
        raise Error(f"{target}: a graph's name must end in .tfg")
    _files.require_writable(target)
    with terminal.interruptible():
        model = problems.read(arguments.model)
        assert isinstance(model, Model)
        from tailfuse.onnx import sizing

        network, remark = sizing.dynamic(
            model, arguments.batch, dict(arguments.dim), dict(arguments.set)
        )
    if remark:
        terminal.warn(f"{arguments.model}: {remark}")
    if not arguments.force:
        _require_replaceable(arguments.model, network, target)
    written = _stored.save(network, target)
    for role, ports in zip(("input", "output"), network.ports(), strict=True):
        for name, dtype, shape in ports:
            terminal.say(f"{role} {name}: {tensor_files.shown(dtype, shape)}")
    terminal.say(f"wrote {' and '.join(map(str, reversed(written)))}")
