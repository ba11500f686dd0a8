"""YAML 1.2 as the values that JSON has, so that a record has the same digests in both."""

from collections.abc import Callable
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import BaseConstructor, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from tailfuse._core import Error

_TAG = "tag:yaml.org,2002:"


def _text(constructor: BaseConstructor, node: Any) -> str:
    """Join the surrogate pairs that JSON's escapes spell, which ruamel.yaml leaves apart."""
    text: str = BaseConstructor.construct_scalar(constructor, node)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def load(text: str, to_dict: Callable[[list[tuple[Any, Any]]], dict[str, Any]]) -> Any:
    class Constructor(SafeConstructor):
        construct_scalar = _text

    add = Constructor.add_constructor
    add(_TAG + "map", lambda self, node: to_dict(self.construct_pairs(node)))
    for name in ("timestamp", "merge", "value"):  # A date, `<<` and `=` are text in YAML 1.2.
        add(_TAG + name, Constructor.construct_yaml_str)
    yaml = YAML(typ="safe", pure=True)  # Deep nesting would overflow the C parser's stack.
    yaml.Constructor = Constructor
    try:
        return yaml.load(text)
    except MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise Error(f"{line}the YAML is malformed or cut short ({cause})") from error
    except (YAMLError, ValueError, LookupError, AssertionError, OverflowError, TypeError) as error:
        cause = str(error).partition("\n")[0][:100]
        raise Error(f"the YAML is malformed ({cause})") from error
