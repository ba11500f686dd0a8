"""A KernelBench-style file in the emulator, through the torch.compile backend."""

import copy
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

import tailfuse
from gpu_tools import emulation, models
from tailfuse.bench import model_file, model_trace
from tailfuse.torch import gpu


def _load(path: str) -> tuple[nn.Module, list[Any]]:
    file = model_file.ModelFile(path)
    model = file.build()
    for module in model.modules():
        if "Dropout" in type(module).__name__:  # Two runs would draw different masks.
            module.eval()
    return model, file.inputs()


def _shrink(model: nn.Module, inputs: list[Any], most_flops: float) -> list[Any]:
    """Halve the batch, then the planes and rows, as long as the model takes the result."""
    weightless = copy.deepcopy(model).to("meta")

    def flops(tensors: list[Any]) -> float | None:
        try:
            return model_trace.trace(weightless, model_file.weightless(tensors))[1]
        except (RuntimeError, ValueError):
            return None

    def halved(axis: int) -> list[Any]:
        size = inputs[0].shape[axis]
        return [
            x.narrow(axis, 0, size // 2).contiguous()
            if torch.is_tensor(x) and x.shape[axis : axis + 1] == (size,)
            else x
            for x in inputs
        ]

    while (flops(inputs) or 0) > most_flops:
        shape = inputs[0].shape
        axes = [0, *sorted(range(2, len(shape) - 1), key=lambda i: -shape[i])]
        smaller = (halved(axis) for axis in axes if shape[axis] >= 4)
        if (found := next((each for each in smaller if flops(each) is not None), None)) is None:
            break
        inputs = found
    return inputs


def error_ratio(path: str, precision: str | None, most_flops: float) -> tuple[float, int]:
    """The largest error as a share of the tolerance, and the number of elements compared."""
    model, inputs = _load(path)
    inputs = _shrink(model, inputs, most_flops)
    print("inputs:", *(list(x.shape) for x in inputs if torch.is_tensor(x)))
    flags = gpu.rounds_convolutions(), gpu.rounds_linear()
    tf32 = flags if precision is None else (precision == "tf32",) * 2
    expected = models.exact(model, inputs, tf32)

    with emulation.cpu_tensors_as_cuda(), torch.no_grad():
        options: Any = {"precision": precision}
        report = tailfuse.explain(model, *inputs, options=options)
        print(report)
        if "differ from eager" in "".join(why for _, why in report._fallbacks):
            raise tailfuse.Error(f"{path}: a region disagrees with eager")
        if "kernels: CUDA" not in str(report):
            raise tailfuse.Error(f"{path}: no op of the model runs in tailfuse")
        got = torch.compile(model, backend="tailfuse", options=options)(*inputs)
    return models.error_ratio(got, expected), sum(y.numel() for y in pytree.tree_leaves(got))
