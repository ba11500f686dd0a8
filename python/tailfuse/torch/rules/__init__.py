"""ATen ops in the engine's terms.

A rule takes a Builder and the op's own arguments. Where an op has several results, the rule
returns None for those that the engine does not make, and a function for those that it makes only
if they are used. Importing a file enters its rules.
"""

# ruff: noqa: F401
from tailfuse.torch.rules import (
    attention,
    contractions,
    fills,
    functions,
    gradients,
    indexing,
    logic,
    losses,
    movement,
    norms,
    pointwise,
    pools,
    reductions,
    stores,
    views,
)
from tailfuse.torch.rules.table import FILLS, LOOSE, RULES, STORES, VIEWS, WIDE

__all__ = ["FILLS", "LOOSE", "RULES", "STORES", "VIEWS", "WIDE"]
