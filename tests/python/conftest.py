import gc
import os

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


@pytest.fixture
def collected():
    """For large models: they sit in reference cycles, and Python counts objects, not bytes."""
    gc.collect()


@pytest.fixture(autouse=True)
def fresh_compiler():
    # Past its recompile limit Dynamo silently runs a function in eager, and any test would pass.
    torch.compiler.reset()
    torch.manual_seed(0)
