"""A mask that is too large to fold is computed in each call, once, by someone who can."""

import pytest
import torch
import torch.nn.functional as F

import offramp
from lowering_checks import as_module, assert_close, assert_refused, tolerance_of


def two_layers(x):
    for _ in range(2):
        x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
    return x


@pytest.mark.parametrize("backend", ["xnnpack", "qnn", "mps", "enn"])
def test_one_causal_mask_serves_all_layers(backend):
    x = torch.randn(1, 1, 1100, 4, generator=torch.Generator().manual_seed(0))
    plan = offramp.partition(as_module(two_layers), (x,), backends=[backend])
    *masks, layers = plan.partitions
    assert layers.backend == backend and not plan.refusals, plan
    # One comparison and one selection, unless the backend has attention itself.
    assert [(part.backend, len(part.nodes)) for part in masks] in ([], [("host", 2)]), plan
    if backend != "qnn":  # Its emulator would take minutes.
        program = plan.lower(simulate=True, verify=False, threads=1)
        assert_close(program(x), two_layers(x), tolerance_of(backend))


def test_constants_alone_must_have_a_dtype_that_the_backend_takes():
    def masked(x):
        return x * (torch.arange(1100)[:, None] > torch.arange(1100))

    assert_refused(masked, torch.randn(1100), reason="^dtype int64: the backend takes")
