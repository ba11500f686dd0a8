"""Builds tailfuse, then checks and times its kernels on the first GPU. It needs no network.

This file imports nothing that it has yet to build.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from gpu_tools import ROOT, jobs
from gpu_tools.jobs import Record

FORMAT_VERSION = 2
PROBLEMS = ("3", "5", "82", "94", "100")
TOTAL_SECONDS = 570
_MOST_STRETCH = 3  # Of a limit, by time that earlier steps have left or that no step needs.
_REHEARSAL_PATIENCE = 20  # The emulator is slow, and so are the machines that lack a GPU.


@dataclass(frozen=True)
class Step:
    seconds: int  # For each of its processes.
    needed: bool  # For a pass. The others may run out of time, but must find nothing wrong.
    together: bool = False  # Its processes run at the same time, for none of them is timed.
    compiles: bool = True  # With NVRTC.


# In order: what is most wanted comes first.
STEPS = {
    "build": Step(115, needed=False, compiles=False),
    "device": Step(30, needed=True, compiles=False),
    "headline": Step(40, needed=True),
    "inductor": Step(65, needed=False, compiles=False),
    "wrappers": Step(15, needed=True),
    "typed": Step(10, needed=True),
    "results": Step(60, needed=True, together=True),
    "sanitizer": Step(25, needed=False, together=True),
    "sweep": Step(35, needed=False),
}


def processes(step: str, problems: Sequence[str]) -> list[list[str]]:
    """The arguments of each of the step's processes."""
    others = ["others", "narrow"] if tuple(problems) == PROBLEMS else []
    return {
        "headline": [[number] for number in problems],
        "inductor": [list(problems)],
        "wrappers": [["emulator"], ["card"]],
        "results": [[name, core] for name in [*problems, *others] for core in ("wgmma", "mma")],
        "sanitizer": [[name] for name in [*problems, *others]],
        "sweep": [list(problems)],
    }.get(step, [[]])


def seconds_of(step: str, problems: Sequence[str]) -> int:
    """The limits of all its processes, as far as those run one after another."""
    return STEPS[step].seconds * (1 if STEPS[step].together else len(processes(step, problems)))


class Check:
    def __init__(self, arguments: argparse.Namespace, steps: Sequence[str], scratch: Path) -> None:
        # A step may run until then. It moves on by each limit, so the later steps keep theirs.
        promised = sum(seconds_of(name, arguments.problems) for name in steps)
        self._deadline = time.monotonic() + TOTAL_SECONDS - promised
        self._arguments = arguments
        self._scratch = scratch
        self._build = ROOT / "build/gpu-check"
        self._environment = os.environ | {"TAILFUSE_CACHE_DIR": str(scratch)}
        for name in ("TAILFUSE_CUDA_DRIVER", "TAILFUSE_NVRTC") if arguments.rehearse else ():
            self._environment.pop(name, None)
        paths = [ROOT / "tests/cuda"]
        if not arguments.installed:
            paths.append(self._build / "site")
            emulator = self._build / "tests/cuda/libtailfuse_emulator.so"
            self._environment["TAILFUSE_EMULATOR"] = str(emulator)
        paths += map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
        self._environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))

    def step(self, name: str) -> Iterator[tuple[str, Record]]:
        """Each process's record, as it ends."""
        every = processes(name, self._arguments.problems)
        width = len(every) if STEPS[name].together else 1
        self._deadline += STEPS[name].seconds if STEPS[name].together else 0
        if self._arguments.rehearse:
            width = min(width, os.cpu_count() or 1)
        with ThreadPoolExecutor(width) as pool:
            titles = {pool.submit(self._job, name, own): " ".join([name, *own]) for own in every}
            for done in as_completed(titles):
                yield titles[done], done.result()

    def _job(self, name: str, own: list[str]) -> Record:
        step = STEPS[name]
        command = [sys.executable, "-m", "gpu_tools.step", name, *own]
        command += ["--folder", str(self._arguments.output)]
        if name == "build":
            command = [sys.executable, "-m", "gpu_tools.build", str(self._build)]
        if self._arguments.rehearse:
            return self._rehearse(step, command, emulated=name != "build")
        self._deadline += 0 if step.together else step.seconds
        seconds = min(self._deadline - time.monotonic(), _MOST_STRETCH * step.seconds)
        if name != "sanitizer":
            return jobs.run(command, self._environment, seconds)
        sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
        record = jobs.run(sanitizer + command, self._environment, seconds)
        if shutil.which(sanitizer[0]) is None or "Device not supported" in record.get("log", ""):
            record["status"] = "unavailable"
        return record

    def _rehearse(self, step: Step, command: list[str], *, emulated: bool) -> Record:
        """First NVRTC's share of the real work, with an empty cache and under the real limit."""
        compiling = None
        if step.compiles:
            cache = {"TAILFUSE_CACHE_DIR": tempfile.mkdtemp(dir=self._scratch)}
            compiling = jobs.run([*command, "--compile"], self._environment | cache, step.seconds)
            if compiling["status"] != "ok":
                return compiling | {"status": "failed"}
        command = [*command, "--emulated"] if emulated else command
        record = jobs.run(command, self._environment, step.seconds * _REHEARSAL_PATIENCE)
        return record | ({"nvrtc_seconds": compiling["seconds"]} if compiling else {})


def has_passed(records: dict[str, Record]) -> bool:
    """It needs no build of its own: the source's hash comes from the package that ran."""
    needed = [
        " ".join([name, *own])
        for name, step in STEPS.items()
        for own in (processes(name, PROBLEMS) if step.needed else ())
    ]
    finished = all(records.get(title, {}).get("status") == "ok" for title in needed)
    return finished and all(record["status"] != "failed" for record in records.values())


def _write(arguments: argparse.Namespace, records: dict[str, Record], *, ended: bool) -> str:
    """A run of some of the steps has a file of its own, and so cannot replace a pass."""
    (device,) = records["device"]["findings"]
    whole = set(arguments.steps) == set(STEPS) and tuple(arguments.problems) == PROBLEMS
    passed = whole and ended and has_passed(records)
    part = "" if whole else "-".join(["", *arguments.steps, *arguments.problems])
    path = arguments.output / f"{device['architecture']}-{device['source_hash'][:12]}{part}.json"
    record = {"format_version": FORMAT_VERSION, "emulated": arguments.rehearse, **device}
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(record | {"passed": passed, "steps": records}, indent=1) + "\n")
    draft.replace(path)
    return f"{'a pass' if passed else 'no pass'} is recorded in {path}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="in the emulator, at small sizes")
    parser.add_argument("--installed", action="store_true", help="use the installed package")
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--output", type=Path, help="the folder of the results")
    arguments = parser.parse_args(argv)
    arguments.output = arguments.output or ROOT / (
        "build/rehearsal" if arguments.rehearse else "gpu-results"
    )
    arguments.output.mkdir(parents=True, exist_ok=True)

    wanted = {*arguments.steps, "build", "device"} - ({"build"} if arguments.installed else set())
    steps = [name for name in STEPS if name in wanted]
    records: dict[str, Record] = {}
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(arguments, steps, Path(scratch))
        for name in steps:
            for title, record in check.step(name):
                records[title] = record
                jobs.show(title, record)
                if name in ("build", "device") and record["status"] != "ok":
                    return 1
                if name != "build":
                    _write(arguments, records, ended=False)

    print(_write(arguments, records, ended=True))
    if arguments.rehearse:
        print("This ran in the emulator: it vouches for no GPU, and its times mean nothing.")
    return 0 if all(each["status"] in ("ok", "unavailable") for each in records.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
