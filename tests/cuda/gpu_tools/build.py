"""Builds the package and the emulator into one folder, with CMake alone and so with no network."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import nanobind

from gpu_tools import ROOT


def build(folder: Path) -> None:
    prefixes = [Path(sysconfig.get_path("purelib")) / "nvidia/cu13"]
    if nvcc := shutil.which("nvcc"):
        prefixes.append(Path(nvcc).resolve().parents[1])
    settings = {
        "TAILFUSE_PYTHON": "ON",
        "TAILFUSE_EMULATOR": "ON",
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
        "CMAKE_PREFIX_PATH": ";".join(map(str, prefixes)),
    }
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *definitions], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    package = folder / "site/tailfuse"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(ROOT / "python/tailfuse", package)
    for module in folder.glob("python/_core*.so"):
        shutil.copy(module, package)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
