"""The host backend equals PyTorch bit for bit in the corners, and distrusts its payload."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lowering_checks import whole_graph_plan
from offramp._backends.host.runtime import HostRuntime
from offramp.sdk import (
    Delegate,
    EngineError,
    FormatError,
    InputError,
    Op,
    RunSettings,
    Serializer,
    Subgraph,
    Value,
    Weights,
)
from offramp.testing import conform

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

FLOATS = torch.tensor([math.nan, -math.inf, -7.5, -2, -0.5, -0.0, 0, 0.5, 1, 2.5, 3, math.inf])
INTEGERS = torch.tensor([-(2**62) - 1, -7, -2, -1, 1, 2, 3, 2**53 + 1])


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


def plan_of(function, *inputs, dynamic=None):
    shapes = dynamic and {"inputs": dynamic}
    exported = torch.export.export(Function(function), (inputs,), dynamic_shapes=shapes)
    return whole_graph_plan(exported, None, "host")


def on_host(function, *inputs, dynamic=None):
    plan = plan_of(function, *inputs, dynamic=dynamic)
    assert {partition.backend for partition in plan.partitions} == {"host"}, str(plan)
    program = plan.lower()
    return lambda *inputs: program(inputs)


def assert_exact(function, *inputs):
    actual = on_host(function, *inputs)(*inputs)
    torch.testing.assert_close(actual, function(*inputs), rtol=0, atol=0, equal_nan=True)


def divisions(a, b):
    modes = [torch.div(a, b, rounding_mode=mode) for mode in ("floor", "trunc")]
    return [*modes, a % b, a.fmod(b)]


def test_every_pair_of_awkward_floats():
    def function(a, b):
        return [*divisions(a, b), a / b, a.maximum(b), a.minimum(b), a.copysign(b), a < b, a != b]

    assert_exact(function, FLOATS[:, None], FLOATS.clone())


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8])
def test_every_pair_of_awkward_integers(dtype):
    def function(a, b):
        return [*divisions(a, b), a * b, a - b, a.pow(b), a & b, -a, a.abs(), a.sign(), ~a]

    assert_exact(function, INTEGERS[:, None].to(dtype), INTEGERS[1:-1].to(dtype))


def test_a_tensor_exponent_of_a_half_is_no_square_root():
    assert_exact(torch.pow, torch.tensor([-math.inf, 4]), torch.tensor(0.5))


def test_awkward_floats_one_at_a_time():
    def function(x):
        return [x.sign(), x.round(), x.floor(), x.relu(), x.clamp(2, 1), x.bool(), x.isinf()]

    assert_exact(function, FLOATS)


def test_casts_truncate_wrap_and_round_as_in_pytorch():
    def function(x, wide, big):
        integers = [x.to(d) for d in (torch.uint8, torch.int8, torch.int16, torch.int64)]
        return [*integers, wide.half(), big.float(), big.to(torch.int8)]

    # PyTorch rounds this to float32 first and then to float16, but 2.16 rounds it once.
    wide = torch.tensor([1 + 2**-11 + 2**-30, 1e9], dtype=torch.float64)
    wide = wide if wide.half()[0] == 1 else wide.float().double()
    assert_exact(function, torch.tensor([-100.7, -1.5, -0.9, 0.9, 126.9]), wide, INTEGERS)


def test_float16_accumulates_in_a_wider_type():
    ones = torch.ones(4100, 2, dtype=torch.float16)
    assert_exact(lambda x: [x.sum(0), (x * 100).mean(0), x.cumsum(0)], ones)


def test_nan_wins_reductions_and_ties_go_to_the_first():
    x = torch.tensor([[1, math.nan, 3, math.nan], [2, 5, 5, 2]])
    assert_exact(lambda x: [x.amax(1), x.amin(1), x.argmax(1), x.argmin(1), x.topk(2)[0]], x)


def test_rank_0_and_empty_tensors():
    def function(x, empty):
        return [x.sum() + 1, x[1], x.argmax(), empty.sum(0), empty.mean(0), (empty > 0).all(0)]

    assert_exact(function, torch.arange(3.0), torch.zeros(0, 2))


def test_relative_position_buckets():
    def buckets(distance):
        far = torch.log(distance.float() / 8) / math.log(128 / 8) * 8
        return torch.where(distance < 8, distance, (8 + far.long()).clamp(max=15))

    assert_exact(buckets, torch.arange(1, 600))


@pytest.mark.parametrize("position", range(4))
def test_integer_division_by_zero_is_an_error(position):
    a = torch.tensor([4, 5])
    program = on_host(lambda a, b: divisions(a, b)[position], a, a + 1)
    with pytest.raises(InputError, match="integer division by zero"):
        program(a, torch.tensor([1, 0]))


def test_an_assertion_of_the_model_is_checked_on_each_call():
    def function(x):
        torch._assert_async((x >= 0).all(), "no negative ids")
        return x + 1

    program = on_host(function, torch.tensor([1, 2]))
    assert program(torch.tensor([0, 5])).tolist() == [1, 6]
    with pytest.raises(InputError, match="no negative ids"):
        program(torch.tensor([0, -5]))


def test_a_bad_index_is_named_with_its_range():
    table, ids = torch.randn(5, 2), torch.tensor([0, 4])
    embed = on_host(F.embedding, ids, table)
    for bad in (-1, 5):
        with pytest.raises(InputError, match=f"index {bad} is out of range.* 0 to 4"):
            embed(torch.tensor([0, bad]), table)
    subscript = on_host(lambda ids, table: table[ids], ids, table)
    assert torch.equal(subscript(torch.tensor([-5, -1]), table), table[[0, 4]])
    with pytest.raises(InputError, match=r"index -6 is out of range.* -5 to 4"):
        subscript(torch.tensor([-6, 0]), table)
    write = on_host(lambda ids, table: table.index_copy(0, ids, table[:2]), ids, table)
    with pytest.raises(InputError, match=r"index -1 is out of range.* 0 to 4"):
        write(torch.tensor([0, -1]), table)


def test_dynamic_sizes_reach_shapes_offsets_and_python_numbers():
    def function(x):
        n = x.shape[0]
        positions = torch.arange(n, 2 * n)
        causal = positions[:, None] >= positions
        return causal, x[n - 2 :], x[-1], torch.full((n,), n), F.pad(x, (0, 0, 1, n)), n * 2

    program = on_host(function, torch.randn(5, 3), dynamic=({0: torch.export.Dim.AUTO},))
    for n in [*range(4, 16), 5]:
        x = torch.randn(n, 3)
        actual = program(x)
        torch.testing.assert_close(actual, function(x), rtol=0, atol=0)
        assert type(actual[-1]) is int


def test_layers_are_left_to_others():
    plan = plan_of(lambda x: (x @ x).softmax(0), torch.randn(3, 3))
    assert [partition.backend for partition in plan.partitions] == ["torch"]


@pytest.mark.slow
def test_the_grids_pass():
    conform("host", ["view.*"]).assert_ok()


def runtime(inputs, outputs, *ops):
    weights = Weights()
    payload = Serializer(None).serialize(Subgraph(inputs, outputs, ops), weights)
    delegate = Delegate(
        payload=payload,
        payload_version=1,
        weights=weights,
        options=None,
        inputs=inputs,
        outputs=outputs,
    )
    return HostRuntime(delegate, RunSettings(threads=1, simulate=False, shared={}))


def test_results_are_contiguous_and_share_no_memory():
    x, same, turned, negated, again = (Value("float32", (2, 2)) for _ in range(5))
    host = runtime(
        (x,),
        (same, turned, negated, again),
        Op("reshape", (x,), (same,)),
        Op("permute", (x,), (turned,), {"axes": (1, 0)}),
        Op("unary", (turned,), (negated,), {"function": "neg"}),
        Op("reshape", (negated,), (again,)),
    )
    given = np.ones((2, 2), np.float32)
    results = host.run([given], {})
    for position, result in enumerate(results):
        assert result.flags.c_contiguous and result.flags.writeable
        assert not any(np.shares_memory(result, other) for other in [given, *results[:position]])


def test_dead_intermediates_are_freed():
    values = [Value("int8", (1 << 20,)) for _ in range(40)]
    ops = [Op("unary", (values[n],), (values[n + 1],), {"function": "neg"}) for n in range(39)]
    host, given = runtime((values[0],), (values[-1],), *ops), np.ones(1 << 20, np.int8)
    tracemalloc.start()
    try:
        host.run([given], {})
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("kind", "operands", "attributes"),
    [
        ("system", 1, {}),
        ("unary", 1, {"function": "save"}),
        ("unary", 2, {"function": "neg"}),
        ("unary", 1, {"function": "isnan"}),
        ("permute", 1, {"axes": (0, 7)}),
        ("permute", 1, {"axes": (1, 0)}),
        ("slice", 1, {"axis": 0, "start": 1, "step": 0}),
        ("slice", 1, {"axis": "x", "start": None, "step": 1}),
        ("gather", 2, {"axis": 0, "wraps": True}),
        ("index", 1, {"axes": ()}),
        ("concat", 1, {"axis": 0, "out": 1}),
    ],
)
def test_a_payload_that_makes_no_sense_is_a_format_error(kind, operands, attributes):
    x, y = Value("float32", (2, 3)), Value("float32", (2, 3))
    given = np.ones((2, 3), np.float32)
    with pytest.raises(FormatError):
        runtime((x,), (y,), Op(kind, (x,) * operands, (y,), attributes)).run([given], {})
    assert (given == 1).all()


def test_a_vast_broadcast_is_refused_at_once():
    x, vast, total = Value("int8", (1,)), Value("int8", (1 << 36,)), Value("int8", ())
    add_up = Op("reduce", (vast,), (total,), {"function": "sum", "axis": (0,)})
    with pytest.raises((EngineError, FormatError), match="limit"):
        runtime((x,), (total,), Op("expand", (x,), (vast,)), add_up)
