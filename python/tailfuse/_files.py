"""Writing a file so that a failure leaves what was there."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from tailfuse._core import Error


def shown(path: str | os.PathLike[str]) -> str:
    """As valid text, whatever bytes the name has."""
    return os.fspath(path).encode(errors="backslashreplace").decode()


@contextlib.contextmanager
def replacing_all(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield empty drafts, which take the places of `paths` if the block succeeds.

    The last file may refer to the others. So it goes before they are replaced, and returns last.
    """
    for path in paths:
        require_writable(path)
    targets = [Path(os.path.realpath(path)) for path in paths]
    drafts = [target.with_name(f".{secrets.token_hex(8)}.part") for target in targets]
    try:
        for draft in drafts:
            draft.touch(exist_ok=False)
        mode = drafts[0].stat().st_mode
        yield drafts
        for draft in drafts:  # A library may have put a private file of its own there.
            if draft.stat().st_mode != mode:
                draft.chmod(mode)
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        if len(targets) > 1:
            targets[-1].unlink(missing_ok=True)
        for draft, target in zip(drafts, targets, strict=True):
            os.replace(draft, target)
    except OSError as error:
        raise Error(f"{paths[-1]}: cannot be written: {error.strerror or error}") from error
    finally:
        for draft in drafts:
            with contextlib.suppress(OSError):
                draft.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an empty draft, which takes the place of `path` in one step if the block succeeds."""
    with replacing_all([path]) as (draft,):
        yield draft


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
