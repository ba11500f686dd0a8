"""A program's inputs and outputs, as its caller sees them."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from tailfuse._graphs import Network
from tailfuse._locks import importing
from tailfuse._tensors import dtype_named
from tailfuse.onnx.model import Model


class Port(NamedTuple):
    """An input or an output of a program."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None  # A symbolic extent is its name. None if the rank is open.


def _of_graph(ports: Sequence[tuple[str, str, Sequence[int | str]]]) -> list[Port]:
    return [Port(name, dtype_named(dtype), tuple(shape)) for name, dtype, shape in ports]


def _shape(dims: Sequence[int | str] | None) -> tuple[int | str, ...] | None:
    return None if dims is None else tuple(dims)


def inputs(source: Network | Model) -> list[Port]:
    if isinstance(source, Network):
        return _of_graph(source.ports()[0])
    return [Port(x.name, x.dtype, _shape(x.dims)) for x in source.inputs]


def outputs(source: Network | Model) -> list[Port]:
    """Where a model declares no shape, onnx infers one if it can."""
    if isinstance(source, Network):
        return _of_graph(source.ports()[1])
    ports = source.output_ports
    shapes = [port.dims for port in ports]
    if None in shapes and source.outline and find_spec("onnx"):
        with importing:
            from tailfuse.onnx import inference, scopes

        inferred = [scopes.port(each).dims for each in inference.outputs(source)]
        shapes = [
            found if own is None else own for own, found in zip(shapes, inferred, strict=True)
        ]
    return [Port(x.name, x.dtype, _shape(dims)) for x, dims in zip(ports, shapes, strict=True)]
