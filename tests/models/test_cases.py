"""The faults that users have met with other backends, with and without a vendor's plugin."""

import pytest

from cases import CASES
from lowering_checks import owners, run_case

# Every other case is one XNNPACK partition.
ON_XNNPACK = {
    "linear_empty_batch": "torch host",
    "rank_seven": "host",
    "int_and_bool_promotion": "host xnnpack",
    "attention_fully_masked_row": "host xnnpack",
    "tied_weights": "host xnnpack",
    "multi_output_ops": "torch xnnpack host xnnpack",
    "cond_with_weights": "xnnpack xnnpack xnnpack",
    "while_loop_trip_count": "xnnpack xnnpack xnnpack xnnpack",
    "custom_op_between_linears": "xnnpack torch xnnpack",
    "spectrum_front_end": "torch xnnpack",
}
# Without a vendor, these need no torch. Every other case has a layer that only PyTorch runs.
ON_HOST = {
    *("permute_two_consumers", "zero_dim_inputs", "reduce_to_scalar", "rank_seven"),
    *("int_and_bool_promotion", "relu_after_each_binary_op", "duplicate_outputs"),
    *("passthrough_and_constant_outputs", "same_tensor_twice", "constant_shared_by_partitions"),
    *("nested_inputs_and_outputs", "buffer_with_initial_value", "input_mutated_and_returned"),
    "while_loop_trip_count",
}


@pytest.mark.parametrize("name", CASES)
def test_case_on_xnnpack(name):
    program = run_case(name, ["xnnpack"])
    assert owners(program) == ON_XNNPACK.get(name, "xnnpack").split(), program.plan


@pytest.mark.parametrize("name", CASES)
def test_case_without_a_vendor(name):
    program = run_case(name, [])
    assert (set(owners(program)) == {"host"}) == (name in ON_HOST), program.plan
