"""Stress cases for fused convolution, transposed convolution and linear layers.

Each entry of `CASES` builds a fresh, deterministic `(model, inputs)` pair. Run the model
under `torch.no_grad()` in the mode it comes in. A model returns a tensor or a tuple of them.
"""

from stress_cases import algorithms, layers
from stress_cases.registry import CASES

__all__ = ["CASES", "algorithms", "layers"]
