"""Shapes for a model's inputs where no call gives them."""

from collections.abc import Mapping

from tailfuse._core import Error
from tailfuse.onnx.model import Model, Shape


def are_fixed(model: Model) -> bool:
    return all(
        not x.is_setting and x.dims is not None and all(isinstance(n, int) for n in x.dims)
        for x in model.inputs
    )


def input_shapes(
    model: Model, batch: int | None = None, dims: Mapping[str, int] | None = None
) -> list[Shape]:
    """`dims` gives symbolic extents by name. The batch is axis 0, and if it is symbolic, 1."""
    declared = []
    for x in model.inputs:
        if x.is_setting or x.dims is None:
            needs = "values" if x.is_setting else "rank"
            raise Error(f"{model.source}: only a call can give the {needs} of input {x.name}")
        declared.append(x.dims)
    names = list(dict.fromkeys(n for shape in declared for n in shape if isinstance(n, str)))
    extents = dict(dims or {})
    if unknown := [name for name in extents if name not in names]:
        has = f"it has {', '.join(names) or 'none'}"
        raise Error(f"{model.source}: no symbolic dimension is named {unknown[0]}; {has}")
    firsts = [shape[0] for shape in declared if shape]
    if batch and not firsts:
        raise Error(f"{model.source}: the batch cannot be {batch}: no input has a batch axis")
    for first in firsts:
        if isinstance(first, str):
            extents[first] = batch or extents.get(first, 1)
    if missing := [name for name in names if name not in extents]:
        flags = " ".join(f"--dim {name}=N" for name in missing)
        raise Error(f"{model.source}: its symbolic dimensions need sizes: add {flags}")
    shapes = [[extents[n] if isinstance(n, str) else n for n in shape] for shape in declared]
    if batch and isinstance(firsts[0], int):
        shapes = [[batch, *shape[1:]] if shape[:1] == firsts[:1] else shape for shape in shapes]
    return list(map(tuple, shapes))
