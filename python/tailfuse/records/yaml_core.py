"""YAML as the registry reads it. PyYAML alone takes `1e-05` for text and a date for an object."""

import re
from collections.abc import Callable
from typing import Any

import yaml

from tailfuse._core import Error

_TAG = "tag:yaml.org,2002:"
_CORE_SCHEMA = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+|0o[0-7]+|0x[0-9a-fA-F]+",
    "float": r"[-+]?((\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))"
    r"|\.(nan|NaN|NAN)",
}
_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def _integer(loader: Any, node: yaml.Node) -> int:
    text = loader.construct_scalar(node)
    return int(text, 0 if text.startswith(("0o", "0x")) else 10)


def _loader(to_dict: Callable[[list[tuple[Any, Any]]], dict[str, Any]]) -> Any:
    kept = [None, *(_TAG + name for name in ("str", "seq", *_CORE_SCHEMA))]
    constructors = {tag: _Base.yaml_constructors[tag] for tag in kept}
    constructors[_TAG + "int"] = _integer
    constructors[_TAG + "map"] = lambda self, node: to_dict(self.construct_pairs(node))
    resolvers = [(_TAG + name, re.compile(f"(?:{form})$")) for name, form in _CORE_SCHEMA.items()]
    members: dict[str, Any] = {
        "yaml_implicit_resolvers": {None: resolvers},
        "yaml_constructors": constructors,
    }
    # The safe loader's own would take a mapping with a `!!value` key for that one value.
    members["construct_scalar"] = yaml.constructor.BaseConstructor.construct_scalar
    return type("Loader", (_Base,), members)


def load(
    text: str, to_dict: Callable[[list[tuple[Any, Any]]], dict[str, Any]], deepest: int
) -> Any:
    try:
        depth = 0
        for event in yaml.parse(text, _Base):  # Deep nesting would overflow libyaml's stack.
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > deepest:
                raise RecursionError
        return yaml.load(text, _loader(to_dict))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise Error(f"{line}not JSON, YAML or a record's page, or cut short ({cause})") from error
    except (yaml.YAMLError, ValueError, KeyError, IndexError) as error:
        cause = str(error).partition("\n")[0][:100]
        raise Error(f"not JSON, YAML or a record's page ({cause})") from error
