"""One process of the GPU check, with a time limit. A fault or a hang in it costs no other.

This file imports nothing that the check has yet to build.
"""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Record = dict[str, Any]

_LOG_END = 4000  # Characters that are kept from each end of a log.
_LAUNCH = "launch "  # How the engine's trace starts its lines.


def _wait(
    command: Sequence[str], environment: Mapping[str, str], seconds: float
) -> tuple[str, str]:
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            return "failed", str(error)
        try:
            status = "ok" if process.wait(max(seconds, 0)) == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        return status, log.read()


def _evidence(log: str) -> Record:
    """A sanitizer's first error is at the start of a log, and a traceback at its end."""
    lines = log.splitlines()
    launches = [line.removeprefix(_LAUNCH) for line in lines if line.startswith(_LAUNCH)]
    text = "\n".join(line for line in lines if not line.startswith(_LAUNCH))
    if len(text) > 2 * _LOG_END:
        text = f"{text[:_LOG_END]}\n[...]\n{text[-_LOG_END:]}"
    return {"last_launch": launches[-1] if launches else None, "log": text}


def run(command: Sequence[str], environment: Mapping[str, str], seconds: float) -> Record:
    """The process appends its findings, as lines of JSON, to the file named by $FINDINGS."""
    begun = time.monotonic()
    with tempfile.NamedTemporaryFile() as file:
        status, log = _wait(command, {**environment, "FINDINGS": file.name}, seconds)
        lines = Path(file.name).read_text().splitlines(keepends=True)
    findings = [json.loads(line) for line in lines if line.endswith("\n")]
    if not all(finding.get("passed", True) for finding in findings):
        status = "failed"
    record = {"status": status, "seconds": round(time.monotonic() - begun, 1), "findings": findings}
    return record if status == "ok" else record | _evidence(log)


def show(title: str, job: Record) -> None:
    print(f"{title}: {job['status']} after {job['seconds']} s")
    for finding in job["findings"]:
        shown = (f"{k}={x:.4g}" if isinstance(x, float) else f"{k}={x}" for k, x in finding.items())
        print("   ", *shown)
    if job["status"] != "ok":
        print(f"    the last launch: {job['last_launch']}\n{job['log']}")
    print(end="", flush=True)
