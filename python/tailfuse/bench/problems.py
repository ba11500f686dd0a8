"""The graphs that benchmarks run, their inputs, and the memory that is free for them."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailfuse import _core, _program, _tensors
from tailfuse._core import Error
from tailfuse._graphs import Network
from tailfuse.bench import float_types
from tailfuse.onnx.model import Model

HEADLINE = ("3", "5", "82", "94", "100")
SEED = 42
_LINE_BYTES = 64
_DRAWN_AT_ONCE = 1 << 16  # In float32, to be rounded to 16 bits.
_BUILT_IN = Path(__file__).parent.parent / "problems"


def built_in() -> list[str]:
    return sorted((path.stem for path in _BUILT_IN.glob("*.tfg")), key=int)


def read(problem: str) -> Network | Model:
    """Return a KernelBench level-2 problem by its number, or what a file holds."""
    if problem in built_in():
        return _program.read(_BUILT_IN / f"{problem}.tfg")
    if problem.isdecimal():
        raise Error(f"problem {problem} is not built in; `tailfuse info` lists those that are")
    return _program.read(problem)


def refuse_sizes(path: str, dims: object, settings: object) -> None:
    """For a KernelBench-style file."""
    if dims or settings:
        raise Error(f"{path}: a .py file has no symbolic dimensions or settings for --dim or --set")


def _at(problem: str, source: Network, batch: int | None, dims: Mapping[str, int]) -> Network:
    """A graph with dimensions, at fixed sizes. A batch that is fixed already stays as it is."""
    graph = source.graph
    sizes = dict(zip(graph.dimensions, graph.sizes, strict=True))
    if unknown := [name for name in dims if name not in sizes]:
        has = f"it has {', '.join(sizes) or 'none'}"
        raise Error(f"{problem}: no symbolic dimension is named {unknown[0]}; {has}")
    sizes |= dims
    inputs = [i for i, node in enumerate(graph.nodes()) if node.op == "input"]
    for names in graph.extent_names(inputs) if batch else ():
        if batch and names and names[0] in sizes:
            sizes[names[0]] = batch
    try:
        return Network(graph.at(list(sizes.values()), keeps_dimensions=False), source.weights)
    except Error as error:
        raise Error(f"{problem}: {error}") from error


def sized(
    problem: str,
    source: Network | Model,
    batch: int | None,
    dims: Mapping[str, int] | None,
    settings: Mapping[str, Any] | None = None,
) -> Network:
    if isinstance(source, Model):
        from tailfuse.onnx import sizing

        return sizing.at_size(source, batch, dims, settings)
    if settings:
        raise Error(f"{problem}: only an ONNX model has settings for --set to give")
    if dims or source.graph.dimensions:
        source = _at(problem, source, batch, dims or {})
    if batch is None or batch == batch_of(source.graph):
        return source
    try:
        if batch_of(source.graph) is None:
            raise Error("no input has a batch axis")
        return Network(source.graph.with_batch(batch), source.weights)
    except Error as error:
        raise Error(f"{problem}: the batch cannot be {batch}: {error}") from error


def network(
    problem: str,
    batch: int | None = None,
    dims: Mapping[str, int] | None = None,
    settings: Mapping[str, Any] | None = None,
    dtype: str | None = None,
) -> Network:
    return float_types.retyped(sized(problem, read(problem), batch, dims, settings), dtype)


def find(problem: str, batch: int | None = None) -> _core.Graph:
    return network(problem, batch).graph


def batch_of(graph: _core.Graph) -> int | None:
    return next((x.shape[0] for x in graph.sources() if x.op == "input" and x.shape), None)


def _draw(node: _core.Node, generator: np.random.Generator, array: NDArray[Any]) -> None:
    if node.dtype == "float32":
        _draw_floats(node, generator, array)
    elif node.dtype in float_types.NARROW:
        flat, dtype = array.reshape(-1), _tensors.dtype_named(node.dtype)
        for start in range(0, flat.size, _DRAWN_AT_ONCE):
            part = flat[start : start + _DRAWN_AT_ONCE]
            _draw_floats(node, generator, values := np.empty(part.size, np.float32))
            part[...] = values.astype(dtype)
    elif node.distribution:
        _draw_floats(node, generator, values := np.empty(node.shape, np.float32))
        array[...] = np.floor(values).astype(np.int64)
    else:  # Zeros and ones suit a mask, and are indices into nearly any table.
        array[...] = generator.integers(2, size=node.shape)


def _draw_floats(
    node: _core.Node, generator: np.random.Generator, array: NDArray[np.float32]
) -> None:
    if node.distribution == "bernoulli":
        array[...] = generator.random(array.shape, np.float32) < node.a
        offset, scale = 0.0, node.b
    elif node.distribution == "normal":
        generator.standard_normal(dtype=np.float32, out=array)
        offset, scale = node.a, node.b
    else:
        generator.random(dtype=np.float32, out=array)
        bound = 1 / math.sqrt(max(math.prod(node.shape[1:]), 1)) if node.op == "param" else 1
        offset, scale = (node.a, node.b - node.a) if node.distribution else (-bound, 2 * bound)
    if (offset, scale) != (0, 1):
        array *= scale
        array += offset


def _aligned(shape: Sequence[int], name: str) -> NDArray[Any]:
    """On a cache line, as PyTorch's tensors are, and NumPy's own arrays are not."""
    dtype = _tensors.dtype_named(name)
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _LINE_BYTES, np.uint8)
    return room[-room.ctypes.data % _LINE_BYTES :][:size].view(dtype).reshape(shape)


def draw_inputs(
    graph: _core.Graph,
    weights: Mapping[str, NDArray[Any]] | None = None,
    *,
    params_only: bool = False,
    widened: bool = False,
) -> list[NDArray[Any]]:
    """Draw each source that `weights` lacks as its line says; the same values in every process.

    With `widened`, values of 16 bits are held in arrays of float32.
    """
    generator = np.random.default_rng(SEED)
    arrays = []
    for node in graph.sources():
        widens = widened and node.dtype in float_types.NARROW
        arrays.append(_aligned(node.shape, "float32" if widens else node.dtype))
        if weights and node.name in weights:
            arrays[-1][...] = weights[node.name]
        elif node.op == "param" or not params_only:
            _draw(node, generator, arrays[-1])
    return arrays


def redraw_inputs(graph: _core.Graph, arrays: Sequence[NDArray[Any]], seed: int) -> None:
    """Fill the inputs among the sources afresh, and leave the params."""
    generator = np.random.default_rng(seed)
    for node, array in zip(graph.sources(), arrays, strict=True):
        if node.op == "input":
            _draw(node, generator, array)


def proc_bytes(file: str, name: str) -> int | None:
    """An amount of memory that a file under /proc lists."""
    found = re.search(rf"{name}:\s*(\d+) kB", _read(f"/proc/{file}"))
    return int(found[1]) << 10 if found else None


def available_bytes() -> int:
    """The least that the machine and any container around this process leave free."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if (available := proc_bytes("meminfo", "MemAvailable")) is not None:
        limits.append(available)
    for limit, used in (
        ("memory.max", "memory.stat"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat"),
    ):
        if (most := _read(f"/sys/fs/cgroup/{limit}").strip()).isdecimal():
            stats = dict(line.split() for line in _read(f"/sys/fs/cgroup/{used}").splitlines())
            limits.append(int(most) - int(stats.get("anon", stats.get("total_rss", 0))))
    return min(limits)


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
