"""`tailfuse run`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from tailfuse import _graphs
from tailfuse._core import Error
from tailfuse._options import Options
from tailfuse._program import Program
from tailfuse.bench import problems
from tailfuse.cli import tensor_files
from tailfuse.cli.tensor_files import Array


def _read_inputs(words: Sequence[str], shapes: dict[str, list[int]]) -> list[Array]:
    found: dict[str, Array] = {}
    takes = f"the graph takes {', '.join(shapes)}"

    def keep(name: str, array: Array, path: Path) -> None:
        if name in found:
            raise Error(f"{path}: input {name} is given twice")
        if list(array.shape) != shapes[name]:
            fault = f"has shape {list(array.shape)} but the graph expects {shapes[name]}"
            raise Error(f"{path}: input {name} {fault}")
        found[name] = array

    unnamed = []
    for word in words:
        name, equals, rest = word.partition("=")
        if equals and name not in shapes and not Path(word).exists():
            raise Error(f"input {name} is unknown: {takes}")
        named = bool(equals) and name in shapes
        path = Path(rest if named else word)
        if tensor_files.is_safetensors(path):
            for held, array in tensor_files.read_safetensors(
                path, [name] if named else shapes
            ).items():
                keep(held, array, path)
        elif named:
            keep(name, tensor_files.read_npy(path), path)
        else:
            unnamed.append(path)

    missing = [name for name in shapes if name not in found]
    if len(unnamed) > len(missing):
        raise Error(f"{unnamed[len(missing)]}: no input is left for it: {takes}")
    if len(unnamed) < len(missing):
        raise Error(f"missing input {', '.join(missing[len(unnamed) :])}: {takes}")
    for name, path in zip(missing, unnamed, strict=True):
        keep(name, tensor_files.read_npy(path), path)
    return [found[name] for name in shapes]


def main(arguments: argparse.Namespace) -> int:
    graph = problems.find(arguments.graph)
    names = [node.name for node in _graphs.outputs(graph)]
    target = None if arguments.output is None else Path(arguments.output)
    if target and not tensor_files.is_safetensors(target) and len(names) > 1:
        raise Error(f"{target}: the graph has {len(names)} outputs, which need a .safetensors file")

    inputs = _read_inputs(arguments.inputs, {x.name: x.shape for x in _graphs.sources(graph)})
    results = Program(graph, Options())(*inputs)
    outputs = dict(zip(names, results if len(names) > 1 else [results], strict=True))
    if target:
        tensor_files.write(target, outputs)
    for name, array in outputs.items():
        print(f"{name}: f32{list(array.shape)}", f"-> {target}" if target else f"=\n{array}")
    return 0
