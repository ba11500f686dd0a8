"""Measures each network in fresh processes: run.py FOLDER [NAME...]

It writes FOLDER/NAME.json, and skips a network whose file is there.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from models import NETWORKS

from tailfuse._files import write_text
from tailfuse.bench import launcher

# Every tensor gets pages of its own and gives them back, so resident memory is live memory.
RETURN_MEMORY = {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=16384"}


def measure(what: str, name: str, environment: dict[str, str]) -> list[dict[str, Any]]:
    command = [sys.executable, str(Path(__file__).with_name("measure.py")), what, name]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def main(folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or NETWORKS:
        if (path := folder / f"{name}.json").exists():
            continue
        print(name, flush=True)
        speeds = measure("speed", name, launcher.environment())
        peaks = measure("memory", name, os.environ | RETURN_MEMORY)
        write_text(path, json.dumps([a | b for a, b in zip(speeds, peaks, strict=True)]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
