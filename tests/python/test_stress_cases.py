"""Models that reproduce faults known from other engines."""

import pytest
from helpers import fused, shared_module

cases = shared_module("cases", "cases")
judge = shared_module("cases", "judge")


@pytest.mark.parametrize("name", cases.CASES)
def test_case(name):
    ratio, why = judge.run_case(cases.CASES[name], fused)
    assert ratio <= 1, why
