"""`relative_error` measures tensors, arrays and numbers alike."""

import math

import numpy as np
import pytest
import torch

from offramp._compiler.compare import relative_error


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64]
)
def test_tensors_are_compared_by_value(dtype):
    actual, expected = (torch.tensor(x).to(dtype) for x in ([-1.5, 4.0], [-1.0, 4.0]))
    assert relative_error(actual, expected) == 0.125


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        (np.float32([3, 4]), torch.tensor([2.0, 4.0], requires_grad=True), 0.25),
        (3.0, 2.0, 0.5),
        (math.nan, math.nan, 0),
        (2, 2, 0),
        (3, 2, math.inf),
        (True, 1, math.inf),
        (None, 1.0, math.inf),
        (torch.ones(2, dtype=torch.bfloat16), torch.ones(2, dtype=torch.float64), math.inf),
        (torch.ones(1, 2), torch.ones(2), math.inf),
    ],
)
def test_arrays_numbers_and_mismatched_types(actual, expected, error):
    assert relative_error(actual, expected) == error
