"""Resizes and adaptive pooling keep NaN and infinities where PyTorch has them."""

import logging
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from lowering_checks import as_module, assert_close, assert_lowers, assert_refused, lower_all
from offramp._compiler.importer.export import export
from offramp._compiler.importer.model import import_program
from offramp._compiler.importer.readers import view_of


def resize(mode, size=None, scale=None, corners=None):
    return partial(F.interpolate, size=size, scale_factor=scale, mode=mode, align_corners=corners)


CALLS = {
    "bicubic": ((1, 2, 20, 70), resize("bicubic", scale=2)),
    "bicubic, same height": ((1, 2, 9, 12), resize("bicubic", (9, 5))),
    "bicubic, corners": ((2, 1, 9, 101), resize("bicubic", (17, 157), corners=True)),
    "bilinear, odd scale": ((1, 2, 9, 150), resize("bilinear", scale=(1.1, 0.71))),
    "linear, odd scale": ((2, 2, 31), resize("linear", scale=1.7)),
    "trilinear": ((1, 2, 6, 7, 8), resize("trilinear", scale=(1, 2, 2))),
    "trilinear, corners": ((1, 1, 6, 7, 8), resize("trilinear", (11, 4, 15), corners=True)),
    "nearest, long": ((1, 2, 3, 401), resize("nearest", (4, 713))),
    "nearest, nearly double": ((1, 1, 3, 302), resize("nearest", scale=(2.03, 1.0))),
    "pool, short windows": ((1, 2, 9, 100), partial(F.adaptive_avg_pool2d, output_size=(4, 47))),
    "pool, long windows": ((1, 2, 1000), partial(F.adaptive_avg_pool1d, output_size=33)),
    "pool, larger": ((1, 2, 23), partial(F.adaptive_avg_pool1d, output_size=90)),
}


@pytest.mark.parametrize("name", CALLS)
def test_what_is_not_finite_stays_local(name):
    shape, function = CALLS[name]
    torch.manual_seed(0)
    x = torch.randn(shape)
    cells = x.view(-1)
    cells[0], cells[len(cells) // 3], cells[-2] = math.inf, math.nan, -math.inf
    assert function(x).isfinite().float().mean() > 0.5
    assert_lowers(function, x)


def test_a_long_axis_needs_no_square_matrix():
    assert_lowers(resize("nearest-exact", 40), torch.randn(1, 1, 300_000))


@pytest.mark.parametrize("backend", ["xnnpack", "enn"])
def test_nearest_follows_pytorch_where_its_ratio_falls_short(backend):
    # In float32, 41 times 1 / 41 is less than 1.
    x = torch.randn(1, 1, 2, 3)
    assert_lowers(resize("nearest", scale=(1.0, 41.0)), x, backend=backend)
    assert_lowers(resize("nearest", (2, 141)), x, backend=backend)


def test_the_batch_may_be_dynamic():
    function, shapes = resize("bicubic", scale=(1, 2)), {"args": ({0: Dim("batch")},)}
    program = assert_lowers(function, torch.randn(2, 2, 3, 70), dynamic_shapes=shapes)
    for batch in (1, 5):
        x = torch.randn(batch, 2, 3, 70)
        assert_close(program(x), function(x))


def test_a_rule_of_pytorch_that_fails_logs_nothing(monkeypatch):
    records, handler = [], logging.Handler(logging.WARNING)
    monkeypatch.setattr(handler, "emit", records.append)
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [handler])
    shapes = {"args": ({2: Dim("height")},)}
    x = torch.randn(1, 1, 6, 4)
    assert_refused(resize("bicubic", scale=2), x, dynamic_shapes=shapes, reason="fixed size")
    assert not records


@pytest.mark.parametrize(("size", "scale"), [((2, 141), None), (None, (1.0, 2.0))])
def test_a_dynamic_nearest_resize_is_a_view_only_at_a_fixed_ratio(size, scale):
    function, shapes = resize("nearest", size, scale), {"args": ({3: Dim("width", min=2)},)}
    program = lower_all(function, torch.randn(1, 1, 2, 5), backend="mps", dynamic_shapes=shapes)
    model = import_program(export(as_module(function), (torch.randn(1, 1, 2, 5),), None, shapes))
    assert (view_of(model.graph.nodes[-1]) is None) == (scale is None)
    for width in (3, 6, 47):
        x = torch.randn(1, 1, 2, width)
        assert_close(program(x), function(x), 0)
