"""Checks for quantized programs, which the tests of every plugin share."""

import numpy as np
import torch

import offramp
from lowering_checks import as_module, configured, reloaded
from offramp._compiler.reference import evaluate


def relative_l2(actual, expected):
    actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def ran_in_float(program):
    return [refusal for refusal in program.plan.refusals if "ran in float" in refusal.reason]


def assert_quantizes(function, *args, scheme, backend="xnnpack", within=0.05):
    """Every group runs on integers, like the graph's own simulation, and near the float model."""
    module = as_module(function)
    plan = offramp.partition(module, args, backends=[backend], quantize=scheme, calibration=[args])
    program = reloaded(plan.lower(simulate=True, verify=False), simulate=True, threads=1)
    assert program.plan.quantization.layers and not ran_in_float(program), program.plan
    owners = {partition.backend for partition in program.plan.partitions}
    assert owners - {"host"} == {configured(backend).name}, program.plan
    actual = program(*args)
    (simulated,) = evaluate(plan._planned[0].variants[0].model.graph, args, {})
    assert relative_l2(actual, simulated) < 0.02
    with torch.no_grad():
        assert relative_l2(actual, module(*args)) < within
    return program
