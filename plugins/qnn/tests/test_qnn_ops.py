from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import offramp
from cases import CASES
from lowering_checks import assert_lowers, assert_refused, owners, run_case

lowers = partial(assert_lowers, backend="qnn", verify=False)
LOWEST = torch.finfo(torch.float32).min


def each(*functions):
    return lambda *args: [function(*args) for function in functions]


def named(names, *modules):
    return [next(getattr(m, name) for m in modules if hasattr(m, name)) for name in names.split()]


@pytest.mark.parametrize("shape", [(200,), (2, 3, 2, 4, 5)])
def test_functions_and_activations(shape):
    functions = named(
        "abs neg square exp exp2 expm1 sin cos atan sinh cosh tanh erf sigmoid relu relu6 "
        "hardtanh leaky_relu elu gelu silu hardswish hardsigmoid",
        torch,
        F,
    )
    lowers(each(*functions, partial(F.gelu, approximate="tanh")), randn(shape) * 2)


def test_functions_of_positive_numbers():
    functions = named("sqrt rsqrt reciprocal log log2 log10 log1p", torch)
    powers = [partial(torch.pow, exponent=p) for p in (3, -2, 5, 1.5, -0.3)]
    lowers(each(*functions, *powers, lambda x: 2**x), torch.rand(99) * 5 + 0.1)


def test_functions_hold_far_from_zero_and_close_to_it():
    def functions(far, near, angle):
        return (
            *each(torch.atan, torch.erf, torch.sigmoid, partial(F.gelu, approximate="tanh"))(far),
            far.clamp(max=1).exp(),
            *each(torch.expm1, torch.log1p, torch.sinh)(near),
            *each(torch.sin, torch.cos)(angle),
            (near - 8).sigmoid(),
            far / far.flip(0),
            near / near.flip(0),
        )

    far = torch.tensor([-6e4, -1e3, -100, -20, 20, 100, 1e3, 3e4])
    lowers(functions, far, torch.tensor([-3e-4, 1e-5, 2e-5, 4e-4]), torch.arange(-100.0, 100))


@pytest.mark.parametrize(
    ("left", "right"), [((), (3,)), ((2, 1, 4), (3, 1)), ((2, 1, 3, 1, 5), (1, 4, 1, 6, 5))]
)
def test_arithmetic_broadcasts(left, right):
    def arithmetic(x, y, keep):
        results = each(*named("add sub mul div maximum minimum", torch))(x, y)
        return *results, torch.where(keep, x, y), x * keep, y.clamp(2, 1), x.expand_as(results[0])

    lowers(arithmetic, randn(left), torch.rand(right) + 0.5, randn(right) > 0)


def test_logic_is_exact():
    def logic(x, a, b):
        return [torch.where(mask, x, 0) for mask in (a & b, a | b, a ^ b, ~a.T)]

    lowers(logic, torch.ones(4, 4), randn(4, 4) > 0, randn(4, 4) > 0)


@pytest.mark.parametrize("shape", [(3, 1, 7), (2, 3, 1, 4, 5)])
def test_reductions(shape):
    def reductions(x):
        axes = range(x.ndim)
        return (
            [f(x, (0, -1)) for f in named("sum mean amax amin", torch)],
            [f(x, axis) for f in named("softmax log_softmax cumsum", torch) for axis in axes],
            x.sum(),
        )

    lowers(reductions, randn(shape) + 1)


def test_softmax_of_logits_far_from_zero():
    lowers(lambda x: (x.softmax(-1), x.log_softmax(-1)), torch.randint(198, 203, (3, 5)).float())


def test_log_softmax_under_a_mask():
    keep = torch.tensor([True, True, False, True, False])
    lowers(lambda x, keep: x.where(keep, -torch.inf).log_softmax(-1)[:, :2], randn(3, 5) * 4, keep)


def test_a_nan_fill_is_refused():
    x, keep = randn(5), torch.tensor([True, True, False, True, False])
    assert_refused(lambda x, keep: x.where(keep, torch.nan), x, keep, backend="qnn", reason="NaN")


def test_trilinear_resizing():
    for size in (3, 6):
        lowers(partial(F.interpolate, size=(size,) * 3, mode="trilinear"), randn(2, 3, 4, 4, 4))


@pytest.mark.parametrize("shape", [(3, 2, 1, 5), (3, 2, 5, 1), (2, 3, 1, 2)])
def test_scaling_each_image_of_a_batch_by_channel(shape):
    conv = nn.Conv2d(shape[1], shape[1], 1).requires_grad_(False)

    def forward(x):
        y = conv(x).abs() + 1
        return y * y.amax((2, 3), keepdim=True)

    lowers(forward, randn(shape) * 4)


def test_norms_over_a_single_large_element():
    x = torch.tensor([[396.5], [-3.0]])
    lowers(lambda x: (F.rms_norm(x, (1,)), F.layer_norm(x, (1,)) + 1), x)


def test_linear_and_matmul():
    linear = nn.Linear(6, 3).requires_grad_(False)

    def products(x, y, weight, bias):
        return linear(x), F.linear(x, weight, bias), x @ y, x @ x.mT, weight @ y

    lowers(products, randn(2, 1, 3, 4, 6), randn(3, 1, 6, 5), randn(7, 6), randn(7))


