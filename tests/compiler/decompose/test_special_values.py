"""Signed zeros, huge numbers, infinities, NaN and long sums give what eager PyTorch gives."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import offramp
from lowering_checks import as_module, assert_close, owners
from offramp._backends.torch.interpreter import run_node, to_torch
from offramp._compiler.decompose import decomposer as decompose
from offramp._compiler.importer.export import export
from offramp._compiler.importer.folding import ConstantFolder
from offramp._compiler.importer.model import import_program
from offramp._compiler.importer.readers import view_of
from offramp.sdk import kernels

INF, NAN, MAX = math.inf, math.nan, torch.finfo().max
SPECIAL = torch.tensor([0.0, -0.0, 0.3, 1, -2.5, 1e-30, 1e25, MAX, -MAX, INF, -INF, NAN])
A, B, C = torch.cartesian_prod(SPECIAL, SPECIAL, SPECIAL).T.contiguous()
ROWS = torch.stack([A, B, C], 1)
ENGINES = ["xnnpack", "mps"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def lowered(function, *args, backend, dynamic=None):
    """A program that runs on the backend, with at most its masks and sizes on `host`."""
    backends = [] if backend == "host" else [backend]
    shapes = dynamic and (dynamic,)
    plan = offramp.partition(as_module(function), args, backends=backends, dynamic_shapes=shapes)
    assert {backend} <= set(owners(plan)) <= {backend, "host"}, plan
    return plan.lower(simulate=True, verify=False, threads=1)


def assert_same(actual, expected, *, signs=False):
    """Each element is close, and with `signs` so is its reciprocal, which tells 0.0 from -0.0."""
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-37, equal_nan=True)
    if signs:
        zeros = expected == 0
        assert torch.equal(actual[zeros].signbit(), expected[zeros].signbit())


def by_pieces(function, *args):
    """The result of the function's last node, from the pieces of its rule, run in PyTorch."""
    graph = import_program(export(as_module(function), args)).graph
    known = dict(zip(graph.inputs, args, strict=True))
    *before, last = graph.nodes
    expansion = decompose.Decomposer({}, ConstantFolder()).expand(last, view_of(last))
    for node in (*before, *expansion.nodes):
        known.update(zip(node.outputs, run_node(node, known, {}), strict=False))
    result = expansion.results[graph.outputs[0]]
    return to_torch(result, result.data) if result.is_constant else known[result]


RULES = {
    "abs": lambda a, b, c: a.abs(),
    "neg": lambda a, b, c: -a,
    "ceil": lambda a, b, c: (-a).ceil(),
    "add zero": lambda a, b, c: torch.add(a, 0, alpha=2),
    "sum of one": lambda a, b, c: a[:, None].sum(1),
    "celu": lambda a, b, c: F.celu(a, 0.5),
    "selu": lambda a, b, c: torch.ops.aten.elu(a, 0.5, 0.9, 3.0),
    "softplus": lambda a, b, c: F.softplus(a, 2),
    "mirrored softplus": lambda a, b, c: F.softplus(a, -2),
    "prelu": lambda a, b, c: torch.ops.aten._prelu_kernel(a, b),
    "lerp near start": lambda a, b, c: a.lerp(b, 0.3),
    "lerp near end": lambda a, b, c: a.lerp(b, 1),
    "lerp by tensor": lambda a, b, c: a.lerp(b, c.clamp(0, 2)),
}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_on_special_values(name):
    assert_same(by_pieces(RULES[name], A, B, C), RULES[name](A, B, C), signs=True)


