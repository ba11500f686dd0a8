"""Locks that a forked child can take, whichever thread held them during the fork."""

import os
import threading
import weakref
from typing import Any

_all: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> threading.Lock:
    """What it covers must be whole after each statement, as a child may find it at any."""
    lock = threading.Lock()
    _all.add(lock)
    return lock


def _unlock_all() -> None:
    for lock in _all:
        lock._at_fork_reinit()  # As `logging` does. release() fails on a lock that is half taken.


os.register_at_fork(after_in_child=_unlock_all)

# A child that is forked during an import hangs on that module. So a call imports only under this
# lock, which forks wait for.
importing = threading.RLock()
os.register_at_fork(
    before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release
)
