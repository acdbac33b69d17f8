"""The shared cases, the reference models and a decoder, in one partition each."""

import pytest
import torch

import lowering_checks
import offramp
from cases import CASES

# The backend of each partition but `host`'s, for the cases that are not one OpenVINO partition.
PARTITIONS = {
    "linear_empty_batch": ["torch"],
    "multi_output_ops": ["torch", "openvino", "openvino"],
    "cond_with_weights": ["openvino"] * 3,
    "while_loop_trip_count": ["openvino"] * 4,
    "custom_op_between_linears": ["openvino", "torch", "openvino"],
    "spectrum_front_end": ["torch", "openvino"],
}


def engines(program):
    return [name for name in lowering_checks.owners(program) if name != "host"]


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    program = lowering_checks.run_case(name, ["openvino"])
    assert engines(program) == PARTITIONS.get(name, ["openvino"]), program.plan


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("mobilenet_v2", "resnet50", "convnext_tiny", "dinov2_small"),
        *("minilm", "whisper_tiny_enc", "distilgpt2", "smollm2"),
    ],
)
def test_reference_model(name):
    from benchmarks.reference_models import MODELS

    model, args = MODELS[name]()
    program = offramp.lower(model, args, backends=["openvino"])
    # An attention mask is prepared on the host, before the partition.
    assert lowering_checks.owners(program) in (["openvino"], ["host", "openvino"])
    with torch.no_grad():
        lowering_checks.assert_close(program(*args), model(*args))


@pytest.mark.parametrize(
    "scheme", [None, *(pytest.param(s, marks=pytest.mark.slow) for s in ("int8-dynamic", "int4"))]
)
def test_a_decoder_generates(scheme):
    import tiny_transformers as tiny

    model = tiny.tiny("llama", **tiny.GROUPED, num_hidden_layers=1, intermediate_size=64)
    lowered = tiny.lower(model, backends=["openvino"], max_length=32, quantize=scheme)
    assert engines(lowered.program) == ["openvino"] * len(lowered.program.methods)
    if scheme is None:
        tiny.assert_same_tokens(model, lowered, tiny.padded())
    else:
        inputs = tiny.padded(side=slice(0))
        expected = model(**inputs).logits
        error = (lowered(**inputs).logits - expected).norm() / expected.norm()
        assert 0 < error < (0.5 if scheme == "int4" else 0.06)
        assert lowered.generate(**inputs, max_new_tokens=4).shape == (3, 11)
