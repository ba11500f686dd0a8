import functools
import gc
import os
import subprocess
import sys
import textwrap

import pytest
from hypothesis import HealthCheck, settings

from gpu_tools import emulation
from tailfuse import _core

# A process loads one CUDA driver, and for these tests it is the emulator.
os.environ.update(emulation.environment())
# Importing PyTorch and tracing with it make millions of objects, and little garbage.
gc.set_threshold(20_000)
# Every benchmark would keep all cores busy for a second to find the same figure.
_core.measure_peak = functools.cache(_core.measure_peak)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, metavar="N", help="run one test in N")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    step = config.getoption("every")
    config.hook.pytest_deselected(items=[item for i, item in enumerate(items) if i % step])
    items[:] = items[::step]


def pytest_unconfigure():
    gc.unfreeze()  # Or nanobind takes what is frozen for leaks.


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
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def collected():
    """For large models: they sit in reference cycles, and Python counts objects, not bytes."""
    gc.collect()


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """What earlier files imported is here to stay, and each collection would walk all of it."""
    import torch

    torch.compiler.reset()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_compiler():
    import torch  # Not at the top, for the process that only hands out tests needs none.

    # Past its recompile limit Dynamo silently runs a function in eager, and any test would pass.
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def onnx_translations(monkeypatch):
    from tailfuse.onnx import plans

    made = []

    def translate(*given, real=plans.translate, **named):
        made.append(real(*given, **named))
        return made[-1]

    monkeypatch.setattr(plans, "translate", translate)
    return made


@pytest.fixture
def torch_translations(monkeypatch):
    from tailfuse.torch import variants

    made = []

    def translate(*given, real=variants.translate):
        made.append(real(*given))
        return made[-1]

    monkeypatch.setattr(variants, "translate", translate)
    return made
