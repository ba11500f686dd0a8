"""The user's own names for the nodes of a traced graph."""

import re
from collections.abc import Mapping, Sequence

from torch import fx, nn

from tailfuse._timeline import Namer, Owners
from tailfuse.torch.rules import VIEWS

REGION = "tailfuse::region"

_ROOT = re.compile(r"^(getattr\()*[LG]\['\w+'\]")
_PLUMBING = ("_modules", "_orig_mod", "__self__")


def module_path(node: fx.Node) -> str:
    """Of the innermost module that made it, as `named_modules` spells it. Else it is empty."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    # Dynamo spells it as code, such as L['model']._modules['layer1']._modules['0'].conv1.
    words = re.findall(r"[^.,\[\]()' ]+", _ROOT.sub("", stack[-1][0])) if stack else []
    return ".".join(word for word in words if word not in _PLUMBING)


def owners_in(model: nn.Module) -> Owners:
    owners: dict[int, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for weight in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            owners.setdefault(id(weight), []).append(path)
    return owners


def _base(node: fx.Node) -> fx.Node:
    while node.target in VIEWS:
        node = node.all_input_nodes[0]
    return node


def namer(origins: Mapping[int, fx.Node], arguments: Sequence[int], owners: Owners) -> Namer:
    """For one call of a region, given the `id` of each of its arguments.

    After a graph break, a traced path starts from whichever module's code was running, and one
    graph serves all modules of that class. The weights that an op reads tell the whole path.
    """

    def name(index: int, _: object) -> str:
        if (node := origins.get(index)) is None:
            return ""
        given = dict(zip(node.graph.find_nodes(op="placeholder"), arguments, strict=True))
        read = [given[x] for x in map(_base, node.all_input_nodes) if x in given]
        paths, traced = [path for x in read for path in owners.get(x, ())], module_path(node)
        whole = (path for path in paths if not traced or path.endswith(f".{traced}"))
        return traced if traced in paths else next(whole, traced)

    return name


def region_title(graph: fx.Graph) -> str:
    """For `torch.profiler`, with the first and the last of its modules."""
    paths = list(filter(None, map(module_path, graph.nodes)))
    ends = " to ".join(dict.fromkeys(paths[:1] + paths[-1:]))
    return f"{REGION} {ends}".rstrip()
