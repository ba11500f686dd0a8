"""The user's own names for the nodes of a traced graph."""

import functools
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import fx, nn

from tailfuse._timeline import Namer, Owners
from tailfuse.torch.rules import VIEWS

REGION = "tailfuse::region"

_ROOT = re.compile(r"^(getattr\()*[LG]\['\w+'\]")
_RUNNING = ("L['self']", "L['model']")  # The latter is where `trial` holds the model.
_PLUMBING = ("_modules", "_orig_mod", "__self__")


def module_code(node: fx.Node) -> str:
    """The innermost module that made it, as in L['model']._modules['layer1'].conv1, or nothing."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return stack[-1][0] if stack else ""


def _split(code: str) -> tuple[str, list[str]]:
    """The variable that it starts from, and the names from there on."""
    root = match[0] if (match := _ROOT.match(code)) else ""
    words = re.findall(r"[^.,\[\]()' ]+", code.removeprefix(root))
    return root.replace("getattr(", ""), [word for word in words if word not in _PLUMBING]


def module_path(node: fx.Node) -> str:
    """Of the innermost module that made it, as `named_modules` spells it. Else it is empty."""
    return ".".join(_split(module_code(node))[1])


def root_module(model: object) -> nn.Module | None:
    """The module behind a callable, which may be its method or a partial call of it."""
    while isinstance(model, functools.partial):
        model = model.func
    model = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    return model if isinstance(model, nn.Module) else None


def readers(graph: fx.Graph) -> list[tuple[str, int]]:
    """The code of each module that reads an argument of the graph, and that one's position."""
    positions = {x: i for i, x in enumerate(graph.find_nodes(op="placeholder"))}
    return [
        (code, positions[x])
        for node in graph.nodes
        if node.op == "call_function" and (code := module_code(node))
        for x in node.all_input_nodes
        if x in positions
    ]


class Modules:
    """A model's modules, and their paths."""

    def __init__(self, model: nn.Module | None) -> None:
        named = [] if model is None else list(model.named_modules(remove_duplicate=False))
        self._paths = {path for path, _ in named}
        self._path_of = {id(module): path for path, module in reversed(named)}
        self._owners = {} if model is None else owners_in(model)

    def _running(self) -> str:
        """The innermost module that Python's own stack shows."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        calls = (x.f_locals.get("self") for x in frames if x.f_code.co_name == "_call_impl")
        return next((self._path_of[id(x)] for x in calls if id(x) in self._path_of), "")

    def paths_in_call(self, read: Iterable[tuple[str, object]]) -> Callable[[str], str]:
        """From a module's code to its path, in a graph whose modules are about to read these.

        After a graph break, code starts from any variable. The weights tell which module that
        holds. Without any, it is taken for the one that is running.
        """
        running, starts = self._running(), {}
        for code, argument in read:
            root, words = _split(code)
            for owner in (path.split(".") for path in self._owners.get(id(argument), ())):
                if words and owner[-len(words) :] == words:
                    starts[root] = ".".join(owner[: -len(words)])
                elif not words and root not in _RUNNING:  # It might read a child's weights.
                    starts.setdefault(root, ".".join(owner))
                else:
                    continue
                break

        def path(code: str) -> str:
            root, words = _split(code)
            if not self._paths:
                return ".".join(words)
            tails = (words[i:] for i in range(len(words) or 1))  # A wrapper adds words in front.
            bases = starts.get(root, running), running, ""
            found = (".".join(filter(None, (base, *tail))) for tail in tails for base in bases)
            return next(filter(self._paths.__contains__, found), running)

        return path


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
