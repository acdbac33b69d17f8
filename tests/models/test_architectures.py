"""Common architectures need no torch partition and at most three XNNPACK ones, and equal eager."""

import pytest
import torch

import offramp
from lowering_checks import assert_close, owners, reloaded
from tiny_architectures import ARCHITECTURES

QUICK = ("bert", "wav2vec2", "nn.MultiheadAttention", "nn.LSTM", "nn.GRU", "nn.cells")


@pytest.mark.filterwarnings("ignore:.*(nested tensors|oneDNN)")
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ARCHITECTURES],
)
def test_architecture(name):
    model, inputs = ARCHITECTURES[name]()
    program = offramp.lower(model, kwargs=inputs, backends=["xnnpack"], fallback=False, threads=1)
    assert 1 <= owners(program).count("xnnpack") <= 3, program.plan
    with torch.no_grad():
        expected = model(**inputs)
    assert_close(program(**inputs), expected)
    assert_close(reloaded(program, threads=1)(**inputs), expected)
