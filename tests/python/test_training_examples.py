"""examples/train.py and examples/train_in_parallel.py, which judge their own results."""

import os
import subprocess
import sys

from helpers import ROOT


def run(*arguments):
    alone = os.environ | {"OMP_NUM_THREADS": "1"}  # Other tests have the other cores.
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT, env=alone
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def test_the_loss_falls_as_eagers_does():
    first, *_, last = (float(line.split()[1]) for line in run("examples/train.py")[3:])
    assert last < first / 10


def test_two_ranks_get_the_gradients_of_one_process():
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    lines = run(*launch, "--nproc-per-node", "2", "examples/train_in_parallel.py")
    assert "".join(lines).count("are within") == 6
