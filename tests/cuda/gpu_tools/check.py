"""Builds tailfuse, then checks and times its kernels on the first GPU. It needs no network.

This file imports nothing that it has yet to build.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpu_tools import ROOT

FORMAT_VERSION = 1
# The steps in order, with the most seconds that each may take. Together they get _TOTAL_SECONDS.
_STEPS = {
    "build": 150,
    "device": 20,
    "emulated_wrappers": 30,
    "wrappers": 40,
    "rounding": 45,
    "results": 150,
    "sanitizer": 70,
    "sweep": 70,
    "timing": 150,
}
_TOTAL_SECONDS = 470
_REHEARSAL_PATIENCE = 20  # The emulator is slow, and so are the machines that lack a GPU.
# A pass needs these to finish. The others may run out of time, but must find nothing wrong.
_NEEDED = ("build", "device", "emulated_wrappers", "wrappers", "results")

Record = dict[str, Any]


class Check:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._arguments = arguments
        self._scratch = scratch
        self._patience = _REHEARSAL_PATIENCE if arguments.rehearse else 1
        self._deadline = time.monotonic() + _TOTAL_SECONDS * self._patience
        self._build = ROOT / "build/gpu-check"
        self._environment = os.environ | {"TAILFUSE_CACHE_DIR": str(scratch / "kernels")}
        paths = [ROOT / "tests/cuda"]
        if not arguments.installed:
            paths.append(self._build / "site")
            emulator = self._build / "tests/cuda/libtailfuse_emulator.so"
            self._environment["TAILFUSE_EMULATOR"] = str(emulator)
        self._environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))

    def step(self, name: str) -> Record:
        begun = time.monotonic()
        limit = min(_STEPS[name] * self._patience, self._deadline - begun)
        output = self._scratch / f"{name}.jsonl"
        output.touch()
        status, log = self._run(self._command(name, output), limit)
        findings = [json.loads(line) for line in output.read_text().splitlines()]
        if name == "sanitizer" and not self._arguments.rehearse:
            refused = shutil.which("compute-sanitizer") is None or "Device not supported" in log
            status = "unavailable" if refused else status
        if not all(finding.get("passed", True) for finding in findings):
            status = "failed"
        record: Record = {"status": status, "seconds": round(time.monotonic() - begun, 1)}
        return record | {"findings": findings} | ({} if status == "ok" else {"log": log[-4000:]})

    def _command(self, name: str, output: Path) -> list[str]:
        if name == "build":
            return [sys.executable, "-m", "gpu_tools.build", str(self._build)]
        command = [sys.executable, "-m", "gpu_tools.step", name, str(output)]
        command += self._arguments.problems
        if self._arguments.rehearse or name == "emulated_wrappers":
            return [*command, "--emulated"]
        if name == "sanitizer":
            return ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no", *command]
        return command

    def _run(self, command: list[str], seconds: float) -> tuple[str, str]:
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                process = subprocess.Popen(
                    command, env=self._environment, stdout=log, stderr=log, start_new_session=True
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


def has_passed(steps: dict[str, Record]) -> bool:
    finished = all(steps.get(name, {}).get("status") == "ok" for name in _NEEDED)
    return finished and all(step["status"] != "failed" for step in steps.values())


def _show(name: str, step: Record) -> None:
    print(f"{name}: {step['status']} after {step['seconds']} s")
    for finding in step["findings"]:
        shown = (f"{k}={x:.4g}" if isinstance(x, float) else f"{k}={x}" for k, x in finding.items())
        print("   ", *shown)
    print(step.get("log", ""), end="", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="in the emulator, at small sizes")
    parser.add_argument("--installed", action="store_true", help="use the installed package")
    parser.add_argument("--problems", nargs="+", default=["3", "5", "82", "94", "100"])
    parser.add_argument("--steps", nargs="+", choices=_STEPS, default=list(_STEPS))
    parser.add_argument("--output", type=Path, help="the folder of the results file")
    arguments = parser.parse_args(argv)

    steps: dict[str, Record] = {}
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(arguments, Path(scratch))
        for name in _STEPS:
            skipped = arguments.installed if name == "build" else name not in arguments.steps
            if skipped and name != "device":
                continue
            steps[name] = check.step(name)
            _show(name, steps[name])
            if name in ("build", "device") and steps[name]["status"] != "ok":
                return 1

    (device,) = steps["device"]["findings"]
    record = {"format_version": FORMAT_VERSION, "emulated": arguments.rehearse, **device}
    whole = len(steps) == len(_STEPS) and arguments.problems == parser.get_default("problems")
    record |= {"passed": whole and has_passed(steps), "steps": steps}
    folder = arguments.output or ROOT / ("build/rehearsal" if arguments.rehearse else "gpu-results")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{device['architecture']}-{device['source_hash'][:12]}.json"
    path.write_text(json.dumps(record, indent=1) + "\n")
    print(f"{'a pass' if record['passed'] else 'no pass'} is recorded in {path}")
    if arguments.rehearse:
        print("This ran in the emulator: it vouches for no GPU, and its times mean nothing.")
    return 0 if all(step["status"] in ("ok", "unavailable") for step in steps.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
