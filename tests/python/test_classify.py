"""examples/classify.py, which downloads its weights."""

import subprocess
import sys

import pytest
from helpers import ROOT
from matplotlib import cbook


@pytest.mark.long
def test_a_pretrained_resnet_has_eagers_top_five():
    picture = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    command = [sys.executable, ROOT / "examples/classify.py", picture]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    _, *rows = done.stdout.splitlines()
    assert len(rows) == 5
    assert any("military uniform" in row for row in rows)
