"""The packages that only some features need."""

from collections.abc import Iterable
from importlib.util import find_spec

from tailfuse._core import Error


def require(extra: str, packages: Iterable[str], who: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise Error(f"{who} needs {', '.join(missing)}: pip install 'tailfuse[{extra}]'")
