import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn

from lowering_checks import lower_all, owners
from quantization_checks import assert_quantizes

SCHEMES = ["int8", "int16"]


class Residual(nn.Sequential):
    def forward(self, x):
        return F.relu(x + super().forward(x))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_small_network(scheme):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 5, stride=2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        Residual(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ReLU6(), nn.Conv2d(8, 8, 1)),
        nn.ZeroPad2d((1, 1, 0, 1)),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.Flatten(),
        nn.Linear(8 * 3 * 4, 16),
    )
    assert_quantizes(model, torch.randn(2, 3, 21, 21), scheme=scheme, backend="qnn")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_convolutions_that_need_a_workaround(scheme):
    model = nn.Sequential(
        nn.Conv2d(6, 6, (1, 3), padding=2),
        nn.Hardtanh(0.1, 2),
        nn.Conv2d(6, 6, 3, stride=3, groups=6),
        nn.Conv2d(6, 8, 2, stride=2, dilation=2, groups=2),
    )
    assert_quantizes(model, torch.randn(1, 6, 14, 16), scheme=scheme, backend="qnn")


def rounded(x, scale):
    ops, qparams = torch.ops.quantized_decomposed, (scale, -20, -128, 127, torch.int8)
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *qparams), *qparams)


def test_no_rounding_is_dropped():
    def roundings(x):
        y = rounded(x, 0.05)
        return (
            y,
            rounded(x.T, 0.06).T,
            rounded(y, 0.01),
            rounded(y.T, 0.01),
            rounded(y.tanh(), 0.01),
        )

    x = (torch.arange(-12.0, 12).reshape(4, 6) * 6 + 0.4) * 0.05
    program = lower_all(roundings, x, backend="qnn")
    assert owners(program) == ["qnn"]
    torch.testing.assert_close(program(x), roundings(x), rtol=0, atol=4e-3)


def test_sixteen_bit_activations_are_closer():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 8)), torch.randn(2, 9, 32)
    programs = [assert_quantizes(model, x, scheme=scheme, backend="qnn") for scheme in SCHEMES]
    coarse, fine = ((program(x) - model(x)).norm() for program in programs)
    assert fine < coarse / 1.5
