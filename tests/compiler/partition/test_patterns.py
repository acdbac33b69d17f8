"""A visitor claims several nodes, when nothing else needs the values in between."""

import pytest
import torch
from torch import nn, randn
from torch.nn import functional

import npu_backend
import offramp
from cases import net
from lowering_checks import as_module, assert_close, owners, reloaded
from npu_backend import COMPILED, npu_installed  # noqa: F401
from offramp._errors import PluginError
from offramp.sdk import Chain, NodeVisitor, ops, register_node_visitor


def gelu(x):
    return functional.gelu(x, approximate="tanh")


def with_layer(forward):
    return net(forward, dense=nn.Linear(8, 8), act=nn.GELU("tanh")).eval()


def lowered(model, *args, npu=None, before=(), after=(), **options):
    model, args = as_module(model), args or (randn(3, 8),)
    backends = [*before, offramp.backend("npu", **npu or {}), *after]
    program = offramp.lower(model, args, backends=backends, **options)
    assert_close(program(*args), model(*args))
    return program


def placed(program):
    return {node.name: part.backend for part in program.plan.partitions for node in part.nodes}


def compiled():
    return [op.type for partition in COMPILED for op in partition]


def reasons(program):
    return {r.node.name: r.reason for r in program.plan.refusals if r.backend == "npu"}


def test_gelu_is_taken_after_a_dense_layer_and_refused_alone():
    program = lowered(with_layer(lambda m, x: gelu(gelu(m.dense(x)).sin())), verify=True)
    assert placed(program) == {"linear": "npu", "gelu": "npu", "sin": "npu", "gelu_1": "torch"}
    assert compiled() == ["dense_gelu", "sin"] and list(reasons(program)) == ["gelu_1"]
    fused = reloaded(program).plan.partitions[0]
    assert [node.flops for node in fused.nodes] == [2 * 3 * 8 * 8, 24, 24]
    assert "verified" in fused.notes[0]


@pytest.mark.parametrize("options", [{}, {"place": {"": "npu"}}, {"after": ["xnnpack"]}])
def test_nodes_that_are_each_refused_alone(options):
    def forward(m, x):
        return functional.layer_norm((x + x.sin()).view(3, 8), (8,))

    model = nn.Sequential(net(forward)).eval()
    options = {"place": {"0": "npu"}} if "place" in options else options
    program = lowered(model, **options)
    assert owners(program) == ["npu"] and not program.plan.refusals
    assert compiled() == ["sin", "add_norm"]


def test_the_longest_pattern_wins_and_may_read_a_later_value():
    program = lowered(with_layer(lambda m, x: gelu(m.dense(x)) * x.erf()))
    assert owners(program) == ["torch", "npu"] and compiled() == ["dense_gelu_mul"]
    assert [node.name for node in program.plan.partitions[1].nodes] == ["linear", "gelu", "mul"]


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: (gelu(y := m.dense(x)), y), "the result of linear is also an output"),
        (lambda m, x: (gelu(y := m.dense(x)), y.view(3, 8)), "is also an output"),
        # Fusing all three would need erf both before and after.
        (lambda m, x: gelu(y := m.dense(x)) * y.erf(), "the result of linear is also read by erf"),
    ],
)
def test_a_value_in_between_that_is_needed_prevents_it(forward, reason):
    program = lowered(with_layer(forward))
    assert (placed(program)["linear"], placed(program)["gelu"]) == ("npu", "torch")
    assert reason in reasons(program)["gelu"]


def test_a_field_that_the_visitor_does_not_read_refuses_the_chain():
    program = lowered(net(lambda m, x: m.norm(x + x.sin()), norm=nn.LayerNorm(8)))
    assert "not fused with add: weight" in reasons(program)["layer_norm"]
    assert compiled() == ["sin"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"exclude_ops": ["linear"]}, ("torch", "torch")),
        ({"exclude_modules": ["act"]}, ("npu", "torch")),
        ({"place": {"dense": "xnnpack"}, "after": ["xnnpack"]}, ("xnnpack", "xnnpack")),
        ({"place": {"act": "xnnpack"}, "after": ["xnnpack"]}, ("npu", "xnnpack")),
        ({"place": {"act": "npu"}, "before": ["xnnpack"]}, "linear has to run elsewhere"),
        ({"place": {"act": "npu", "dense": "npu"}, "before": ["xnnpack"]}, ("npu", "npu")),
    ],
)
def test_the_users_choices_hold(options, expected):
    model = with_layer(lambda m, x: m.act(m.dense(x)))
    if isinstance(expected, str):
        with pytest.raises(offramp.OfframpError, match=expected):
            lowered(model, **options)
    else:
        assert tuple(placed(lowered(model, **options)).values()) == expected


