"""A partition that fails to compile or to verify loses only the nodes at fault."""

import copy

import pytest
import torch
from torch import nn, randn

import offramp
from cases import net
from lowering_checks import as_module, assert_close, owners
from offramp._compiler import pipeline as job
from offramp._compiler.partition.regions import partition_graph
from toy_backend import KERNELS, toy_installed  # noqa: F401


def chain(x):
    return ((x.sin() * 2).cos() + 1).tanh().sin()


def lowered(function=chain, *, verify=True, fallback=True, x=None, **faults):
    module, x = as_module(function), randn(8) if x is None else x
    backends = [offramp.backend("toy", **faults), "xnnpack"]
    program = offramp.lower(module, (x,), backends=backends, verify=verify, fallback=fallback)
    return program, program(x), module(x)


def vetoed(program):
    return [refusal.node.op.split(".")[1] for refusal in program.plan.refusals]


def notes(program):
    return " ".join(note for part in program.plan.partitions for note in part.notes)


def test_a_right_partition_is_kept():
    program, actual, expected = lowered()
    assert owners(program) == ["toy"] and "verified" in notes(program)
    assert_close(actual, expected)


def test_without_verify_the_fault_shows():
    _, actual, expected = lowered(wrong="cos", verify=False)
    assert not torch.allclose(actual, expected, atol=1e-2)


@pytest.mark.parametrize(
    ("faults", "nodes", "reason"),
    [
        ({"wrong": "cos"}, ["cos"], "verify: given PyTorch's inputs"),
        ({"wrong": "sin"}, ["sin", "sin"], "is off by"),
        ({"wrong": "add", "wrong_after": "cos"}, ["cos", "add"], "verify"),
        ({"rejected": "tanh", "verify": False}, ["tanh"], "the toy compiler failed"),
    ],
)
def test_the_nodes_at_fault_move_to_the_next_backend(faults, nodes, reason):
    program, actual, expected = lowered(**faults)
    assert vetoed(program) == nodes
    assert reason in program.plan.refusals[0].reason
    assert set(owners(program)) == {"toy", "xnnpack"}
    assert_close(actual, expected)


def test_rounding_that_builds_up_is_reported_and_not_vetoed():
    def scaled(x):
        for _ in range(60):
            x = x * 1.01
        return x

    program, _, _ = lowered(scaled, drift=6e-4)
    assert owners(program) == ["toy"] and "rounding that builds up" in notes(program)


def test_a_long_run_whose_result_is_useless_is_vetoed():
    program, actual, expected = lowered(longest=5)
    assert len(vetoed(program)) == 6 and owners(program) == ["xnnpack"]
    assert_close(actual, expected)


def test_the_plan_names_the_node_that_leaves_the_engines_range():
    program, _, _ = lowered(lambda x: (x * 1e6).tanh(), largest=65504.0)
    assert "at node mul" in notes(program) and "at most 65504" in notes(program)


def test_a_veto_reaches_into_a_branch_that_the_example_does_not_take():
    module = as_module(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    program, _, _ = lowered(module, wrong="cos", x=torch.ones(3))
    assert_close(program(-torch.ones(3)), module(-torch.ones(3)))


def test_a_veto_honours_fallback_false():
    toy = [offramp.backend("toy", wrong="linear")]
    with pytest.raises(offramp.OfframpError, match=r"(?s)fallback=False.*verify"):
        offramp.lower(
            nn.Linear(2, 2).eval(), (randn(1, 2),), backends=toy, verify=True, fallback=False
        )


def test_verifying_changes_neither_the_model_nor_its_inputs_nor_the_generator():
    def forward(m, x):
        m.total.add_(x.mul_(2).sin())
        return m.total * torch.rand(3)

    model, x = net(forward, total=torch.ones(3)).eval(), randn(3)
    before = copy.deepcopy((model.total, x, torch.get_rng_state()))
    offramp.lower(model, (x,), backends=["toy"], verify=True)
    assert_close((model.total, x, torch.get_rng_state()), before, 0)


def test_verify_ends_though_a_loop_in_the_other_branch_would_not():
    def grow(x):
        return torch.while_loop(lambda y: y.sum() < 100, lambda y: (y * 2,), (x,))[0]

    module = as_module(lambda x: torch.cond(x.sum() > 0, grow, torch.cos, (x,)))
    program, actual, expected = lowered(module, x=-torch.ones(3))
    assert_close(actual, expected)
    assert_close(program(torch.ones(3)), torch.full((3,), 64.0))


def test_a_faulty_piece_that_many_nodes_share_takes_one_round(monkeypatch):
    def blends(x):
        # Each is `end + x * 0.75`, and the first product is made once for all.
        ends = [x.sin(), x.cos(), x.tanh(), x.sin().cos(), x.cos().cos()]
        return [end.add(x, alpha=0.75) for end in ends]

    def fail_on_the_shared_product(x, y):
        return x * y + (y == 0.75)

    rounds = []
    monkeypatch.setitem(KERNELS, "mul", fail_on_the_shared_product)
    monkeypatch.setattr(
        job, "partition_graph", lambda *args: rounds.append(args) or partition_graph(*args)
    )
    program, actual, expected = lowered(blends)
    assert vetoed(program) == ["add"] * 5 and len(rounds) == 2
    assert_close(actual, expected)
