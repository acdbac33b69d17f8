"""Weights of 8 and 4 bits, and graphs that were quantized elsewhere."""

import pytest
import torch
from torch import nn, randn, tensor

import lowering_checks
import offramp
from quantization_checks import assert_quantizes

QUANTIZED = torch.ops.quantized_decomposed


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize(("scheme", "within"), [("int8", 0.02), ("int4", 0.15)])
def test_layers(scheme, within, fp16):
    convolutions = nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=32)
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(128, 64))
    backend = offramp.backend("mps", fp16=fp16)
    assert_quantizes(model, randn(2, 16, 6, 6), scheme=scheme, backend=backend, within=within)


@pytest.mark.parametrize(
    ("scheme", "tied", "within", "share"), [("int8", True, 0.02, 0.3), ("int4", False, 0.15, 0.2)]
)
def test_an_embedding_is_small_and_stored_once(scheme, tied, within, share, tmp_path):
    model = nn.Sequential(nn.Embedding(1024, 128), nn.Tanh())
    if tied:
        model.append(nn.Linear(128, 1024, bias=False))
        model[2].weight = model[0].weight
    tokens = tensor([[0, 7, 1023]])
    program = assert_quantizes(model, tokens, scheme=scheme, backend="mps", within=within)
    assert lowering_checks.owners(program) == ["mps"]
    program.save(tmp_path / "small.offramp")
    assert (tmp_path / "small.offramp").stat().st_size < share * model[0].weight.nbytes
    with pytest.raises(offramp.OfframpError, match="out of range"):
        program(tokens + 1)


def test_quantized_activations_are_rounded_in_the_graph_around_a_float_layer():
    import torch.ao.quantization.fx._decomposed

    weight = torch.randint(-127, 128, (3, 8), dtype=torch.int8)

    def rounded(x, *how):
        return QUANTIZED.dequantize_per_tensor(QUANTIZED.quantize_per_tensor(x, *how), *how)

    def layer(x):
        real = QUANTIZED.dequantize_per_tensor(weight, 0.01, 3, -128, 127, torch.int8)
        y = nn.functional.linear(rounded(x, 0.01, 120, 0, 255, torch.uint8), real)
        return rounded(y, 0.05, -4, -100, 100, torch.int8)

    program = lowering_checks.assert_refused(
        layer, randn(4, 8), backend="mps", reason="ran in float"
    )
    assert lowering_checks.owners(program) == ["mps"]