def test_a_placed_node_that_no_pattern_takes_is_still_an_error():
    with pytest.raises(offramp.OfframpError, match=r"place= sends aten\.add"):
        lowered(nn.Sequential(net(lambda m, x: (x + x).sin())), place={"0": "npu"})


@pytest.mark.parametrize("scheme", ["weights", "int8"])
def test_a_quantized_pattern_gets_the_integers(scheme):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU("tanh"), nn.Linear(8, 8)).eval()
    x, options = randn(64, 8), {"quantize": scheme, "max_error": 0.1, "verify": True}
    program = offramp.lower(model, (x,), backends=["npu"], calibration=[(x,)], **options)
    assert owners(program) == ["npu"] and not program.plan.refusals
    (fused,) = (op for op in COMPILED[-1] if op.type == "dense_gelu")
    activations = "int8" if scheme == "int8" else "float32"
    assert [value.dtype for value in fused.inputs] == [activations, "int8", "float32"]
    work = {node.name: node.flops for node in program.plan.partitions[0].nodes}
    assert (work["linear"], work["gelu"]) == (2 * 64 * 8 * 8, 64 * 8)
    assert_close(program(x), model(x), 0.05)


def test_a_random_node_joins_no_pattern():
    model = as_module(lambda x: torch.rand_like(x).sin())
    assert owners(offramp.partition(model, (randn(8),), backends=["npu"])) == ["torch", "npu"]


def test_verify_holds_a_pattern_to_the_float_tolerance():
    model = with_layer(lambda m, x: gelu(m.dense(x)))
    program = lowered(model, npu={"wrong": "dense_gelu"}, verify=True)
    assert placed(program) == {"linear": "npu", "gelu": "torch"}
    assert [refusal.kind for refusal in program.plan.refusals] == ["wrong_result"]


def test_a_mask_may_enter_a_pattern_on_a_half_precision_engine():
    mask = torch.tensor([0, torch.finfo().min] * 4)
    lowered(lambda x, m: (x + m).softmax(-1), randn(3, 8), mask, npu={"largest": 65504.0})
    assert compiled() == ["add_softmax"]


