import importlib.util

import pytest
import torch

from offramp import OfframpError

HAS_EXECUTORCH = importlib.util.find_spec("executorch") is not None
NEEDS_EXECUTORCH = "needs executorch"


@pytest.fixture(autouse=True)
def seeded_torch():
    """No test's data depends on which tests ran before it."""
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    """ExecuTorch lags behind the newest torch, so the suite must also run without it."""
    for item in items:
        if not HAS_EXECUTORCH and "pte" in item.path.stem.split("_"):
            item.add_marker(pytest.mark.skip(reason=NEEDS_EXECUTORCH))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skip any other test at the point where it needs ExecuTorch, if that is not installed."""
    try:
        return (yield)
    except (FileNotFoundError, ModuleNotFoundError, OfframpError) as error:
        # Its wheel also installs the FlatBuffers compiler.
        messages = "No module named 'executorch'", "needs the executorch package", "bin/flatc'"
        if not HAS_EXECUTORCH and any(message in str(error) for message in messages):
            pytest.skip(NEEDS_EXECUTORCH)
        raise
