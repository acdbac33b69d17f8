"""Compiled models as delegates of ExecuTorch's EnnBackend, with a stand-in for the compiler."""

import pytest
import torch
from torch import nn, randn

import offramp
import pte_files
from lowering_checks import owners

pytestmark = pytest.mark.slow


def test_the_payload_is_the_compiled_model(sdk, tmp_path):
    model, args, path = nn.Linear(4, 3).eval(), (randn(2, 4),), tmp_path / "model.pte"
    offramp.to_pte(model, args, path=path, backends=["enn"])
    (native,) = offramp.lower(model, args, backends=["enn"]).export_native(tmp_path / "native")
    (delegate,), (payload,) = pte_files.delegates(path)
    assert (delegate.id, payload) == ("EnnBackend", native.read_bytes())
    (spec,) = delegate.compile_specs
    assert spec.key == "enn_compile_options"
    assert spec.value.hex() == "100000004545544f000006000800040006000000e3260000"


def test_indices_are_left_to_a_kernel_that_checks_them(sdk, tmp_path):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3)).eval()
    plan = offramp.to_pte(model, (torch.tensor([1, 4]),), path=tmp_path / "m.pte", backends=["enn"])
    assert owners(plan) == ["host", "enn"]


def test_without_the_sdk_nothing_is_written(tmp_path):
    with pytest.raises(offramp.OfframpError, match="EXYNOS_AI_LITECORE_ROOT"):
        offramp.to_pte(nn.ReLU().eval(), (randn(3),), path=tmp_path / "m.pte", backends=["enn"])
    assert not list(tmp_path.iterdir())
