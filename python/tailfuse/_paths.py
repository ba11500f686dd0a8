"""A file's name in a message."""

import os


def shown(path: str | os.PathLike[str]) -> str:
    """As valid text, whatever bytes the name has."""
    return os.fspath(path).encode(errors="backslashreplace").decode()
