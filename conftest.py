import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_torch():
    """No test's data depends on which tests ran before it."""
    torch.manual_seed(0)
