"""The kit excuses half precision on this backend, and still sees the faults of its library."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn

from offramp.testing import assert_conforms
from offramp_qnn.probes import probes
from offramp_qnn.runtime import QnnRuntime
from offramp_qnn.visitors.tensor import Tensor


def test_a_singular_product_is_excused_only_if_the_product_is_right(monkeypatch):
    def inverse(x, weight, y):
        return torch.linalg.pinv(F.conv2d(x, weight) @ y.mT)

    args = torch.randn(1, 1, 50, 1), nn.Parameter(torch.ones(1, 1, 1, 1)), torch.randn(1, 1, 3, 1)
    assert assert_conforms("qnn", inverse, *args).leniency == "rounded before a steep step"
    monkeypatch.setattr(Tensor, "unfused", lambda x: x)
    with pytest.raises(AssertionError, match="wrong"):
        assert_conforms("qnn", inverse, *args)


def test_a_fault_that_does_not_recur_is_not_put_down_to_a_steep_step(monkeypatch):
    real_run, factors = QnnRuntime.run, iter([2])

    def run(*args):
        return [result * next(factors, 1) for result in real_run(*args)]

    monkeypatch.setattr(QnnRuntime, "run", run)
    with pytest.raises(AssertionError, match="wrong"):
        assert_conforms("qnn", lambda x: torch.special.i0(x * 3), torch.rand(9))


def test_a_half_may_round_either_way_but_no_other_number(monkeypatch):
    def quantize(x):
        return torch.ops.quantized_decomposed.quantize_per_tensor(x, 1.0, 0, -128, 127, torch.int8)

    assert assert_conforms("qnn", quantize, torch.tensor([0.5, 2.5])).leniency == "ill-conditioned"
    real_run = QnnRuntime.run
    monkeypatch.setattr(QnnRuntime, "run", lambda *args: [y + 1 for y in real_run(*args)])
    with pytest.raises(AssertionError, match="wrong"):
        assert_conforms("qnn", quantize, torch.tensor([0.2, 2.7]))


def test_the_probes_run_on_the_npu_and_notice_a_missing_workaround(monkeypatch):
    torch.manual_seed(0)
    calls = probes(torch)
    for name, call in calls.items():
        assert assert_conforms("qnn", *call).outcome == "delegated", name
    monkeypatch.setattr(Tensor, "unfused", lambda x: x)
    with pytest.raises(AssertionError, match="wrong"):
        assert_conforms("qnn", *calls["pad_before_a_pool"])
