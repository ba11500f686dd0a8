"""Refusing to write over a file that a command reads, or that someone else made."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tailfuse import _graphs, _program, _stored
from tailfuse._core import Error
from tailfuse.bench import contenders

FORCE = "choose another name, or add --force"
RENAME = "choose another name"


def _external_data(message: Any) -> Iterator[str]:
    """The locations that any tensor within a part of an ONNX model names."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _external_data(part)


def files_of(problem: str) -> Iterator[Path]:
    """The file of a problem that has been read, and those that hold its weights."""
    if problem.isdecimal():
        return
    yield (path := Path(problem))
    if contenders.is_model_file(problem) or not path.is_file():  # A pipe can be read only once.
        return
    if _program.is_onnx(path):
        import onnx

        model = onnx.load_model_from_string(path.read_bytes())
        yield from (path.parent / location for location in set(_external_data(model)))
    elif name := _graphs.read_graph(path).weights_file:
        yield _stored.beside(path, name)


def require_unread(target: Path, read: Iterable[Path], remedy: str) -> None:
    for path in read if target.exists() else ():
        if path.exists() and path.samefile(target):
            alias = f", as {path}" * (path != target)
            raise Error(f"{target}: this command reads that file{alias}; {remedy}")


def require_own(target: Path, is_own: Callable[[Path], bool], what: str, remedy: str) -> None:
    """A missing or empty file has nothing to lose."""
    if target.exists() and target.stat().st_size > 0 and not is_own(target):
        raise Error(f"{target}: exists, and is not {what}; {remedy}")
