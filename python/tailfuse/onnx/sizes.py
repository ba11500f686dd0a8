"""Shapes and settings for a model's inputs where no call gives them."""

from collections.abc import Mapping, Sequence
from typing import Any

from tailfuse._core import Error
from tailfuse.onnx import feeds
from tailfuse.onnx.model import Array, Input, Model, Shape


def declared(port: Input, rank: int) -> Sequence[int | str]:
    """Its dimensions in a call, which gives the rank if the model does not."""
    return [f"{port.name}_{axis}" for axis in range(rank)] if port.dims is None else port.dims


def symbols(model: Model, given: Sequence[Shape | Array]) -> list[str]:
    """The names of its tensors' symbolic dimensions."""
    pairs = (pair for pair in zip(model.inputs, given, strict=True) if not pair[0].is_steady)
    dims = (
        dim for x, shape in pairs if isinstance(shape, tuple) for dim in declared(x, len(shape))
    )
    return list(dict.fromkeys(dim for dim in dims if isinstance(dim, str)))


def is_fixed(port: Input) -> bool:
    dims = port.dims
    return not port.is_setting and dims is not None and all(isinstance(n, int) for n in dims)


def are_fixed(model: Model) -> bool:
    return all(map(is_fixed, model.inputs))


def _tensor_dims(model: Model) -> list[Sequence[int | str]]:
    if unranked := [x.name for x in model.inputs if x.dims is None and not x.is_setting]:
        raise Error(f"{model.source}: only a call can give the rank of input {unranked[0]}")
    return [x.dims or () for x in model.inputs if not x.is_setting]


def batch_names(model: Model) -> set[str]:
    return {dims[0] for dims in _tensor_dims(model) if dims and isinstance(dims[0], str)}


def names(model: Model) -> list[str]:
    every = (dim for dims in _tensor_dims(model) for dim in dims)
    return list(dict.fromkeys(dim for dim in every if isinstance(dim, str)))


def setting_values(model: Model, given: Mapping[str, Any]) -> dict[str, Array]:
    """Of all its settings. One number does for a list of one."""
    ports = {x.name: x for x in model.inputs if x.is_setting}
    if unknown := [name for name in given if name not in ports]:
        has = f"it has {', '.join(ports) or 'none'}"
        raise Error(f"{model.source}: no setting is named {unknown[0]}; {has}")
    if missing := [name for name in ports if name not in given]:
        flags = " ".join(f"--set {name}=VALUE" for name in missing)
        raise Error(f"{model.source}: its settings need values: add {flags}")
    values = {}
    for name, port in ports.items():
        value = feeds.setting(port, given[name])
        values[name] = value.reshape(value.shape or [1] * len(port.dims or ()))
        feeds.check_shape(port, values[name].shape)
    return values


def input_shapes(
    model: Model, batch: int | None = None, dims: Mapping[str, int] | None = None
) -> list[Shape]:
    """Of its tensors. `dims` gives symbolic extents by name.

    The batch is axis 0, and if it is symbolic, 1.
    """
    tensors = _tensor_dims(model)
    symbolic = names(model)
    extents = dict(dims or {})
    if unknown := [name for name in extents if name not in symbolic]:
        has = f"it has {', '.join(symbolic) or 'none'}"
        raise Error(f"{model.source}: no symbolic dimension is named {unknown[0]}; {has}")
    firsts = [shape[0] for shape in tensors if shape]
    if batch and not firsts:
        raise Error(f"{model.source}: the batch cannot be {batch}: no input has a batch axis")
    for first in firsts:
        if isinstance(first, str):
            extents[first] = batch or extents.get(first, 1)
    if missing := [name for name in symbolic if name not in extents]:
        flags = " ".join(f"--dim {name}=N" for name in missing)
        raise Error(f"{model.source}: its symbolic dimensions need sizes: add {flags}")
    shapes = [[extents[n] if isinstance(n, str) else n for n in shape] for shape in tensors]
    if batch and isinstance(firsts[0], int):
        shapes = [[batch, *shape[1:]] if shape[:1] == firsts[:1] else shape for shape in shapes]
    return list(map(tuple, shapes))
