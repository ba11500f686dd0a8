"""The shapes and the work of a KernelBench-style file, found without computing where possible."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tailfuse._core import Error
from tailfuse.bench import float_types, model_file, sizing
from tailfuse.bench.model_file import ModelFile
from tailfuse.bench.sizing import Problem, Tensor
from tailfuse.records import digests

_IN_FLOAT64 = 4  # Times the bytes of 16 bits.


class _Largest(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = [] if getattr(func, "is_view", False) else _tensors(result)
        self.nbytes = max([self.nbytes, *(x.nbytes for x in made)])
        return result


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(tree) if torch.is_tensor(x)]


def trace(model: nn.Module, inputs: Sequence[Any]) -> tuple[list[torch.Tensor], float, int]:
    """The outputs, the contractions' FLOPs, and the bytes of the largest value on the way."""
    largest = _Largest()  # type: ignore[no-untyped-call]
    with torch.no_grad(), FlopCounterMode(display=False) as counter, largest:
        outputs = _tensors(model(*inputs))
    return outputs, float(counter.get_total_flops()), largest.nbytes


def _described(name: str, tensors: Sequence[torch.Tensor], batch: int | None) -> list[Tensor]:
    dtypes = [str(x.dtype).removeprefix("torch.") for x in tensors]
    return [
        Tensor(f"{name}_{i}", list(x.shape), sizing.type_name(dtype), x.shape[:1] == (batch,))
        for i, (x, dtype) in enumerate(zip(tensors, dtypes, strict=True), 1)
    ]


def _describe(file: ModelFile, batch: int | None, dtype: str | None) -> Problem:
    file.set_batch(batch)
    inputs, traced = file.input_shapes(), None
    with contextlib.suppress(Exception), torch.device("meta"):
        model = file.build()
        traced = trace(model, inputs)
    if traced is None:  # The model reads values, or it cannot run at all.
        model = file.build()
        try:
            traced = trace(model, file.inputs())
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            shapes = [list(x.shape) for x in _tensors(inputs)]
            raise Error(f"{file.path}: Model fails on inputs {shapes}: {cause}") from error
    outputs, flops, largest = traced
    if not outputs:
        raise Error(f"{file.path}: Model returns no tensor")
    batch = model_file.batch_of(inputs)
    sources = [*_tensors(inputs), *model.parameters()]
    source_bytes = sum(x.nbytes for x in sources)
    types = {str(x.dtype).removeprefix("torch.") for x in (*sources, *outputs)}
    has_16_bits = not types.isdisjoint(float_types.NARROW)
    return Problem(
        name=file.path,
        graph_text=None,
        source_digest=digests.of_bytes(Path(file.path).read_bytes().replace(b"\r\n", b"\n")),
        batch=batch,
        inputs=_described("input", _tensors(inputs), batch),
        outputs=_described("output", outputs, None),
        flops=flops,
        source_bytes=source_bytes,
        output_bytes=sum(y.nbytes for y in outputs),
        largest_bytes=largest,
        reference_bytes=_IN_FLOAT64 * (source_bytes + 4 * largest) if has_16_bits else 0,
        dtype=dtype,
        has_16_bits=has_16_bits,
        has_model_new=callable(file.names.get("ModelNew")),
    )


def fit(path: str, budget: sizing.Budget, dtype: str | None = None) -> Problem:
    file = ModelFile(path, dtype=dtype)
    return sizing.fit(lambda batch: _describe(file, batch, dtype), budget)
