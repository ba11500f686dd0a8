"""`tailfuse convert`."""

import argparse
from pathlib import Path

from tailfuse import _files, _graphs, _program, _stored
from tailfuse._core import Error
from tailfuse.bench import problems
from tailfuse.cli import terminal


def main(arguments: argparse.Namespace) -> int:
    target = Path(arguments.graph)
    if not _program.is_onnx(arguments.model):
        raise Error(f"{arguments.model}: a model's name must end in .onnx")
    if target.suffix.lower() != ".tfg":
        raise Error(f"{target}: a graph's name must end in .tfg")
    _files.require_writable(target)
    with terminal.interruptible():
        network = problems.network(arguments.model, arguments.batch, dict(arguments.dim))
    written = _stored.save(network, target)
    for role, nodes in (("input", network.passed()), ("output", _graphs.outputs(network.graph))):
        for node in nodes:
            print(f"{role} {node.name}: f32{node.shape}")
    terminal.say(f"wrote {' and '.join(map(str, reversed(written)))}")
    return 0
