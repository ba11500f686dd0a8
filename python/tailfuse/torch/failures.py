"""Words a region's failure on the values of a call, such as an index that is out of range."""

import re

from torch import fx

from tailfuse._core import Error
from tailfuse.torch import names
from tailfuse.torch.translate import Plan

# The builder names each op that may fail after its id, and the engine starts with that name.
_NAMED = re.compile(r"([a-z_]+)_(\d+): (?:\1: )?(.*)", re.DOTALL)


class OutOfRange(Error, IndexError):
    """Eager raises an IndexError for some ops and a RuntimeError for others. This is both."""


def in_users_terms(error: Error, plan: Plan, graph: fx.Graph) -> Error:
    match = _NAMED.fullmatch(str(error))
    if not match or (op := int(match[2])) not in plan.origins:
        return error
    node = list(graph.nodes)[plan.origins[op]]
    module, cause = names.module_path(node), plan.demands.get(op, match[3])
    place = f"{node.target} in {module}" if module else str(node.target)
    return (OutOfRange if "out of range" in cause else Error)(f"{place}: {cause}")
