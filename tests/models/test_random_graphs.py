"""Random graphs, split at random between backends, equal eager. Schedules have no cycles."""

import math
import random
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import offramp
from lowering_checks import as_module
from offramp._compiler.partition import candidates as claims
from offramp._compiler.partition.claims import CONTROL
from offramp._compiler.partition.schedule import schedule
from offramp._errors import Refused
from offramp.sdk import Value

# Each step is a function of a tensor, an earlier one of its shape, and a source of choices.
STEPS = []


def step(function):
    STEPS.append(function)
    return function


def weights(choose, *shape):
    elements = [choose.uniform(-1, 1) for _ in range(math.prod(shape))]
    return torch.tensor(elements).reshape(shape)


def axis_of(x, choose):
    return choose.randrange(-x.dim(), x.dim())


def image(x):
    return x if x.dim() in (3, 4) else x.reshape(1, x.shape[0], -1, 1)


@step
def permute(x, other, choose):
    return x.permute(choose.sample(range(x.dim()), x.dim()))


@step
def channels_last(x, other, choose):
    return choose.choice([x.movedim(1, -1), x.movedim(-1, 1)]) if x.dim() > 1 else x


@step
def reshape(x, other, choose):
    axis = choose.randrange(x.dim())
    shapes = [x.flatten(axis, min(axis + 1, x.dim() - 1)), x.reshape(x.shape[::-1])]
    if x.dim() < 5:
        factor = next((n for n in (2, 3) if x.shape[axis] % n == 0), 1)
        shapes += [x.unflatten(axis, (factor, -1)), x.unsqueeze(axis)]
    return choose.choice(shapes)