@pytest.mark.parametrize("backend", ["mps", "host"])
def test_zeros_keep_their_signs(backend):
    def function(a, b):
        chosen = torch.where(b < 0, -a, a)
        return torch.stack([a.relu(), a.fmod(b), a % b, a // b, torch.atan2(chosen, b)])

    a, b = torch.cartesian_prod(SPECIAL[:5], SPECIAL[:5]).T.contiguous()
    assert_same(lowered(function, a, b, backend=backend)(a, b), function(a, b), signs=True)


@pytest.mark.parametrize("backend", ENGINES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_later_key_does_not_reach_earlier_queries(backend, dynamic):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    q, k, v = torch.randn(1, 4, 37, 8), torch.randn(1, 2, 37, 8), torch.randn(1, 2, 37, 8)
    shapes = ({2: Dim("length")},) * 3 if dynamic else None
    program = lowered(attend, q, k, v, backend=backend, dynamic=shapes)
    for value in (NAN, INF, -INF):
        k[0, 0, 20, 0] = value
        assert_close(program(q, k, v), attend(q, k, v))
        assert program(q, k, v)[:, :, :20].isfinite().all()


@pytest.mark.parametrize("backend", ENGINES)
@pytest.mark.parametrize("size", [3, 16])
def test_a_zero_alpha_or_beta_hides_nan_where_pytorch_does(backend, size):
    def products(added, left, right, **scales):
        batches = left[None], right[None]
        return (
            torch.addmm(added, left, right, **scales),
            torch.baddbmm(added, *batches, **scales),
            torch.addbmm(added, *batches, **scales),
            torch.addmv(added[0], left, right[0], **scales),
            torch.addr(added, left[0], right[0], **scales),
        )

    def function(x, nan):
        return products(x, nan, x, alpha=0, beta=2), products(nan, x, x, beta=0)

    x, nan = torch.randn(2, size, size)
    nan[0, 0] = NAN
    assert_close(lowered(function, x, nan, backend=backend)(x, nan), function(x, nan))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("backend", ENGINES)
def test_variance_without_degrees_of_freedom(backend):
    def function(x):
        return x.var(0), x.std(0, correction=2), torch.var_mean(x, 0, correction=2.5)

    program = lowered(function, torch.randn(5, 2), backend=backend, dynamic=({0: Dim("rows")},))
    for rows in (1, 2, 3):
        x = torch.randn(rows, 2)
        assert_close(program(x), function(x))


@pytest.mark.parametrize("backend", ENGINES)
def test_standard_deviation_whose_squares_leave_float32(backend):
    x = torch.randn(3, 64) * torch.tensor([[1e25], [1e-25], [0]]) + torch.tensor([[0], [0], [7.1]])
    assert_same(lowered(lambda x: x.std(1), x, backend=backend)(x), x.std(1))


def test_top_k_orders_nan_infinity_and_the_largest_float():
    def function(x):
        return x.topk(2)[0], x.topk(2, largest=False)[0], x.argmax(1), x.argmin(1), x.amax(1)

    assert_same(lowered(function, ROWS, backend="mps")(ROWS), function(ROWS))


@pytest.mark.parametrize(
    "norm",
    [lambda x: F.layer_norm(x, (4, 768)), lambda x: F.group_norm(x, 2)],
    ids=["layer", "group"],
)
def test_norms_of_constant_and_overflowing_rows(norm):
    x = torch.stack([torch.full((4, 768), 1000.1), torch.randn(4, 768) * 1e25])
    for result in (by_pieces(norm, x), lowered(norm, x, backend="mps")(x)):
        assert not result[0].any()
        assert result[1].isnan().all() and norm(x)[1].isnan().all()


@pytest.mark.parametrize("backend", ["mps", "host"])
def test_long_sums_down_a_dynamic_axis(backend):
    def function(x):
        return x.mean(0), x.sum(0), x.cumsum(0)[-1]

    program = lowered(function, torch.ones(3, 2), backend=backend, dynamic=({0: Dim("rows")},))
    x = torch.full((1_000_000, 2), 0.1)
    assert_close(program(x), function(x), 1e-6)


def test_long_sums_in_the_sdk_kernels():
    x = np.full((500_000, 2), 1000.1, np.float32)
    assert not kernels.normalize(x, [0], 1e-5).any()
    x[0] += 1
    expected = torch.from_numpy(x).double().softmax(0).numpy()
    np.testing.assert_allclose(kernels.softmax(x, 0), expected, rtol=1e-6)
    np.testing.assert_allclose(kernels.log_softmax(x, 0), np.log(expected), rtol=1e-6)
    image = np.full((1, 1, 100, 100), 0.1, np.float32)
    assert kernels.avg_pool(image, (100, 100)).item() == image.flat[0]


@pytest.mark.parametrize(("weight", "variance", "x"), [(1e30, 1e-30, 1e-30), (1, 0, 1)])
def test_a_batch_norm_is_not_folded_into_infinite_weights(weight, variance, x):
    model = nn.Sequential(nn.Conv2d(2, 1, 1, bias=False), nn.BatchNorm2d(1, eps=1e-99))
    model[0].weight.data = torch.tensor([weight, 0.0]).reshape(1, 2, 1, 1)
    model[1].running_var.fill_(variance)
    image = torch.full((1, 2, 2, 2), float(x))
    with torch.no_grad():
        assert_close(lowered(model, image, backend="xnnpack")(image), model(image))


@pytest.mark.parametrize(
    ("compute", "good", "bad", "message"),
    [
        (lambda n: 1 / n, 4.0, 0.0, "division by zero"),
        (lambda n: n * n / 3, 5, 2**40, "does not fit 64 bits"),
        (math.trunc, 4.5, 1e30, "does not fit 64 bits"),
        (lambda n: n**-0.5, 4.0, 0.0, "no finite result"),
        (torch.sym_sqrt, 4.0, -1.0, "no finite result"),
    ],
)
def test_python_numbers_are_right_or_an_error(compute, good, bad, message):
    def function(x, n):
        return x * compute(n.item())

    x, good = torch.ones(2), torch.tensor(good)
    program = lowered(function, x, good, backend="host")
    assert_close(program(x, good), function(x, good))
    with pytest.raises(offramp.InputError, match=message):
        program(x, torch.tensor(bad))
