"""The other side of `launcher`: `run FOLDER` does one job, and `serve` forks for each."""

import contextlib
import ctypes
import importlib
import os
import pickle
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from tailfuse._core import Error
from tailfuse.bench.launcher import Failure

_PR_SET_PDEATHSIG = 1
_NO_MEMORY = re.compile(r"out of memory|can(no|')t allocate memory|bad_alloc", re.I)


def failure(error: BaseException, status: str = "runtime_error") -> Failure:
    if isinstance(error, Failure):
        return error
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # PyTorch wraps a compiler's exception in one of its own, and adds advice.
    named = [line for line in lines if re.match(r"[\w.]+(Error|Exception|Failed)\b", line)]
    kind = [] if isinstance(error, Error) else [type(error).__name__]
    cause = named[-1] if named else ": ".join(kind + lines[:1])
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        status = "resource_exceeded"
    return Failure(status, re.sub(r"\x1b\[[0-9;]*m", "", cause)[:400])


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _run(folder: Path) -> NoReturn:
    _end_with_parent()
    with contextlib.suppress(OSError):  # If memory runs out, this is the process to end.
        Path("/proc/self/oom_score_adj").write_text("1000")
    answer: tuple[str | None, Any]
    try:
        function, arguments, timeout = pickle.loads((folder / "job").read_bytes())
        signal.alarm(min(timeout, 2**31 - 1))
        answer = None, function(*arguments)
    except (Exception, SystemExit) as error:
        found = failure(error)
        answer = found.status, str(found)
    (folder / "answer").write_bytes(pickle.dumps(answer))
    os._exit(0)  # Tearing PyTorch down takes a second, and a contender's threads may never end.


def _serve(preloads: Sequence[str]) -> None:
    _end_with_parent()
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1):
        os.dup2(nothing, stream)
    for name in preloads:
        importlib.import_module(name)
    for line in requests:
        folder = Path(os.fsdecode(bytes.fromhex(line)))
        if (child := os.fork()) == 0:
            log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
            for stream in (1, 2):
                os.dup2(log, stream)
            _run(folder)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=replies, flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        _serve(sys.argv[2:])
    else:
        _run(Path(sys.argv[2]))
