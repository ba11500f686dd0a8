"""Runs the kernels of probes.cu on whichever driver is loaded, and compares two such runs."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tailfuse import _core
from tailfuse._cuda import CudaArray

Words = NDArray[np.float32]

_WORDS = 8192
_OUTPUT_WORDS = 1400 * 128
_SHARED_BYTES = 16 << 10
_ARITHMETIC = ("exact_arithmetic", "narrow_arithmetic", "approximate_arithmetic")
_EVERYWHERE = (*_ARITHMETIC, "warps", "packet_copies", "mma")
_ON_SM_90 = ("bulk_copies", "wgmma", "moved_registers")
_ULPS = {"approximate_arithmetic": 3}  # The emulator's result is rounded, and the GPU's within 2.


def source(*, wgmma: bool) -> str:
    text = Path(__file__).with_suffix(".cu").read_text()
    return f"#define TAILFUSE_PROBE_WGMMA {int(wgmma)}\n{text}"


def _input(entry: str) -> Words:
    generator = np.random.default_rng(0)
    if entry not in _ARITHMETIC:  # Small integers, whose sums round nowhere.
        return generator.integers(-8, 9, _WORDS).astype(np.float32)
    values = np.ldexp(generator.standard_normal(_WORDS), generator.integers(-28, 20, _WORDS))
    ties = (generator.integers(1024, 2048, _WORDS) + 0.5) / 8
    special = generator.choice([0.0, -0.0, np.inf, -np.inf, np.nan, 65504, 65520], _WORDS)
    kind = generator.integers(8, size=_WORDS)
    return np.select([kind == 0, kind == 1], [ties, special], values).astype(np.float32)


def run() -> Iterator[tuple[str, Words]]:
    wgmma = _core.cuda_device(0).capability == 90
    for entry in _EVERYWHERE + (_ON_SM_90 if wgmma else ()):
        given = CudaArray.from_numpy(_input(entry))
        result = CudaArray.from_numpy(np.zeros(_OUTPUT_WORDS, np.float32))
        threads = 384 if entry == "moved_registers" else 128
        slots = [given._buffer.address, result._buffer.address]
        _core.run_cuda_probe(source(wgmma=wgmma), entry, threads, _SHARED_BYTES, slots)
        yield entry, result.numpy()


def differences(entry: str, got: Words, expected: Words) -> int:
    """The number of words that differ. Only where results are approximate may NaNs' bits."""
    distance = np.abs(got.view(np.int32).astype(np.int64) - expected.view(np.int32))
    both_nan = np.isnan(got) & np.isnan(expected) & (entry in _ULPS)
    return int(np.count_nonzero((distance > _ULPS.get(entry, 0)) & ~both_nan))
