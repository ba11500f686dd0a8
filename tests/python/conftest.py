import gc
import os
import subprocess
import sys
import textwrap

import pytest
import torch
from hypothesis import HealthCheck, settings

from gpu_tools import emulation

# A process loads one CUDA driver, and for these tests it is the emulator.
os.environ.update(emulation.environment())

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


PRELUDE = """
import os, resource, time
import numpy as np
import tailfuse
from tailfuse import _core

def status(field):
    lines = open("/proc/self/status").read().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field + ":"))

def allow(spare):
    resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + spare, resource.RLIM_INFINITY))

def load(text, **options):
    open("net.tfg", "w").write(text)
    return tailfuse.load("net.tfg", options=options)
"""


@pytest.fixture
def python(tmp_path):
    """Runs code in a process of its own, after PRELUDE, and returns what it prints."""

    def run(code, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "GOMP_"))}
        done = subprocess.run(
            [sys.executable, "-c", PRELUDE + textwrap.dedent(code)],
            cwd=tmp_path,
            env=inherited | variables,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def collected():
    """For large models: they sit in reference cycles, and Python counts objects, not bytes."""
    gc.collect()


@pytest.fixture(autouse=True)
def fresh_compiler():
    # Past its recompile limit Dynamo silently runs a function in eager, and any test would pass.
    torch.compiler.reset()
    torch.manual_seed(0)
