"""Writing a file so that a failure leaves what was there."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from tailfuse._core import Error


def _take_permissions(draft: Path, old: Path) -> None:
    """The mode and the access list, and the owner and the group as far as this user may."""
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(draft, owner, group)
    shutil.copystat(old, draft)
    os.utime(draft)
    if draft.stat().st_gid != status.st_gid:  # Another group gets no more than anyone had.
        draft.chmod(status.st_mode & (~stat.S_IRWXG | (status.st_mode & stat.S_IRWXO) << 3))


def require_distinct(paths: Sequence[Path]) -> None:
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise Error(f"{' and '.join(map(str, paths))} cannot be written: they are the same file")


@contextlib.contextmanager
def replacing_all(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield empty drafts, which take the places and permissions of `paths` on success.

    The last file may refer to the others. So it goes before they are replaced, and returns last.
    """
    for path in paths:
        require_writable(path)
    require_distinct(paths)
    targets = [Path(os.path.realpath(path)) for path in paths]
    drafts = [target.with_name(f".{os.urandom(8).hex()}.part") for target in targets]
    try:
        for draft, target in zip(drafts, targets, strict=True):
            draft.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        modes = [draft.stat().st_mode for draft in drafts]
        yield drafts
        for draft, target, mode in zip(drafts, targets, modes, strict=True):
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            if target.exists():
                _take_permissions(draft, target)
            elif draft.stat().st_mode != mode:  # A library may have put a private file there.
                draft.chmod(mode)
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
    """Yield an empty draft, which takes the place of `path` in one step on success."""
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
