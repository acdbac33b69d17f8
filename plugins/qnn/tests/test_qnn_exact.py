"""Comparisons, positions, roundings and integers, on the types that the NPU holds exactly."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import offramp
from lowering_checks import as_module, assert_close, assert_lowers, assert_refused, owners

COMPARISONS = torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge
LEAST, GREATEST = -(2**31), 2**31 - 1
EDGES = [LEAST, LEAST + 1, -(2**24) - 1, -2049, -256, -7, -1, 0, 1, 6, 256, 2**30, GREATEST]
SHAPES = [
    (),
    (2, 3, 5, 33),
    *(pytest.param(shape, marks=pytest.mark.slow) for shape in [(70,), (3, 1, 37), (2, 1, 4, 1)]),
]


def assert_exact(function, *args):
    program = assert_lowers(function, *args, backend="qnn")
    torch.testing.assert_close(program(*args), function(*args), rtol=0, atol=0)


def edges(*shape):
    return torch.tensor(EDGES, dtype=torch.int32)[torch.randint(len(EDGES), shape)]


@pytest.mark.parametrize("every", [8, pytest.param(1, marks=pytest.mark.slow)])
def test_every_float16_number(every):
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    x = x[x.isfinite()].sort().values.reshape(-1, 256)[::every]

    def functions(x, neighbour):
        return (
            [f(x) for f in (torch.floor, torch.ceil, torch.round, torch.trunc, torch.sign)],
            [f(x, other) for f in COMPARISONS for other in (neighbour, 0.1)],
            [x.to(dtype) for dtype in (torch.bool, torch.int32, torch.int64)],
            x.logical_not(),
        )

    assert_exact(functions, x, x.roll(1))


def test_every_pair_of_int32_edges_wraps_as_in_pytorch():
    def functions(a, b):
        return [f(a, b) for f in (*COMPARISONS, torch.add, torch.sub, torch.maximum, torch.minimum)]

    a = torch.tensor(EDGES, dtype=torch.int32)
    assert_exact(functions, a[:, None], a)


@pytest.mark.parametrize("shape", SHAPES)
def test_functions_of_int32(shape):
    divide = [partial(torch.div, rounding_mode=mode) for mode in ("floor", "trunc")]

    def functions(a, b, wide):
        return (
            [
                f(a)
                for f in (torch.neg, torch.abs, torch.sign, torch.bitwise_not, torch.logical_not)
            ],
            [f(a, by) for f in (*divide, torch.remainder, torch.fmod) for by in (7, -256)],
            [a + b, 5 - a, a.clamp(-3, 2**24 + 1), a.relu(), torch.where(a < b, a, 2**24 + 1)],
            [a.bool(), wide.int(), (a > 0).long(), (a > 0) == (b > 0)],
        )

    assert_exact(functions, edges(*shape), edges(*shape[-1:]), edges(*shape).long() * 3)


@pytest.mark.parametrize("shape", SHAPES[1:])
def test_positions_are_the_first_of_a_tie_and_extremes_are_exact(shape):
    def reductions(x, a, mask):
        axes = range(x.ndim)
        return (
            [f(y, n, n == 1) for f in (torch.argmax, torch.argmin) for y in (x, a) for n in axes],
            [f(a, n) for f in (torch.amax, torch.amin) for n in axes],
            [f(mask, n) for f in (torch.any, torch.all) for n in axes],
            x.argmax(),
        )

    assert_exact(reductions, torch.randint(-3, 3, shape).half(), edges(*shape), edges(*shape) > 0)


def test_rank_five_is_taken_for_float16_and_refused_for_int32():
    shape = 2, 3, 1, 4, 5
    x = torch.randint(-3, 3, shape).half()
    assert_exact(lambda x: [x < x[0], (x / 2).round(), x.argmax(0), x.argmin(3)], x)
    for function, given in [(torch.argmax, edges(*shape)), (torch.any, x > 0)]:
        assert_refused(partial(function, dim=1), given, backend="qnn", reason="stop at rank 4")


def test_int32_moves_unchanged():
    def movement(a):
        fill = torch.full((2, 3, 5, 2), GREATEST, dtype=torch.int32)
        return a.permute(2, 0, 3, 1), a[1, :, 1::2], a.flip(1, 3), torch.cat([a, a, fill], -1)

    assert_exact(movement, edges(2, 3, 5, 33))


def test_a_greedy_step_stays_on_the_npu():
    table = torch.randn(3000, 4).half()
    assert_exact(lambda x: F.embedding(x.argmax(-1), table), torch.randn(5, 3000).half())


@pytest.mark.parametrize("pick", [lambda x: x.argmax(0, keepdim=True), lambda x: x[:1].long()])
def test_a_computed_index_that_is_out_of_range_is_an_error(pick):
    x, table = torch.eye(5, 2).half(), torch.randn(3, 2)
    module = as_module(lambda x, table: table.gather(0, pick(x)))
    program = offramp.lower(module, (x, table), backends=["qnn"], simulate=True)
    # The indices are checked where they enter the last partition.
    assert owners(program) == ["qnn", "host", "qnn"]
    assert_close(program(x, table), module(x, table), 1e-3)
    with pytest.raises(offramp.OfframpError, match="out of"):
        program(x.flip(0) + 3, table)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x > 1, "comparison's answer"),
        (lambda x: x.argmax(0), "another position"),
        (lambda x: x.floor(), "whole step"),
        (lambda x: x.int(), "another int32"),
        (lambda x: x.long() + 1, "dtype=int64"),
        (lambda x: x.int().long(), "least int32"),
        (lambda x: x.int() * GREATEST, "dtype=int32"),
        (lambda x: 7 // (x.int() + 1), "must be a constant"),
        (lambda x: x.half().isnan(), "neither NaN"),
        (lambda x: x.half() == torch.inf, "NaN or infinity"),
    ],
)
def test_what_the_npu_would_get_wrong_is_refused(function, reason):
    x = torch.tensor([0.9999, 2.0001, 1.0001, 2.0002])
    assert_refused(function, x, backend="qnn", reason=reason)
