"""Every visitor against eager PyTorch: on MPSGraph on a Mac, and on the simulator elsewhere."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor

import lowering_checks

assert_lowers = functools.partial(lowering_checks.assert_lowers, backend="mps")
assert_refused = functools.partial(lowering_checks.assert_refused, backend="mps")
NAN, INF = math.nan, math.inf


def test_functions_of_one_element():
    names = """abs neg sign reciprocal square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos
        tan asin acos atan sinh cosh tanh asinh acosh atanh erf floor ceil trunc round sigmoid
        isnan isinf logical_not relu""".split()  # noqa: SIM905
    functions = [getattr(torch, name) for name in names]
    functions += [F.silu, F.gelu, F.hardswish, F.hardsigmoid, F.relu6, F.elu]
    functions += [
        lambda x: F.leaky_relu(x, 2.5),
        lambda x: x.clamp(1, -1),
        lambda x: x.clamp(max=1),
    ]
    x = tensor([-3.5, -1.5, -0.7, -0.0, 0.2, 0.5, 1.0, 2.5, 4.0, NAN])
    assert_lowers(lambda x: [function(x) for function in functions], x)


def test_expm1_and_log1p_keep_small_and_infinite_arguments():
    def both(x, y):
        return x.expm1(), x.log1p(), y.expm1(), y.log1p()

    assert_lowers(both, tensor([1e-9, -3e-7, 2e-6]), tensor([-INF, -200.0, -1.0, INF]))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8])
def test_integers(dtype):
    def functions(a, b):
        unary = a.abs(), -a, a.sign(), ~a, a.floor(), a.isnan(), a.clamp(2, 6), a**3, a.bool()
        binary = a + b, a - b, a * b, a & b, a | b, a ^ b, a.maximum(b), a.minimum(b), a >= b
        return unary, binary, a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a.amax()

    a, b = tensor([-7, -6, 0, 7, 7, -7, 100]), tensor([2, 3, -4, -2, 2, -2, 9])
    assert_lowers(functions, a.to(dtype), b.to(dtype))


def test_bools():
    def functions(a, b):
        return a & b, a | b, a ^ b, ~a, a + b, a * b, a < b, a == b, a.any(), a.all(), a.sum()

    assert_lowers(functions, tensor([True, True, False, False]), tensor([True, False, True, False]))


@pytest.mark.parametrize("exponent", [tensor(0.5), tensor(-0.5)])
def test_a_tensor_exponent_of_a_half_is_no_square_root(exponent):
    assert_lowers(lambda x: x**exponent, tensor([-INF, -0.0, 4.0]))


def test_float_arithmetic_with_signs_zeros_and_nan():
    names = """add sub mul div floor_divide remainder fmod maximum minimum atan2 copysign pow
        eq ne lt le gt ge""".split()  # noqa: SIM905

    def functions(a, b):
        powers = [a**exponent for exponent in (2, 3, 0.5, -0.5, -1, 1.7)]
        return [getattr(torch, name)(a, b) for name in names], powers, torch.where(a > b, a, b)

    a, b = tensor([-5.5, -1.0, 0.0, 1.0, 6.0, NAN]), tensor([-2.0, 0.0, 0.1, 3.0, INF, NAN])
    assert_lowers(functions, a[:, None], b)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_floats_are_computed_as_pytorch_does(dtype):
    def functions(x, w):
        moved = F.pad(x.t(), (1, 0), value=-INF)
        return F.layer_norm(x * 300, (8,)), F.gelu(x), x.softmax(-1), x @ w, moved, x.float(), x > 0

    assert_lowers(functions, randn(3, 8).to(dtype), randn(8, 2).round().to(dtype))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=1, groups=2), (2, 4, 9)),
        (lambda: nn.Conv1d(4, 4, 3, dilation=2, groups=4, bias=False), (4, 9)),
        (lambda: nn.Conv2d(3, 4, (2, 3), (2, 1), (0, 2), (1, 2)), (2, 3, 7, 8)),
        (lambda: nn.Conv2d(3, 4, (2, 4), padding="same", bias=False), (1, 3, 5, 6)),
        (lambda: nn.Conv2d(4, 4, (3, 2), (1, 2), (2, 1), (2, 1), groups=4), (2, 4, 7, 8)),
        (lambda: nn.Conv2d(4, 8, 3, groups=4), (2, 4, 5, 6)),
        (lambda: nn.Conv3d(4, 2, (1, 2, 3), (3, 2, 1), (0, 1, 2), (1, 2, 1), 2), (1, 4, 5, 6, 7)),
        (lambda: nn.ConvTranspose1d(4, 2, 3, 2, 1, 1), (2, 4, 5)),
        (lambda: nn.ConvTranspose2d(4, 6, (2, 3), (3, 2), (0, 1), (2, 0), 2), (2, 4, 3, 5)),
        (lambda: nn.ConvTranspose2d(2, 3, 2, 1, (0, 1), (2, 1), dilation=3), (1, 2, 3, 4)),
        (lambda: nn.ConvTranspose3d(2, 3, (1, 2, 3), 2, (0, 0, 1), (1, 0, 1)), (1, 2, 2, 3, 4)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions(make, shape):
    assert_lowers(make(), randn(shape))


def test_convolution_with_one_element_lists_and_computed_weights():
    assert_lowers(
        lambda x, w: F.conv2d(x, w, None, [2], [1], [2]), randn(1, 2, 7, 8), randn(3, 2, 2, 2)
    )


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_pooling(axes):
    average, largest = getattr(F, f"avg_pool{axes}d"), getattr(F, f"max_pool{axes}d")
    window = (3, 2, 4)[:axes], (2, 2, 3)[:axes], (1, 0, 2)[:axes]

    def pools(x, spoiled):
        results = []
        for ceil in (False, True):
            results += [average(x, *window, ceil, counted) for counted in (False, True)]
            results += [average(x, *window, ceil, False, 5)] if axes > 1 else []
            results += [largest(spoiled, *window, 2, ceil_mode=ceil)]
            results += largest(spoiled, *window, ceil_mode=ceil, return_indices=True)
        return results

    x = randn(2, 2, *(8, 7, 9)[:axes]) - 3
    assert_lowers(pools, x, x.round().masked_fill(torch.rand_like(x) < 0.06, NAN))


@pytest.mark.parametrize(("axes", "mode"), [(1, "linear"), (2, "bilinear"), (3, "trilinear")])
def test_resizing(axes, mode):
    def resizes(x):
        results = [F.interpolate(x, scale_factor=2), F.interpolate(x, (7, 3, 1)[:axes])]
        for size in ((7, 3, 11), (1, 8, 1)):
            results += [F.interpolate(x, size[:axes], None, mode, flag) for flag in (False, True)]
        return results

    assert_lowers(resizes, randn(2, 2, *(3, 5, 4)[:axes]))


def test_normalizations():
    def norms(x, per_channel, last_two):
        weight, bias, mean = per_channel
        results = []
        for w, b in ((None, None), (weight, None), (None, bias), (weight, bias)):
            results += [F.batch_norm(x, mean, weight.abs(), w, b), F.group_norm(x, 2, w, b)]
        for w, b in ((None, None), (last_two, None), (None, last_two), (last_two, -last_two)):
            results += torch.native_layer_norm(x, (3, 5), w, b, 0.1)
        return results, F.rms_norm(x, (3, 5), last_two, 0.1), F.instance_norm(x)

    assert_lowers(norms, randn(2, 4, 2, 3, 5) * 3 + 1, list(randn(3, 4).clone()), randn(3, 5))


@pytest.mark.parametrize("shape", [(4, 3, 5), (4, 2, 1, 2, 3, 2)])
def test_reductions_and_scans_reach_every_axis(shape):
    def reductions(x, counts):
        floats = x.sum((0, 2)), x.mean(0, True), x.prod(0), x.amax((0, -1)), x.amin(), x.cumsum(0)
        ranked = x.argmax(0), x.argmin(), x.topk(2, 0), x.topk(3, 0, largest=False), x.max(1)
        integers = counts.sum(0), counts.cumsum(0), counts.argmax(0), (counts > 1).any(0)
        return floats, ranked, integers, x.softmax(0), x.log_softmax(0), x.cumprod(0)

    assert_lowers(reductions, randn(shape), torch.randint(3, shape))


def test_nan_wins_maxima_and_ranks_above_infinity():
    x = tensor([[1.0, INF, NAN, -2.0], [3.0, 0.0, -INF, 2.0]])
    assert_lowers(
        lambda x: (x.amax(1), x.argmax(1), x.argmin(1), x.topk(2), x.topk(3, 1, False)), x
    )


def test_products():
    def products(a, b, w, v):
        return a @ b, a[0, 0] @ b[0].mT.mT, F.linear(a, w, v), w @ w.t(), v @ w, w.t() @ v

    assert_lowers(products, randn(2, 1, 3, 2, 4), randn(2, 1, 4, 5), randn(3, 4), randn(3))


def test_products_with_a_long_side():
    def products(long, short):
        return long @ short, F.linear(short, long), long.t() @ long

    assert_lowers(products, randn(40000, 2), randn(2, 2))


def test_attention():
    attend = F.scaled_dot_product_attention

    def attentions(q, k, v, allowed, additive):
        grouped = attend(q, k[:, :2], v[:, :2], enable_gqa=True, scale=0.3)
        masked = attend(q, k, v, allowed), attend(q, k, v, additive)
        return attend(q, k, v), attend(q, k, v, is_causal=True), grouped, masked

    allowed = tensor([[1, 0, 1, 0, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 0]]).bool()
    additive = randn(2, 1, 3, 5).masked_fill(~allowed, -INF)
    q, k, v = randn(2, 4, 3, 8), randn(2, 4, 5, 8), randn(2, 4, 5, 6)
    assert_lowers(attentions, q, k, v, allowed, additive)


def test_movement():
    def moves(x):
        pads = [F.pad(x, (2, 1, 0, 3), mode) for mode in ("constant", "reflect", "replicate")]
        pieces = x[:, 1::2], x[..., -2], x[..., 1::9], x.split([1, 3], 1), torch.cat([x, -x, x], 2)
        written = x.slice_scatter(-x[:, 1:3], 1, 1, 3), x.slice_scatter(-x[..., :2], 3, 1, None, 2)
        return pads, pieces, written, x.flip(1, 3), x.permute(3, 0, 2, 1), F.pixel_shuffle(x, 2)

    assert_lowers(moves, randn(2, 4, 4, 5))


def test_large_integers_are_moved_exactly():
    assert_lowers(lambda n: (F.pad(n, (1, 1), value=7), n + (2**60 + 1)), tensor([2**55 + 1, -3]))


def test_indexing():
    def reads(x, i, j, places):
        several = x[i, j], x[:, i, j], x[i, :, j], x[:, i, :, j], x[:, j], x[j[:1]]
        return several, x.index_select(2, j.abs()), x.gather(1, places)

    i, j = tensor([[0], [-1]]), tensor([2, -3, 1])
    assert_lowers(reads, randn(3, 4, 5, 3), i, j, torch.randint(4, (2, 6, 5, 1)))


def test_writing_by_index():
    put = torch.ops.aten.index_put

    def writes(x, i, j, row, places):
        puts = put(x, [i, j], row), put(x, [None, i, j], row[:3]), put(x, [i, None, j], row[:4])
        scatters = x.scatter(1, places, -x), x.scatter(1, places, 2.5), x.scatter_add(2, places, x)
        return puts, scatters, put(x, [j * 0], row, True), x.index_copy(1, j[::2], x[:, :2] * 2)

    places = tensor([[[3, 0], [1, 2]]])
    assert_lowers(writes, randn(3, 4, 5), tensor([[0], [-1]]), tensor([2, -1, 1]), randn(5), places)


@pytest.mark.parametrize(
    ("function", "inputs", "reason"),
    [
        (torch.sin, [randn(2).double()], "float64"),
        (F.conv2d, [randn(1, 1, 1, 300), randn(1, 1, 1, 256)], "sides above 255"),
        (torch.pow, [tensor([2]), tensor([3])], "constant exponent"),
        (lambda x, i: x.index_put([i], x[:1]), [tensor([2**30 + 1, 5]), tensor([1])], "floats"),
    ],
)
def test_what_mpsgraph_cannot_do_is_refused(function, inputs, reason):
    assert_refused(lambda *args: function(*args), *inputs, reason=reason)
