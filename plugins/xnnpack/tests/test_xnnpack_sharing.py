"""The methods and size variants of a program pack each weight once."""

import gc
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import offramp
from lowering_checks import assert_close, owners
from offramp import Example
from offramp_xnnpack.runtime.packing import WeightsCache

WIDTH = 384


class TwoMethods(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Linear(WIDTH, WIDTH)

    def prefill(self, x):
        return self.shared(x).relu()

    def decode(self, x):
        return self.shared(x) + x


@pytest.mark.parametrize(
    ("dtype", "fp16", "quantize", "bytes_per_weight"),
    [
        (torch.float32, False, None, 4),
        (torch.float32, True, None, 2),
        (torch.bfloat16, False, None, 4),
        (torch.float32, False, "int8-dynamic", 1),
        (torch.float32, False, "int4", 0.6),
    ],
)
@torch.no_grad()
def test_a_weight_is_packed_once(dtype, fp16, quantize, bytes_per_weight, tmp_path, monkeypatch):
    torch.manual_seed(0)
    model = TwoMethods().eval().to(dtype)

    def rows(count):
        return randn(count, WIDTH, dtype=dtype)

    methods = {
        "prefill": Example((rows(3),), dynamic_shapes=({0: Dim("rows", max=9)},)),
        "decode": Example((rows(1),)),
    }
    options = {"backends": [offramp.backend("xnnpack", fp16=fp16)], "quantize": quantize}
    offramp.lower(model, methods=methods, sizes={"rows": [4, 8]}, **options).save(tmp_path / "m")
    monkeypatch.setattr("offramp._format.container.MAPPED_FROM", 0)  # As for a large file.
    program = offramp.load(tmp_path / "m")
    assert "xnnpack" in owners(program)

    packed, reserve = [], WeightsCache._reserve
    monkeypatch.setattr(WeightsCache, "_reserve", lambda *a: packed.append(a[2]) or reserve(*a))
    tracemalloc.start()
    try:
        for name, count in ("decode", 1), *(("prefill", count) for count in (3, 4, 7, 8)):
            x = rows(count)
            assert_close(program.methods[name](x), getattr(model, name)(x), 0.2)
        gc.collect()
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        held = sum(
            trace.size for trace in tracemalloc.take_snapshot().filter_traces([arrays]).traces
        )
    finally:
        tracemalloc.stop()
    one_copy = bytes_per_weight * WIDTH**2
    assert len([size for size in packed if size > one_copy / 2]) == 1
    # The rest is the buffers of five calls, and for int4 the scales of four partitions.
    assert held < 1.1 * one_copy + (160 << 10)
