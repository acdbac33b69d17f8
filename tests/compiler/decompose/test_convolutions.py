"""The rules for convolutions, on backends that have only 2-D ones or no output padding."""

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

from lowering_checks import assert_close, assert_lowers, owners


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(2, 2, 3), (1, 2)),
        (lambda: nn.Conv1d(2, 2, 3), (2,)),
        (lambda: nn.Conv1d(2, 2, 4, padding="same"), (1, 2)),
        (lambda: nn.ConvTranspose1d(2, 2, 3, padding=2), (1, 2)),
        (lambda: nn.Sequential(nn.Conv1d(2, 2, 2), nn.Conv1d(2, 2, 2, 2, groups=2)), (3, 2)),
    ],
)
def test_1d_with_a_dynamic_length(make, shape):
    model, shapes = make(), ({len(shape): Dim.AUTO},)
    program = assert_lowers(model, randn(*shape, 20), backend="mps", dynamic_shapes=shapes)
    assert owners(program) == ["mps"]
    for length in (6, 33):
        x = randn(*shape, length)
        assert_close(program(x), model(x))


@pytest.mark.parametrize("groups", [1, 2])
def test_a_crop_that_reaches_into_the_output_padding(groups):
    model = nn.ConvTranspose2d(2, 2, 1, stride=5, padding=2, output_padding=4, groups=groups)
    assert owners(assert_lowers(model, randn(1, 2, 1, 1), backend="enn")) == ["enn"]
