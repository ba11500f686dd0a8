"""What `make emulate` and `make gpu-check` run."""

from pathlib import Path

ROOT = Path(__file__).parents[3]
