"""Models that reproduce faults known from other engines."""

from functools import partial

import judge
import pytest
from helpers import fused
from stress_cases import CASES

import tailfuse


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    ratio, why = judge.run_case(CASES[name], fused)
    assert ratio <= 1, why


@pytest.mark.parametrize("name", [n for n in CASES if n.startswith(("winograd", "strassen"))])
def test_case_with_its_algorithm_forced_on(name):
    algorithm = name.partition("_")[0]
    rewrites = {algorithm: True}
    model, inputs = CASES[name]()
    assert f"# {algorithm}" in str(tailfuse.explain(model, *inputs, options={"rewrites": rewrites}))
    ratio, why = judge.run_case(CASES[name], partial(fused, rewrites=rewrites))
    assert ratio <= (0.5 if name.endswith(("ragged_tiles", "odd_sizes")) else 1), why
