"""Writing a file so that a failure leaves what was there."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from tailfuse._core import Error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an empty draft, which takes the place of `path` in one step if the block succeeds."""
    require_writable(path)
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            yield draft
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise Error(f"{path}: cannot be written: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def require_writable(path: Path) -> None:
    """Fail now, rather than after the work whose result goes there."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise Error(f"{path}: cannot be written: it is not a regular file")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise Error(f"{path}: cannot be written: its folder is missing or read-only")