@step
def convolution(x, other, choose):
    x = image(x)
    channels, count, size = x.shape[1], x.dim() - 2, choose.choice([1, 3])
    groups = choose.choice([1, channels])
    out = channels if groups > 1 else choose.choice([1, 3, channels])
    weight = weights(choose, out, channels // groups, *[size] * count) / (size * channels) ** 0.5
    convolve = getattr(F, f"conv{count}d")
    return convolve(x, weight, weights(choose, out), choose.choice([1, 1, 2]), size // 2, 1, groups)


@step
def pool(x, other, choose):
    x = image(x)
    function = getattr(F, f"{choose.choice(['max', 'avg'])}_pool{x.dim() - 2}d")
    return function(x, 3, choose.choice([1, 2]), 1)


@step
def elementwise(x, other, choose):
    return choose.choice([torch.relu, torch.tanh, F.gelu, F.leaky_relu, torch.neg])(x)


@step
def combine(x, other, choose):
    axis = axis_of(x, choose)
    trailing = x.shape[choose.randrange(x.dim()) :]
    operand = choose.choice(
        [other, other.narrow(axis, 0, 1), other.amax(0), weights(choose, *trailing[-2:])]
    )
    return choose.choice([torch.add, torch.sub, torch.mul, torch.maximum])(x, operand)


@step
def mask(x, other, choose):
    axis = choose.randrange(x.dim())
    odd = (torch.arange(x.shape[axis]) % 2 == 1).reshape(-1, *[1] * (x.dim() - axis - 1))
    return choose.choice([torch.where(odd, x, other), torch.where(x > other, x, other)])


@step
def reduce(x, other, choose):
    function = choose.choice([torch.mean, torch.sum, torch.amax])
    return function(x, axis_of(x, choose), x.dim() < 3 or choose.random() < 0.5)


@step
def along_an_axis(x, other, choose):
    function = choose.choice([torch.softmax, torch.log_softmax, torch.cumsum])
    return function(x, axis_of(x, choose))


@step
def cut(x, other, choose):
    axis = axis_of(x, choose)
    indices = torch.tensor([choose.randrange(x.shape[axis]) for _ in range(3)])
    strided = torch.ops.aten.slice(x, axis, x.shape[axis] // 3, None, choose.choice([1, 2]))
    pieces = x.chunk(2, axis)
    halves = torch.cat(pieces[::-1], axis)
    return choose.choice([strided, pieces[-1], halves, x.flip(axis), x.index_select(axis, indices)])


@step
def grow(x, other, choose):
    if x.numel() > 500:
        return x
    amounts = [choose.randrange(2) for _ in range(2 * min(x.dim(), 3))]
    return choose.choice([torch.cat([x, other], axis_of(x, choose)), F.pad(x, amounts, value=0.5)])


@step
def product(x, other, choose):
    if x.dim() > 1 and x.shape[-2] < 9 and choose.random() < 0.6:
        return (x @ other.mT).tanh()
    return F.linear(x, weights(choose, 4, x.shape[-1]) / x.shape[-1] ** 0.5)


def random_function(number, length):
    def function(*inputs):
        choose, made = random.Random(number), list(inputs)
        for _ in range(length):
            x = choose.choice(made[-2:])
            other = choose.choice([y for y in made if y.shape == x.shape])
            made.append(choose.choice([*STEPS, permute, convolution])(x, other, choose))
        return *made[-2:], *choose.choices(made, k=2)

    return function


def check_random_graph(number, length, backends, refused):
    torch.manual_seed(number)
    shape = random.Random(number).choice([(2, 3, 4, 5), (1, 4, 4, 4), (2, 1, 3, 3), (3, 3, 3)])
    args, module = (
        (torch.randn(shape), torch.randn(shape)),
        as_module(random_function(number, length)),
    )
    claim_node = claims.claim_node

    def fickle(target, node, view, root):
        if random.Random(f"{number}{target.name}{root.origin.name}{node.op}").random() < refused:
            raise Refused("at random")
        return claim_node(target, node, view, root)

    with mock.patch.object(claims, "claim_node", fickle):
        program = offramp.lower(
            module, args, backends=backends, simulate=True, threads=1, verify=False
        )
    for actual, expected in zip(program(*args), module(*args), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


GRAPHS = {
    "number": st.integers(0, 2**32),
    "length": st.integers(6, 16),
    "backends": st.sampled_from([["xnnpack"], ["xnnpack", "mps"], ["mps", "xnnpack"]]),
    "refused": st.sampled_from([0, 0.15, 0.5]),
}
SEEDED = settings(
    database=None, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)


@seed(0)
@settings(SEEDED, max_examples=12)
@given(**GRAPHS)
def test_random_graphs(number, length, backends, refused):
    check_random_graph(number, length, backends, refused)


@pytest.mark.slow
@seed(1)
@settings(SEEDED, max_examples=100)
@given(**GRAPHS)
def test_many_random_graphs(number, length, backends, refused):
    check_random_graph(number, length, backends, refused)


NODES = st.tuples(
    st.sampled_from(["a", "b", "host", "torch", CONTROL]),
    st.lists(st.integers(1, 12), max_size=3),
    st.booleans(),
)


@seed(0)
@settings(SEEDED, max_examples=60)
@given(st.lists(NODES, max_size=30))
def test_a_schedule_runs_each_node_once_and_after_all_that_it_needs(nodes):
    values = defaultdict(lambda: Value("float32", (1,)))
    made = [
        SimpleNamespace(
            backend=backend,
            position=position,
            sources=[position - distance for distance in distances],
            operands=[values[position - distance] for distance in distances],
            results=[values[position]],
            node=SimpleNamespace(ordered=ordered),
        )
        for position, (backend, distances, ordered) in enumerate(nodes)
    ]
    partitions = schedule(made, ["a", "b"])
    done = []
    for partition in partitions:
        assert len({claim.backend for claim in partition}) == 1
        assert partition[0].backend != CONTROL or len(partition) == 1
        for claim in partition:
            assert all(source < 0 or source in done for source in claim.sources)
            done.append(claim.position)
    assert sorted(done) == list(range(len(made)))
    ordered = [position for position in done if made[position].node.ordered]
    assert ordered == sorted(ordered)