def test_activations_after_a_matmul_keep_fp16s_precision():
    weight, x = randn(256, 64) * 0.2, randn(32, 64)
    functions = F.gelu, torch.sigmoid, torch.tanh

    def layers(x):
        return [f(F.linear(x, weight.roll(n, 0))) for n, f in enumerate(functions)]

    for actual, expected in zip(lowers(layers, x)(x), layers(x), strict=True):
        assert (actual - expected).std() < 1e-3


def test_norms_survive_squares_beyond_fp16():
    gain, shift = randn(5), randn(5)

    def norms(x, weight):
        return (
            F.layer_norm(x, (5,)),
            F.layer_norm(x, (5,), gain, shift),
            F.layer_norm(x, (3, 5), weight, weight),
            F.rms_norm(x, (5,), gain),
            F.group_norm(x, 2, gain[:4], shift[:4]),
            F.instance_norm(x),
            F.batch_norm(x, gain[:4], shift[:4].abs() + 1),
        )

    lowers(norms, randn(2, 4, 3, 5) * 1000, randn(3, 5))


def test_movement():
    def movement(x):
        return (
            x.permute(2, 0, 3, 1).flatten(1),
            x[1, :, 1::2],
            x.flip(1, 3),
            torch.cat(x.split([1, 3], 1)[::-1], 1),
            [F.pad(x, (1, 2, 2, 0), mode) for mode in ("constant", "reflect", "replicate")],
            [F.pad(x[..., :n], (0, 2, 2, 1), value=1.5) for n in (3, 5, 6)],
            [torch.cat([x] * n + [torch.zeros(2, 4, 5, n)], -1).relu() for n in (1, 2)],
            x.slice_scatter(x[:, :, :2], 2, 1, 5, 2),
            F.pixel_shuffle(x, 2),
            F.prelu(x, torch.tensor([0.1, -2, 3, 0.5])),
            [F.interpolate(x, size) for size in ((10, 18), (7, 4))],
            [F.interpolate(x, (7, 11), mode="bilinear", align_corners=a) for a in (False, True)],
        )

    lowers(movement, randn(2, 4, 5, 6))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_gathers_use_exact_indices_and_check_their_range(dtype):
    table = randn(5000, 3)

    def gathers(x, rows, columns, picks):
        return F.embedding(rows, table), x[:, columns], x.gather(2, picks)

    rows, columns = torch.tensor([[4999, 2049]], dtype=dtype), torch.tensor([-1, 2], dtype=dtype)
    x, picks = randn(7, 3, 5), torch.randint(5, (6, 2, 4))
    program = lowers(gathers, x, rows, columns, picks)
    for index in (-1, 5000, *[2**32 + 1] * (dtype == torch.int64)):
        with pytest.raises(offramp.OfframpError, match=f"index {index} is out of range"):
            program(x, torch.full_like(rows, index), columns, picks)


def test_masks_of_the_lowest_float_work():
    causal = torch.full((4, 4), LOWEST).triu(1)

    def masked(x, keep, given):
        scores = x + causal, x + (1 - keep) * LOWEST, x + given, x + causal + given
        attention = [F.scaled_dot_product_attention(x, x, x, mask) for mask in (causal, given)]
        return [s.softmax(-1) for s in scores], attention

    keep = torch.tensor([1.0, 1, 0, 1])
    lowers(masked, randn(1, 2, 4, 4), keep, ((1 - keep) * LOWEST).expand(4, 4).contiguous())


def test_a_float16_model():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU(), nn.AvgPool2d(2, 2, 1), nn.Linear(4, 2))
    lowers(model.half(), randn(1, 3, 8, 8).half())


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_float16_result_that_overflows_is_infinite():
    lowers(torch.square, torch.tensor([3.0, 1000.0]).half())


def test_a_constant_beyond_fp16_is_refused():
    assert_refused(lambda x: x * 1e5, randn(3), backend="qnn", reason="fp16 ends at 65504")


# The backend of each partition, for the cases that are not one QNN partition.
PARTITIONS = {
    "attention_fully_masked_row": ["host", "qnn"],
    "cond_with_weights": ["qnn", "host", "qnn", "qnn"],
    "custom_op_between_linears": ["qnn", "torch", "qnn"],
    "dynamic_batch_reshape": ["torch", "host", "torch"],
    "dynamic_without_upper_bound": ["torch"],
    "int_and_bool_promotion": ["host", "qnn"],
    "linear_empty_batch": ["torch", "host"],
    "multi_output_ops": ["torch", "qnn", "host", "qnn"],
    "nan_propagation": ["host", "torch"],
    "rank_seven": ["host"],
    "spectrum_front_end": ["torch", "qnn"],
    "while_loop_trip_count": ["qnn", "qnn", "host", "qnn", "qnn"],
}


@pytest.mark.parametrize("name", sorted(CASES))
def test_case(name):
    program = run_case(name, ["qnn"])
    assert owners(program) == PARTITIONS.get(name, ["qnn"]), program.plan
