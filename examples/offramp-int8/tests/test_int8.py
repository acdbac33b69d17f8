import pytest
import torch
from torch import nn

import offramp


@pytest.mark.parametrize("scheme", ["int8", "int8-symmetric"])
def test_a_classifier_is_one_partition(scheme):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    model, x = nn.Sequential(*layers, nn.Softmax(1)).eval(), torch.randn(4, 3, 8, 8)
    program = offramp.lower(
        model, (x,), backends=["int8"], quantize=scheme, calibration=[(x,)], simulate=True
    )
    assert [part.backend for part in program.plan.partitions] == ["host", "int8", "host"]
    torch.testing.assert_close(program(x), model(x), atol=0.01, rtol=0)
