"""ATen ops in the engine's terms.

A rule takes a Builder and the op's own arguments. Where an op has several results, the rule
returns None for those that the engine does not make. Importing a file enters its rules.
"""

# ruff: noqa: F401
from tailfuse.torch.rules import contractions, movement, norms, pointwise, pools, reductions, views
from tailfuse.torch.rules.table import RULES, VIEWS

__all__ = ["RULES", "VIEWS"]
