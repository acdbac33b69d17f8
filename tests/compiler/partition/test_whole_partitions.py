"""Backends review partitions, name the nodes that they reject, and ask for the whole graph."""

import pytest
import torch
from torch import nn, randn

import offramp
from cases import net
from lowering_checks import as_module, assert_close, owners, reloaded
from npu_backend import COMPILED, npu_installed, rejects  # noqa: F401
from offramp._errors import PluginError
from offramp.sdk import ChildProcess, EngineError


def lowered(model, *args, place=None, **options):
    model, args = as_module(model), args or (randn(3, 8),)
    program = offramp.lower(model, args, backends=[offramp.backend("npu", **options)], place=place)
    assert_close(reloaded(program)(*args), model(*args))
    return program


def sizes(plan):
    return [(part.backend, len(part.nodes)) for part in plan.partitions]


def sines(x, count=40):
    first = x.sin()
    for _ in range(count - 2):
        x = (first if _ == 0 else x).sin()
    return x * first


@pytest.mark.parametrize(("limit", "note"), [("most_ops", "more than 16"), ("review_ops", "many")])
def test_a_limit_of_16_ops_on_40_gives_three_partitions(limit, note):
    plan = lowered(sines, **{limit: 16}).plan
    assert sizes(plan) == [("npu", 16), ("npu", 16), ("npu", 8)] and not plan.refusals
    assert all(note in part.notes[0] for part in plan.partitions)


def test_a_review_shows_in_the_plan_before_anything_is_compiled():
    backend = offramp.backend("npu", review_ops=16, least_ops=10)
    plan = offramp.partition(as_module(sines), (randn(8),), backends=[backend])
    assert sizes(plan) == [("npu", 16), ("npu", 16), ("host", 8)] and not COMPILED
    assert [refusal.reason for refusal in plan.refusals] == ["too little work"] * 8


def test_a_node_that_is_too_large_alone_is_refused():
    assert owners(lowered(lambda x: sines(x, 3), review_ops=0)) == ["host"]


@pytest.mark.parametrize("limit", ["most_ops", "review_ops"])
def test_a_branch_is_split_too(limit):
    def branches(x):
        return torch.cond(x.sum() > 0, lambda x: sines(x, 5), torch.cos, (x,))

    plan = lowered(branches, torch.ones(8), **{limit: 3}).plan
    assert [count for backend, count in sizes(plan) if backend == "npu"] == [3, 2, 1]


@pytest.mark.parametrize("bug", ["name", "type", "reason", "no nodes"])
def test_a_mistaken_review_is_the_plugins_error(bug):
    with pytest.raises(PluginError, match="Review"):
        lowered(torch.sin, review_bug=bug)


@pytest.mark.parametrize("options", [{"review_bug": "ops"}, {"blames_ops": True}])
def test_an_origin_that_is_no_string_is_the_plugins_error(options):
    with pytest.raises(PluginError, match=r"`op\.origin`, not by type Op"):
        lowered(torch.sin, **options)


def test_a_review_may_raise_an_error_that_names_nodes():
    plan = lowered(torch.sin, review_bug="raises").plan
    assert sizes(plan) == [("host", 1)] and plan.refusals[0].reason == "not this one"


def blocks(unfusable):
    """Each block has a tanh after a dense layer and a cos before a sin, which the NPU fuses."""

    def forward(m, x):
        for layer in m.layers:
            x = layer(x).tanh().cos().sin()
            x = x.tanh() if unfusable else x
        return x

    return net(forward, layers=nn.ModuleList(nn.Linear(8, 8) for _ in range(6)))


@pytest.mark.parametrize("names_nodes", [False, True])
def test_six_unfusable_nodes_evict_six(names_nodes):
    plan = lowered(blocks(True), fusing=True, names_nodes=names_nodes).plan
    assert [r.node.name for r in plan.refusals] == [f"tanh_{i}" for i in range(1, 12, 2)]
    assert {(r.kind, r.reason) for r in plan.refusals} == {("engine_error", "cannot fuse")}
    assert sizes(plan) == [("npu", 4), ("host", 1)] * 6
    assert (len(COMPILED) == 1 + 6) == names_nodes


@pytest.mark.parametrize("limit", [2, 3, 5, 7])
def test_a_split_keeps_fused_neighbours_together(limit):
    assert set(owners(lowered(blocks(False), fusing=True, most_ops=limit))) == {"npu"}


def test_origins_come_back_from_a_child_process():
    child = ChildProcess("the compiler")
    with pytest.raises(EngineError, match=r"^no$") as caught:
        child.call(rejects, ["a", "b"])
    child.close()
    assert caught.value.origins == ("a", "b")


def masked(x, tokens):
    return x.view(3, 8).sin() * (tokens == 0).float()


@pytest.mark.parametrize("place", [None, {"0": "npu"}])
def test_a_backend_can_ask_for_the_masks(place):
    model = net(lambda m, *args: m.inner(*args), inner=net(lambda m, *args: masked(*args)))
    args, place = (randn(3, 8), torch.arange(8) % 2), place and {"inner": "npu"}
    assert owners(lowered(model, *args, place=place)) == ["host", "npu"]
    # The NPU has no reshape, so this also shows that one which changes nothing is still removed.
    assert owners(lowered(model, *args, place=place, whole_graph=True)) == ["npu"]


@pytest.mark.parametrize("place", [None, {"0": "npu"}])
def test_host_takes_the_masks_that_the_backend_refuses(place):
    model = nn.Sequential(net(lambda m, tokens: (tokens > 2).float().sin()))
    program = lowered(model, torch.arange(8), place=place, whole_graph=True)
    assert sizes(program.plan) == [("host", 1), ("npu", 2)]


def test_the_whole_graph_still_computes_half_precision_in_float32():
    x, backend = randn(8).half(), offramp.backend("npu", whole_graph=True)
    program = offramp.lower(as_module(torch.sin), (x,), backends=[backend])
    assert "sin" in [op.type for partition in COMPILED for op in partition]
    torch.testing.assert_close(program(x), x.sin())


def test_check_finds_a_wrong_pattern_in_a_split_program(tmp_path):
    model = net(
        lambda m, x: m.act(m.dense(sines(x, 5))), dense=nn.Linear(8, 8), act=nn.GELU("tanh")
    )
    x, backend = randn(3, 8), offramp.backend("npu", most_ops=2, wrong="dense_gelu")
    program = offramp.lower(model.eval(), (x,), backends=[backend])
    report = offramp.check(model, program, (x,), reproducer=tmp_path / "node.pt2")
    assert (report.cause, report.node.name) == ("wrong op", "gelu")
    saved = torch.export.load(report.reproducer).graph.nodes
    assert [node.name for node in saved if node.op == "call_function"] == ["linear", "gelu"]