def test_a_pattern_in_a_branch_with_a_dynamic_size():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda x: gelu(m.dense(x)), torch.sin, (x,))

    model = with_layer(forward)
    program = lowered(model, dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert "dense_gelu" in compiled()
    assert_close(program(torch.ones(5, 8)), model(torch.ones(5, 8)))


@pytest.mark.parametrize(
    "arguments",
    [
        {"pattern": [ops.Linear]},
        {"pattern": "aten.add.Tensor"},
        {"pattern": [ops.Linear, torch.relu]},
        {"pattern": [ops.Linear, ops.Rotary]},
        {"pattern": [ops.Conv, ops.Clamp], "channels_last": True},
        {},
    ],
)
def test_a_mistaken_pattern_is_an_error(arguments):
    def visitor(chain: Chain, graph):
        pass

    with pytest.raises(PluginError, match="pattern"):
        register_node_visitor(**arguments)(visitor)


def sliced(x, cos, sin):
    return x * cos + torch.cat((-x[..., 4:], x[..., :4]), dim=-1) * sin


def chunked(x, cos, sin):
    a, b = x.chunk(2, dim=-1)
    return sin * torch.cat((-b, a), dim=-1) + cos * x


def every_two(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2) * sin


def unbound(x, cos, sin):
    a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return x * cos + torch.stack([-b, a], dim=-1).flatten(3) * sin


def joined_halves(x, cos, sin):
    a, b = x.split(4, -1)
    return torch.cat((a * cos - b * sin, a * sin + b * cos), -1)


def joined_pairs(x, cos, sin):
    x = x.reshape(*x.shape[:-1], -1, 2)
    parts = [x[..., 0] * cos - x[..., 1] * sin, x[..., 1] * cos + x[..., 0] * sin]
    return torch.stack(parts, -1).flatten(3)


@pytest.mark.parametrize(
    "function", [sliced, chunked, every_two, unbound, joined_halves, joined_pairs]
)
def test_each_spelling_of_a_rotary_embedding_is_one_view(function):
    width = 4 if function in (joined_halves, joined_pairs) else 8
    length = torch.export.Dim.AUTO
    sizes = (({2: length}, {0: length}, {0: length}),)
    args = randn(2, 3, 5, 8), randn(5, width), randn(5, width)
    program = lowered(function, *args, dynamic_shapes=sizes, verify=True)
    assert owners(program) == ["npu"] and compiled() == ["rotary"] and not program.plan.refusals
    assert COMPILED[0][0].attributes["shared_angles"] == (width == 4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, c, s: x * c + torch.cat((x[..., 4:], -x[..., :4]), -1) * s,
        lambda x, c, s: x * c + torch.cat((-x[..., 2:], x[..., :2]), -1) * s,
        lambda x, c, s: x * c + torch.cat((-x[4:], x[:4]), 0) * s,
        lambda x, c, s: x * c + torch.cat((-s[..., 4:], x[..., :4]), -1) * s,
        lambda x, c, s: torch.add(x * c, torch.cat((-x[..., 4:], x[..., :4]), -1) * s, alpha=2),
        lambda x, c, s: (x * c + (r := torch.cat((-x[..., 4:], x[..., :4]), -1)) * s, r),
        lambda x, c, s: sliced(x, c[:, :1], s),
        lambda x, c, s: joined_halves(x, x.split(4, -1)[0], s[:, :4]),
    ],
)
def test_what_only_resembles_one_is_left_alone(function):
    lowered(function, randn(8, 8), randn(8, 8), randn(8, 8))
    assert "rotary" not in compiled()


@pytest.mark.parametrize(
    ("table", "shared"),
    [
        (lambda m, f: (torch.cat([f, f], -1).sin() * 0.5)[None], True),
        (lambda m, f: torch.cat([f, f.sin()], -1), False),
        (lambda m, f: torch.cat([f, f], -1) * m.weights, False),
        (lambda m, f: m.weights[:4].tile(2), True),
        (lambda m, f: m.weights, False),
    ],
)
def test_shared_angles_are_reported_only_when_certain(table, shared):
    model = net(lambda m, x, f: sliced(x, t := table(m, f), t), weights=nn.Parameter(randn(8)))
    lowered(model, randn(2, 5, 8), randn(5, 4))
    (op,) = (op for partition in COMPILED for op in partition if op.type == "rotary")
    assert op.attributes["shared_angles"] == shared


def test_a_visitor_object_may_have_a_pattern_without_being_registered(monkeypatch):
    class DenseGelu(NodeVisitor):
        pattern = (ops.Linear, ops.Unary)

        def define_node(self, node, graph):
            npu_backend.dense_gelu(node, graph)

    monkeypatch.setattr(npu_backend, "visitors_in", lambda _: [DenseGelu()])
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU("tanh")).eval(), randn(3, 8)
    program = offramp.lower(model, (x,), backends=["npu"])
    assert owners(program) == ["npu"]
    assert_close(program(x), model(x))


@pytest.mark.parametrize("is_private", [True, False])
def test_a_quantized_pattern_may_end_in_float(is_private):
    def forward(m, x):
        hidden = m.dense(x)
        return gelu(hidden) if is_private else gelu(hidden) * hidden.sin()

    model, x = net(forward, dense=nn.Linear(8, 8)).eval(), randn(64, 8)
    options = {"quantize": "int8", "calibration": [(x,)], "max_error": 0.1, "verify": True}
    program = offramp.lower(model, (x,), backends=["npu"], **options)
    fused = [op for ops_ in COMPILED for op in ops_ if op.type == "dense_gelu"]
    if is_private:
        assert owners(program) == ["npu"] and not program.plan.refusals
        assert (fused[-1].inputs[0].dtype, fused[-1].outputs[0].dtype) == ("int8", "float32")
    else:
        assert not fused and "is also read by sin" in program.plan.refusals[0].reason
    assert_close(reloaded(program)(x), model(x), 0.05)
