"""The hardware and the software under a benchmark, as an ExecutionEnvironment's spec."""

import contextlib
import os
import platform
import re
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from tailfuse import _core
from tailfuse.bench import devices, launcher
from tailfuse.bench.protocol import Protocol

_VENDORS = {"AuthenticAMD": "amd", "GenuineIntel": "intel", "0x41": "arm", "0x61": "apple"}
_LIBRARIES = ("numpy", "onnxruntime", "openvino", "triton")
# Variables that change how a contender runs. Those that hold a path stay out of a record.
_VARIABLES = re.compile(
    r"(OMP|GOMP|KMP|MKL|DNNL|ONEDNN|TORCHINDUCTOR|TORCHDYNAMO|TAILFUSE|MALLOC)_\w+"
    r"|ATEN_CPU_CAPABILITY|NVIDIA_TF32_OVERRIDE|CUDA_LAUNCH_BLOCKING|GLIBC_TUNABLES"
)
_PRIVATE = re.compile(r"/|key|token|secret|password", re.I)


@dataclass
class Machine:
    environment: dict[str, Any]
    limits: devices.Limits
    free_bytes: int


def _cpu_fact(name: str) -> str | None:
    listing = Path("/proc/cpuinfo")
    found = re.search(rf"^{name}\s*: (.+)", listing.read_text() if listing.exists() else "", re.M)
    return found[1].strip() if found else None


def processor() -> str:
    return _cpu_fact("model name") or platform.machine()


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # Absent, or under another name, as GPU builds are.
        return None


def _first_line(*command: str) -> str | None:
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError, UnicodeError):
        return None
    return output.stdout.partition("\n")[0].strip()[:100] or None


def generation() -> str:
    """A virtual machine often gives one name to every generation; the family tells them apart."""
    family, model = _cpu_fact("cpu family"), _cpu_fact("model")
    return processor() + (f" (family {family}, model {model})" if family and model else "")


def _system() -> str:
    with contextlib.suppress(OSError):
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    return platform.system()


def _host(protocol: Protocol) -> dict[str, Any]:
    cores = len(os.sched_getaffinity(0))
    vendor = _cpu_fact("vendor_id") or _cpu_fact("CPU implementer") or ""
    variables = {
        name: value
        for name, value in sorted(launcher.environment().items())
        if _VARIABLES.fullmatch(name) and not _PRIVATE.search(name + value)
    }
    torch = version("torch")
    return {
        "hardware": {
            "vendor": _VENDORS.get(vendor, "unknown"),
            "product": f"{generation()}, {cores} logical core{'s' * (cores > 1)}",
            "architecture": platform.machine().lower().replace("-", "_"),
        },
        "software": {
            "operatingSystem": _system(),
            "kernel": platform.release(),
            "compiler": _first_line(os.environ.get("CXX", "g++"), "--version"),
            "framework": torch and {"name": "pytorch", "version": torch},
            "libraries": {"python": platform.python_version()}
            | {name: version(name) for name in _LIBRARIES},
        },
        "settings": {
            "environmentVariables": variables | {"OMP_NUM_THREADS": str(protocol.threads)}
        },
    }


def _add_gpu(environment: dict[str, Any]) -> None:
    import torch

    card: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
    form = re.search(r"PCIe|SXM\d*|NVL", card.name, re.I)
    environment["hardware"] = {
        "vendor": "nvidia",
        "product": card.name,
        "formFactor": form and form[0],
        "architecture": f"sm_{card.major}{card.minor}",
        "memoryBytes": card.total_memory,
    }
    cudnn = torch.backends.cudnn.version()
    software = environment["software"]
    software["driver"] = _first_line(
        "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
    )
    software["cudaToolkit"] = torch.version.cuda
    software["libraries"]["cudnn"] = cudnn and str(cudnn)
    with contextlib.suppress(_core.Error):
        software["libraries"]["nvrtc"] = _core.cuda_compiler()[:100]


def survey(protocol: Protocol) -> Machine:
    device = devices.open_device(protocol)
    environment = _host(protocol)
    if protocol.device == "cuda":
        _add_gpu(environment)
    free = device.free_bytes()
    return Machine(environment, device.limits(), free)
