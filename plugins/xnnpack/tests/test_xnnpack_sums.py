"""Long sums are as accurate as eager's, at fixed and dynamic sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randn
from torch.export import Dim

import offramp
from cases import net
from lowering_checks import as_module, assert_close, owners


def lowered(function, *args, dynamic=()):
    """`dynamic` has the dynamic axes of each argument."""
    shapes = torch.export.ShapesCollection()
    for x, axes in zip(args, dynamic, strict=False):
        shapes[x] = dict.fromkeys(axes, Dim.DYNAMIC)
    options = {"dynamic_shapes": shapes} if dynamic else {}
    program = offramp.lower(as_module(function), args, backends=["xnnpack"], threads=1, **options)
    assert owners(program)[-1:] == ["xnnpack"] and not program.plan.refusals, program.plan
    return program


def assert_exact(program, function, *args, tolerance=5e-6):
    """Against float64, since eager has errors of its own."""
    expected = function(*(x.double() for x in args))
    assert_close(list(program(*args)), [x.float() for x in expected], tolerance)


def test_more_ones_than_float32_can_count():
    program = lowered(lambda x: (x.mean(0), x.sum(0)), randn(5, 2), dynamic=[[0]])
    mean, total = program(torch.ones(1, 2).expand(17_000_000, 2))
    assert mean.tolist() == [1, 1]
    assert total.tolist() == [17_000_000] * 2


def reductions(x):
    axes = [0, 1, 2, (0, 1), (0, 2), (1, 2), (0, 1, 2)]
    sums = [f(x, axis) for f in (torch.sum, torch.mean) for axis in axes]
    return [*sums, x.square().mean(1, True), x.square().sum(), x.logsumexp(1), x.norm(dim=0)]


def test_reductions_over_any_axes():
    program = lowered(reductions, rand(2, 3, 4), dynamic=[[0, 1, 2]])
    for shape in [(100_003, 2, 2), (2, 65_536, 3), (2, 2, 100_003), (300, 301, 2)]:
        assert_exact(program, reductions, torch.full(shape, 0.1))
    x = rand(3, 4099, 5)
    assert_exact(lowered(reductions, x), reductions, x)


def test_softmax_and_variance():
    def forward(x):
        return x.softmax(0), x.t().softmax(1), x.log_softmax(0), x.var(0), x.std()

    x = torch.full((500_001, 2), 0.1)
    x[0] = 1
    assert_exact(lowered(forward, rand(4, 2), dynamic=[[0]]), forward, x, tolerance=1e-5)


def test_dot_products():
    def forward(a, b):
        batched = a.view(2, 1, -1) @ b.t().unsqueeze(2)
        return a[0] @ b[:, 0], a @ b, a @ a.t(), F.linear(a[0], a, b[0]), batched

    program = lowered(forward, rand(2, 5), rand(5, 2), dynamic=[[1], [0]])
    assert_exact(program, forward, torch.full((2, 300_007), 0.1), torch.ones(300_007, 2))
    assert_exact(program, forward, rand(2, 8192), rand(8192, 2))


def test_a_deep_linear_layer():
    module, x = nn.Sequential(nn.Linear(100_001, 3), nn.ReLU()), torch.full((2, 100_001), 0.1)
    nn.init.ones_(module[0].weight)
    assert_close(lowered(module, x)(x), module.double()(x.double()).float(), 5e-6)


def test_average_pooling():
    def forward(x):
        pools = F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, 2), F.avg_pool2d(x, (600, 30))
        return *pools, F.adaptive_avg_pool1d(x.flatten(2), 3)

    x = torch.full((1, 2, 600, 600), 0.1)
    x[..., :300] = 0.7
    assert_exact(lowered(forward, x), forward, x)


@pytest.mark.parametrize("dynamic", [(), [[2, 3]]], ids=["fixed", "dynamic"])
def test_norms_of_flat_images_and_of_a_page(dynamic):
    def forward(x):
        rows = x.flatten(2).unsqueeze(3).expand(-1, -1, -1, 5)[:, :, :9]
        return F.instance_norm(x), F.group_norm(x, 1), F.layer_norm(rows, (5,))

    shape = 1, 2, 509, 512
    program = lowered(forward, randn(1, 2, 8, 9) if dynamic else randn(shape), dynamic=dynamic)
    for level in (0.1, 255.0, 1000.1):
        assert not any(result.any() for result in program(torch.full(shape, level)))
    assert_exact(program, forward, (rand(shape) > 0.05) * 255.0, tolerance=1e-5)


def test_layer_norm_of_a_long_row_with_an_offset():
    module = net(lambda _, x: (F.layer_norm(x, (4096,)), F.rms_norm(x, (4096,), eps=1e-6)))
    x = torch.stack([torch.full((4096,), 1000.1), randn(4096) + 1e4])
    assert_exact(lowered(module, x), module, x)
