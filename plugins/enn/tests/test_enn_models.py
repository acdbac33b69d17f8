"""Whole models, in the simulator."""

import pytest
import torch

import lowering_checks
import offramp
from cases import CASES

# The backend of each partition, for the cases that are not one ENN partition.
PARTITIONS = {
    "conv3d_batchnorm": ["torch", "enn"],
    "linear_empty_batch": ["torch", "host"],
    "int_and_bool_promotion": ["host", "enn"],
    "attention_fully_masked_row": ["host", "enn"],
    "constant_shared_by_partitions": ["enn", "host", "enn"],
    "multi_output_ops": ["torch", "enn", "host", "enn"],
    "diamond_around_fallback": ["enn", "host", "enn"],
    "dynamic_batch_reshape": ["torch", "host", "torch"],
    "dynamic_without_upper_bound": ["torch"],
    "cond_with_weights": ["enn", "host", "enn", "enn"],
    "while_loop_trip_count": ["enn", "enn", "host", "enn", "enn"],
    "custom_op_between_linears": ["enn", "torch", "enn"],
    "spectrum_front_end": ["torch", "enn"],
}


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    program = lowering_checks.run_case(name, ["enn"])
    assert lowering_checks.owners(program) == PARTITIONS.get(name, ["enn"]), program.plan


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet_v2", "resnet50", "convnext_tiny", "minilm"])
def test_reference_model_is_one_partition(name):
    from benchmarks.reference_models import MODELS

    model, args = MODELS[name]()
    program = offramp.lower(model, args, backends=["enn"], fallback=False, simulate=True)
    assert [partition.backend for partition in program.plan.partitions].count("enn") == 1
    with torch.no_grad():
        lowering_checks.assert_close(program(*args), model(*args))
