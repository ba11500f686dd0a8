"""The other engines, each in a process of its own with the settings that suit it best."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tailfuse._core import Error

# The ways to run each peer, and the packages that it needs.
PEERS = {
    "eager": (["eager"], ["torch"]),
    "inductor": (["inductor", "inductor-frozen"], ["torch"]),
    "onnxruntime": (["onnxruntime"], ["torch", "onnxscript", "onnxruntime"]),
    "openvino": (["openvino"], ["torch", "onnxscript", "openvino"]),
}

# Like tailfuse's own pool, these give a peer huge pages that stay mapped between calls.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
_KEEP_MEMORY = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}"


def variants(peers: Sequence[str]) -> list[str]:
    for peer in peers:
        if peer not in PEERS:
            raise Error(f"unknown peer {peer!r}; the peers are {', '.join(PEERS)}")
        if missing := [package for package in PEERS[peer][1] if find_spec(package) is None]:
            raise Error(f"{peer} needs more packages: pip install {' '.join(missing)}")
    return [variant for peer in dict.fromkeys(peers) for variant in PEERS[peer][0]]


def versions(peers: Sequence[str]) -> dict[str, str]:
    def version(package: str) -> str:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:  # Installed under another name, as GPU builds are.
            return "unknown"

    return {PEERS[peer][1][-1]: version(PEERS[peer][1][-1]) for peer in peers}


def _start_worker(
    job: dict[str, Any], result: Path, tunables: str
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", "tailfuse.bench.peer_worker", str(result)],
        input=json.dumps(job),
        env={"GLIBC_TUNABLES": tunables, "ORT_DISABLE_TELEMETRY": "1"} | os.environ,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )


def run(job: dict[str, Any]) -> dict[str, Any]:
    """Return the peer's sampled values and times, or raise Error with the cause of its failure."""
    with tempfile.TemporaryDirectory(prefix="tailfuse-") as folder:
        result = Path(folder) / "result.json"
        process = _start_worker(job, result, f"{_HUGE_PAGES}:{_KEEP_MEMORY}")
        if process.returncode == -signal.SIGKILL:  # A heap that never shrinks can outgrow memory.
            process = _start_worker(job, result, _HUGE_PAGES)
        if process.returncode < 0:
            raise Error(f"ended by {signal.Signals(-process.returncode).name}")
        if process.returncode > 0:
            lines = process.stderr.strip().splitlines() or ["failed"]
            named = [line for line in lines if re.match(r"[\w.]+(Error|Exception|Failed)\b", line)]
            raise Error((named or lines)[-1][:200])
        return dict(json.loads(result.read_text()))
