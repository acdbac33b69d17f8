"""The shared cases, and the reference models in one partition each."""

import pytest
import torch

import lowering_checks
import offramp
from cases import CASES

# The backend of each partition, for the cases that are not one MPS partition.
PARTITIONS = {
    "linear_empty_batch": ["torch", "host"],
    "int_and_bool_promotion": ["host", "mps"],
    "cond_with_weights": ["mps"] * 3,
    "while_loop_trip_count": ["mps"] * 4,
    "custom_op_between_linears": ["mps", "torch", "mps"],
    "spectrum_front_end": ["torch", "mps"],
}


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    program = lowering_checks.run_case(name, ["mps"])
    assert lowering_checks.owners(program) == PARTITIONS.get(name, ["mps"]), program.plan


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
    program = offramp.lower(model, args, backends=["mps"], simulate=True)
    # An attention mask is prepared on the host, before the partition.
    assert lowering_checks.owners(program) in (["mps"], ["host", "mps"])
    assert not program.plan.refusals
    with torch.no_grad():
        lowering_checks.assert_close(program(*args), model(*args))
