"""ONNX's ops, a family to a file. Importing a file enters its rules in the tables."""

from tailfuse.onnx.ops import (  # noqa: F401
    attention,
    casts,
    contractions,
    einsum,
    indexing,
    known,
    layout,
    logic,
    losses,
    norms,
    pointwise,
    pools,
    powers,
    recurrent,
    reductions,
    resize,
    trigonometry,
    warping,
)
from tailfuse.onnx.ops.table import FOLDS, INNER, RULES

__all__ = ["FOLDS", "INNER", "RULES"]
