"""`--fallback` for the commands that are given no tensors.

Between the parts of a split model, shapes may follow the data. So the model is called.
"""

import argparse
from typing import Any

import numpy as np

from tailfuse import _program
from tailfuse._core import Error
from tailfuse._options import Options
from tailfuse._program import Program
from tailfuse._tensors import is_float
from tailfuse.bench.problems import SEED


def example_call(arguments: argparse.Namespace, options: Options) -> tuple[Program, list[Any]]:
    """Floats are random. Integers are 1, which suits an index, a length and a mask alike."""
    if not _program.is_onnx(arguments.problem):
        raise Error(f"{arguments.problem}: --fallback is for an .onnx model")
    if arguments.dtype:
        raise Error("--dtype cannot change the parts of a model that --fallback runs")
    model = _program.read_onnx(arguments.problem, falls_back=True)
    from tailfuse.onnx import settings, sizes

    given = dict(arguments.set)
    marked = settings.marked(model, settings.possible(model).intersection(given))
    values = sizes.setting_values(marked, given)
    shapes = sizes.input_shapes(marked, arguments.batch, dict(arguments.dim))
    generator = np.random.default_rng(SEED)
    for port, shape in zip((x for x in marked.inputs if not x.is_setting), shapes, strict=True):
        if port.dtype.hasobject:
            raise Error(f"{model.source}: input {port.name} holds no numbers, so none can be drawn")
        drawn = generator.random(shape) if is_float(port.dtype) else np.ones(shape)
        values[port.name] = np.asarray(drawn, port.dtype)
    return Program(model, options), [values[name] for name in model.input_names]
