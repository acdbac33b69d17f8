"""The faults that users have met with other backends, with and without a vendor's plugin."""

import pytest

from cases import CASES
from lowering_checks import run_case


@pytest.mark.parametrize("backends", [["xnnpack"], []], ids=["xnnpack", "core"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, backends):
    run_case(name, backends)
