"""KernelBench's own level-2 files, unchanged but for the batch. KERNELBENCH names its checkout."""

import os
from pathlib import Path

import pytest
import torch
from helpers import assert_close, fused

from tailfuse.bench.model_file import ModelFile


@pytest.mark.long
@pytest.mark.usefixtures("collected")
@pytest.mark.skipif("KERNELBENCH" not in os.environ, reason="KERNELBENCH names no checkout")
@pytest.mark.parametrize("number", range(1, 101))
@torch.no_grad()
def test_file_runs_in_the_engine_and_matches_eager(number):
    (path,) = Path(os.environ["KERNELBENCH"], "KernelBench/level2").glob(f"{number}_*.py")
    file = ModelFile(str(path))
    file.set_batch(4)
    model, inputs = file.build(), file.inputs()
    torch.manual_seed(0)
    expected = model(*inputs)
    torch.manual_seed(0)
    assert_close(fused(model)(*inputs), expected)
