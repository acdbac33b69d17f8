"""The places where OpenVINO's own operations differ from PyTorch's, and the conformance kit."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

import lowering_checks
import offramp
from lowering_checks import assert_close
from offramp.testing import conform

NAN, INF = math.nan, math.inf


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def lowers(function, *args, **options):
    return lowering_checks.assert_lowers(function, *args, backend="openvino", **options)


def lossy(x):
    """Each of these loses NaN or an infinity in OpenVINO."""
    pooled = F.max_pool2d(x, 2), x.amax(-1), x.amin(-1), x.softmax(-1), x.log_softmax(2)
    clamped = x.relu(), F.relu6(x), F.hardsigmoid(x), x.clamp(max=1), x.maximum(x.flip(-1))
    return *pooled, *clamped, x.exp(), x.minimum(x.flip(-1)), x > 0, x >= 0, x.bool(), x.sign()


def test_special_values_in_an_input():
    x = randn(1, 2, 4, 4)
    program = lowers(lossy, x)
    for special in (NAN, INF, -INF):
        odd = x.clone()
        odd[0, 0, :2], odd[0, 1, 3, 1] = special, special
        assert_close(program(odd), lossy(odd))
    assert_close(program(x), lossy(x))


@pytest.mark.parametrize(
    "source",
    [
        torch.log,
        lambda x: (y := (x * 1e8).square().square().square()) - y.flip(-1),
        lambda x: x * torch.tensor([1, NAN, 1, -INF]),
    ],
    ids=["domain", "overflow", "constant"],
)
def test_special_values_that_arise_inside(source):
    lowers(lambda x: lossy(source(x)), randn(1, 2, 4, 4))


@pytest.mark.parametrize("layer", [lambda: nn.Conv2d(4, 4, 1), lambda: nn.Linear(4, 4)])
def test_a_deep_chain_that_overflows_in_a_later_call(layer):
    layers = [layer() for _ in range(12)]
    for each in layers:
        nn.init.normal_(each.weight, std=1e4)
        nn.init.zeros_(each.bias)
    model = nn.Sequential(*(m for each in layers for m in (each, nn.LeakyReLU(0.5), nn.Identity())))
    model[-2], model[-5], x = nn.ReLU(), nn.MaxPool2d(1), randn(2, 4, 4, 4)
    program = lowers(model, x * 0)
    assert model(x).isnan().any()
    assert torch.equal(program(x).isnan(), model(x).isnan())
    assert_close(program(x * 1e-25), model(x * 1e-25))


def test_constants_that_overflow():
    def function(x):
        y = x * 1e8 * 1e8 * 1e8 / 1e-8 * 1e8
        return lossy(y - y.flip(-1))

    lowers(function, randn(1, 2, 4, 4).abs() + 1)


def test_relu_stays_fused_until_a_nan_arrives():
    model, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU()).eval(), randn(1, 8, 6, 6)
    program = lowers(model, x)
    kinds = {op.type.split()[0] for op in program.profile(x).operators}
    assert "Convolution" in kinds and kinds <= {"Convolution", "Reorder"}
    x[0, 0, 0, 0] = NAN
    assert_close(program(x), model(x))


def test_functions_keep_their_relative_accuracy():
    x = torch.tensor([0, -0.0, 1e-20, 1e-6, -1e-4, 0.09, 0.5, -0.9, 20, -80, 88.5])
    functions = [torch.erf, torch.exp, torch.expm1, torch.log1p, torch.neg, torch.sigmoid]
    program = lowers(lambda x: [f(x) for f in functions], x)
    for result, function in zip(program(x), functions, strict=True):
        torch.testing.assert_close(result, function(x), rtol=2e-5, atol=0, equal_nan=True)
    assert torch.equal(program(x)[4].signbit(), (-x).signbit())


def test_division_is_exact():
    x = torch.arange(1, 200.0) * 41
    program = lowers(lambda x, y: ((x / 41).floor(), (x / y).floor()), x, torch.full_like(x, 41))
    assert all(torch.equal(result, x / 41) for result in program(x, torch.full_like(x, 41)))


@pytest.mark.parametrize("layer", [lambda: nn.Conv1d(4, 4, 1), lambda: nn.Linear(4, 4)])
def test_a_constant_on_the_left_of_a_layer(layer):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(layer() for _ in range(5))
            self.c = nn.Parameter(torch.rand(4, 1) + 1)

        def forward(self, x):
            a, b, c, d, e = (each(x) for each in self.layers)
            return 1 / a, self.c / b, self.c.T / c, self.c - d, 1 - e

    lowers(Net(), randn(2, 4, 4))


@pytest.mark.parametrize("padding", [0, 2])
def test_a_strided_pointwise_convolution_after_another(padding):
    model = nn.Sequential(nn.Conv2d(4, 3, 1), nn.Conv2d(3, 5, 1, 2, padding))
    lowers(model, randn(2, 4, 7, 6))


def test_sums_with_constants_are_not_regrouped():
    def function(time, x):
        return (time - 1.7e9) * 0.37, (x + 2.0**23).T - 2.0**23

    lowers(function, torch.rand(8) * 5000 + 1.7e9, torch.tensor([[0.3, 4.6], [NAN, -INF]]))


def test_a_product_over_no_terms_is_zero():
    depth = Dim("depth", min=0)
    shapes = [({1: depth}, {0: depth})]
    program = lowers(lambda a, b: a @ b + 1, randn(3, 5), randn(5, 4), dynamic_shapes=shapes)
    for n in (0, 7):
        a, b = randn(3, n), randn(n, 4)
        assert_close(program(a, b), a @ b + 1)


def test_a_flat_image_with_one_odd_corner():
    x = torch.full((1, 1, 256, 256), 254.9)
    x[0, 0, 0, 0] = 0
    program = lowers(lambda x: F.group_norm(x, 1), x)
    assert_close(program(x)[..., 1:], F.group_norm(x.double(), 1).float()[..., 1:], 1e-3)


def test_constants_after_a_reduction():
    scale = randn(5)
    lowers(lambda x: (x.sum(1) / 3, x.mean(2).relu() * scale, scale - x.amax(2)), randn(5, 5, 5))


def test_a_norm_whose_squares_overflow_gives_nan():
    lowers(lambda x: F.layer_norm(x, (8,)), randn(2, 8) * torch.tensor([[1], [1e25]]))


def test_a_deep_product_is_summed_in_stages():
    a, b = torch.full((2, 100_000), 0.7), torch.full((100_000, 2), 0.3)
    program = offramp.lower(lowering_checks.as_module(torch.mm), (a, b), backends=["openvino"])
    assert lowering_checks.owners(program) == ["openvino"]
    assert_close(program(a, b), torch.full((2, 2), 21_000.0))


def test_a_gather_from_a_slice():
    lowers(lambda x, index: x[:2].gather(1, index), randn(5, 5), torch.tensor([[4, 0], [1, 1]]))


def test_an_average_pool_does_not_count_its_overhang():
    lowers(lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), randn(1, 2, 6, 6))


@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_row_gives_zeros(additive):
    mask = torch.ones(4, 4, dtype=torch.bool).tril(-1)
    mask = torch.where(mask, 0, -INF) if additive else mask
    lowers(F.scaled_dot_product_attention, *randn(3, 1, 2, 4, 8), mask)


@pytest.mark.parametrize(
    "tail",
    [
        lambda y, x: (z := y + x.relu(), z.sum(1)),
        lambda y, x: (y, y * x.tanh()),
        lambda y, x: y.transpose(1, 2) * x.transpose(1, 2).tanh(),
        lambda y, x: (y.relu().log().relu(), y.cumsum(1)),
    ],
)
@pytest.mark.parametrize("mask", [None, torch.full((4, 4), -INF).triu(1)])
def test_elementwise_ops_after_attention_do_not_crash_the_compiler(tail, mask):
    def function(q, k, v, mask):
        return tail(F.scaled_dot_product_attention(q, k, v, mask), q)

    lowers(function, *randn(3, 1, 2, 4, 8), mask)


def test_nan_passes_barriers_with_a_dynamic_size():
    def function(x):
        return 2 / (x.abs() + 1), x.amin(2, True).cumsum(2), 1 - x.sum(1), (x + 1) * 3

    x = randn(2, 4, 4)
    x[0, 0, 0] = NAN
    lowers(function, x, dynamic_shapes=[({0: Dim("batch")},)])


def test_a_slice_of_a_slice_is_one_copy():
    def function(cache, x):
        window = cache[:, : x.shape[0]]
        return window[1:3] @ x.T, window[2:5, :, 1:][1:].flip(1).sum(2)

    args, shapes = (randn(6, 16, 4), randn(5, 4)), [(None, {0: Dim("n", max=15)})]
    lowers(function, *args, dynamic_shapes=shapes)
    program = lowers(lambda c, x: c[:, : x.shape[0]][1:3] @ x.T, *args, dynamic_shapes=shapes)
    assert sum("Slice" in op.type for op in program.profile(*args).operators) == 1


def test_long_sums_and_constant_rows():
    def function(x):
        return x.mean(), x.sum(0), F.layer_norm(x.T[:, :4096], (4096,)) + 1

    x = torch.full((100_000, 2), 254.9)
    shapes = ({0: Dim("n", min=5000)},)
    assert_close(lowers(function, x)(x), tuple(t.float() for t in function(x.double())), 1e-5)
    program = lowers(torch.mean, x[:6000], dynamic_shapes=[shapes])
    assert_close(program(x), x.double().mean().float(), 1e-5)


@pytest.mark.parametrize(
    ("function", "x", "reason"),
    [
        (lambda x: x + 1, torch.tensor([2**40, 2**31 - 1]), "32 bits"),
        (lambda x: x // 2, torch.tensor([-7, 7]), "32 bits"),
        (lambda x: x + 1e-12, torch.ones(2, dtype=torch.float64), "float64"),
        (lambda x: x.fmod(0.3), torch.tensor([1e5, 1e10]), "no exact fmod"),
    ],
)
def test_what_it_would_round_runs_elsewhere(function, x, reason):
    program = lowering_checks.assert_refused(function, x, reason=reason, backend="openvino")
    assert torch.equal(program(x), function(x))


@pytest.mark.parametrize("index", [5, -1, 2**32 + 1])
def test_an_index_out_of_range_is_an_error(index):
    table = nn.Embedding(5, 3)
    program = lowers(table, torch.tensor([0, 4]))
    with pytest.raises(offramp.InputError, match="out of range"):
        program(torch.tensor([0, index]))


@pytest.mark.slow
@pytest.mark.parametrize("operators", ["view.*", "scenario.*", "quantized.*"])
def test_conformance(operators):
    conform("openvino", [operators]).assert_ok()
