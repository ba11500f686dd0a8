"""Runs a function in a process of its own, so that whatever ends it is only an exception here."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from tailfuse._core import Error

T = TypeVar("T")

# Like tailfuse's own pool, these give every contender huge pages that stay mapped between calls.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
_KEEP_MEMORY = f"{_HUGE_PAGES}:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}"
_WORKER = (sys.executable, "-P", "-m", "tailfuse.bench.worker")
_LOG_TAIL = 2000


class Failure(Error):
    """`status` is a BenchmarkRun's."""

    def __init__(self, status: str, cause: str) -> None:
        super().__init__(cause)
        self.status = status


def environment(*, lean: bool = False) -> dict[str, str]:
    tunables = _HUGE_PAGES if lean else _KEEP_MEMORY
    return {"GLIBC_TUNABLES": tunables, "ORT_DISABLE_TELEMETRY": "1"} | os.environ


def _ending(code: int, log: Path, timeout: int) -> Failure:
    if code == -signal.SIGALRM:
        return Failure("timeout", f"still running after {timeout} s; --timeout sets the limit")
    if code == -signal.SIGKILL:
        return Failure("resource_exceeded", "ended by SIGKILL, as when memory runs out")
    names = {-each.value: each.name for each in signal.Signals}
    cause = f"ended by {names.get(code, f'signal {-code}')}" if code < 0 else f"exited with {code}"
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL))
        last = file.read().decode(errors="replace").strip().splitlines()[-1:]
    return Failure("runtime_error", ": ".join([cause, *(line[:200] for line in last)]))


class Launcher:
    """Importing PyTorch takes seconds, so a server does it once and forks for each job."""

    def __init__(self, timeout: int, preloads: Sequence[str] = ()) -> None:
        self._timeout = timeout
        self._preloads = preloads
        self._server: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_server()

    def run(
        self, function: Callable[..., T], *arguments: Any, fork: bool = False, lean: bool = False
    ) -> T:
        """`fork` suits no job that runs the engine, which keeps to one thread in a forked child.

        With `lean`, the process gives freed memory back.
        """
        with tempfile.TemporaryDirectory(prefix="tailfuse-") as name:
            folder = Path(name)
            (folder / "job").write_bytes(pickle.dumps((function, arguments, self._timeout)))
            (folder / "log").touch()
            code = self._fork(folder) if fork and not lean else self._spawn(folder, lean)
            if code != 0 or not (folder / "answer").exists():
                raise _ending(code, folder / "log", self._timeout)
            status, answer = pickle.loads((folder / "answer").read_bytes())
        if status is not None:
            raise Failure(status, answer)
        return answer  # type: ignore[no-any-return]

    def _spawn(self, folder: Path, lean: bool) -> int:
        with (folder / "log").open("ab") as log:
            streams: Any = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            command = [*_WORKER, "run", str(folder)]
            process = subprocess.Popen(command, env=environment(lean=lean), **streams)
        try:
            return process.wait()
        finally:
            process.kill()
            process.wait()

    def _fork(self, folder: Path) -> int:
        self._server = server = self._server or subprocess.Popen(
            [*_WORKER, "serve", *self._preloads],
            env=environment(),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert server.stdin
        assert server.stdout
        try:
            server.stdin.write(os.fsencode(folder).hex().encode() + b"\n")
            return int(server.stdout.readline())
        except (BrokenPipeError, ValueError):  # A fresh process can do the job, or say why not.
            self._stop_server()
            return self._spawn(folder, lean=False)
        except BaseException:
            self._stop_server()
            raise

    def _stop_server(self) -> None:
        if self._server:
            self._server.kill()
            self._server.communicate()
            self._server = None
