"""KernelBench's protocol, and the choices that a user makes within it."""

from dataclasses import dataclass

import numpy as np

from tailfuse.bench.problems import SEED

CHECKS = 5
MOST_TRIALS = 100
FEWEST_TRIALS = 3
FLUSH_BYTES = 256 << 20
SUSPECT_SPEEDUP = 10


def check_seeds() -> list[int]:
    """One for each set of fresh inputs."""
    return [int(seed) for seed in np.random.default_rng(SEED).integers(1 << 32, size=CHECKS)]


@dataclass(frozen=True)
class Protocol:
    device: str = "cpu"
    precision: str | None = None  # Unset, PyTorch's own TF32 defaults hold on a GPU.
    trials: int | None = None
    seconds: float = 2.0
    threads: int = 1

    @property
    def warmups(self) -> int:
        """Untimed calls after the checks, which on a CPU are warm-up enough."""
        return 3 if self.device == "cuda" else 0

    @property
    def fixed_trials(self) -> int | None:
        """None where the time budget decides."""
        return self.trials or (MOST_TRIALS if self.device == "cuda" else None)
