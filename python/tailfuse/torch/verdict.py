"""What a region's race against eager decided, and its place in the user's cache."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Self

from tailfuse import _core

_FORMAT = "tailfuse-verdict 1"


@dataclass(frozen=True)
class Verdict:
    rounding: str  # Of the contraction's operands: "none", "bf16", or the rule of TF32.
    tile_rank: int = 0
    eager_runs: bool = False
    error: float | None = None  # The largest difference from eager, as a share of the tolerance.
    seconds: float | None = None
    eager_seconds: float | None = None
    finite: bool = True  # Whether the results were. The engine is slow on Inf and NaN.
    not_raced: str = ""  # Why not.

    @property
    def disagrees(self) -> bool:
        return self.error is not None and self.error > 1

    @property
    def reason(self) -> str:
        if self.not_raced:
            return f"not raced: {self.not_raced}"
        text = f"the results differ from eager's by {self.error:.2g} of the tolerance"
        if self.seconds is not None and self.eager_seconds is not None:
            text += f", and take {1e3 * self.seconds:.3g} ms against its"
            text += f" {1e3 * self.eager_seconds:.3g} ms"
        return text

    def __str__(self) -> str:
        rounds = {"none": "", "bf16": ", rounding to bfloat16"}.get(
            self.rounding, f", rounding to TF32 by the rule {self.rounding}"
        )
        tile = f", with the cost model's tile number {self.tile_rank + 1}" if self.tile_rank else ""
        return f"verdict: tailfuse runs{rounds}{tile}; {self.reason}"

    @classmethod
    def find(cls, key: str) -> Self | None:
        text = _core.find_in_cuda_cache(f"{_FORMAT}\n{key}")
        return None if text is None else cls(**json.loads(text))

    def store(self, key: str) -> None:
        _core.store_in_cuda_cache(f"{_FORMAT}\n{key}", json.dumps(dataclasses.asdict(self)))
