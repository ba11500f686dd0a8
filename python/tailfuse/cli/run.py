"""`tailfuse run`."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tailfuse import _files, _program
from tailfuse._core import Error
from tailfuse._graphs import Network
from tailfuse._options import Options
from tailfuse._tensors import dtype_named
from tailfuse.bench import problems
from tailfuse.cli import overwriting, tensor_files, terminal
from tailfuse.cli.tensor_files import Array
from tailfuse.onnx.model import Input, Model


def _read_inputs(words: Sequence[str], inputs: Sequence[Input]) -> tuple[list[Array], list[Path]]:
    """Return the tensors in the order of `inputs`, and the files that they came from."""
    ports = {port.name: port for port in inputs}
    found: dict[str, Array] = {}
    takes = f"the graph takes {', '.join(ports)}"

    def keep(name: str, array: Array, path: Path) -> None:
        if name in found:
            raise Error(f"{path}: input {name} is given twice")
        if not ports[name].accepts(array.shape):
            fault = f"has shape {list(array.shape)} but the graph expects {ports[name].shown()}"
            raise Error(f"{path}: input {name} {fault}")
        found[name] = tensor_files.converted(array, ports[name], path)

    unnamed, paths = [], []
    for word in words:
        name, equals, rest = word.partition("=")
        if equals and name not in ports and not Path(word).exists():
            raise Error(f"input {name} is unknown: {takes}")
        named = bool(equals) and name in ports
        paths.append(path := Path(rest if named else word))
        if tensor_files.is_safetensors(path):
            for held, array in tensor_files.read_safetensors(
                path, [name] if named else ports
            ).items():
                keep(held, array, path)
        elif named:
            keep(name, tensor_files.read_npy(path), path)
        else:
            unnamed.append(path)

    missing = [name for name in ports if name not in found]
    if len(unnamed) > len(missing):
        raise Error(f"{unnamed[len(missing)]}: no input is left for it: {takes}")
    if len(unnamed) < len(missing):
        raise Error(f"missing input {', '.join(missing[len(unnamed) :])}: {takes}")
    for name, path in zip(missing, unnamed, strict=True):
        keep(name, tensor_files.read_npy(path), path)
    return [found[name] for name in ports], paths


def main(arguments: argparse.Namespace) -> None:
    target = None if arguments.output is None else Path(arguments.output)
    holds_several = target is None or tensor_files.is_safetensors(target)
    if target:
        _files.require_writable(target)
    with terminal.interruptible():
        if arguments.fallback and _program.is_onnx(arguments.graph):
            source: Network | Model = _program.read_onnx(arguments.graph, falls_back=True)
        else:
            source = problems.read(arguments.graph)
        names = source.output_names
        if len(names) > 1 and not holds_several:
            fault = f"has {len(names)} outputs, which need a .safetensors file"
            raise Error(f"{target}: the graph {fault}")
        if isinstance(source, Network):
            ports = [
                Input(name, dtype_named(dtype), shape) for name, dtype, shape in source.ports()[0]
            ]
        else:
            ports = list(source.inputs)
        inputs, paths = _read_inputs(arguments.inputs, ports)
        if target and not arguments.force:
            read = itertools.chain(paths, overwriting.files_of(arguments.graph))
            overwriting.require_unread(target, read, overwriting.FORCE)
        results = _program.Program(source, Options(fallback=arguments.fallback))(*inputs)
    outputs = dict(zip(names, results if len(names) > 1 else [results], strict=True))
    for name, array in outputs.items():
        if not isinstance(array, np.ndarray) or (target and not tensor_files.can_hold(array)):
            raise Error(f"output {name} is no tensor of a type that a file can hold")
    if target:
        tensor_files.write(target, outputs, force=arguments.force)
    ending = f"-> {target}" if target else "="
    for name, array in outputs.items():
        terminal.say(f"{name}: {tensor_files.shown(array.dtype, array.shape)} {ending}")
        if not target:
            print(array)
