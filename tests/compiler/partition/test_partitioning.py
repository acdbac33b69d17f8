"""Claims, the order of backends, exclusions, and what the plan says."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import offramp
from cases import net, trained
from lowering_checks import as_module, assert_close, lower_all, owners, reloaded
from offramp._plugin import discovery
from offramp._runtime.steps import delegate_for
from offramp.sdk import NodeVisitor
from toy_backend import toy_installed  # noqa: F401


def lowered(function, *args, **options):
    module = as_module(function)
    program = offramp.lower(module, args, **options)
    assert_close(program(*args), module(*args))
    return program


def ops_on(program, backend):
    parts = [part for part in program.plan.partitions if part.backend == backend]
    return [node.op for part in parts for node in part.nodes]


def reasons(program):
    return [refusal.reason for refusal in program.plan.refusals]


def test_backends_are_tried_in_order():
    def forward(x):
        return x.sin().sigmoid().lgamma().cos()

    program = lowered(forward, randn(3), backends=["toy", "xnnpack"])
    assert owners(program) == ["toy", "xnnpack", "torch", "toy"]
    assert owners(lowered(forward, randn(3), backends=["xnnpack", "toy"])) == [
        "xnnpack",
        "torch",
        "xnnpack",
    ]


def test_the_default_is_what_runs_natively_by_priority():
    assert set(owners(lowered(nn.Linear(3, 2), randn(1, 3)))) <= {"xnnpack", "mps", "toy"}


def test_a_field_that_the_visitor_never_read_refuses_the_node():
    assert owners(lowered(F.leaky_relu, randn(9), backends=["toy"])) == ["toy"]
    program = lowered(lambda x: F.leaky_relu(x, 0.3), randn(9), backends=["toy"])
    assert "toy" not in owners(program)
    assert "slope=0.3" in reasons(program)[0]


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (randn(3).double(), "dtype float64"),
        (randn(1, 1, 1, 1, 2), "rank 5"),
        (randn(0, 2), "empty tensor"),
    ],
)
def test_declared_limits_refuse_with_a_reason(x, reason):
    assert reason in reasons(lowered(torch.sin, x, backends=["toy"]))[0]


def test_dynamic_shapes_go_to_a_backend_that_takes_them():
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = lowered(
        nn.Linear(2, 2), randn(3, 2), backends=["toy", "xnnpack"], dynamic_shapes=shapes
    )
    assert owners(program) == ["xnnpack"]
    assert "dynamic shape" in reasons(program)[0]


def test_a_run_time_value_used_as_a_constant_refuses():
    program = lowered(F.linear, randn(2, 3), randn(4, 3), backends=["toy"])
    assert "must be a constant" in reasons(program)[0]


def test_the_vendors_validator_gives_its_reason():
    program = lowered(torch.sin, randn(3), backends=[offramp.backend("toy", invalid="sin")])
    assert reasons(program) == ["the validator dislikes sin"]


def test_a_decomposition_is_kept_only_whole():
    assert owners(
        lowered(lambda x, y: x.add(y, alpha=2), randn(3), randn(3), backends=["toy"])
    ) == ["toy"]
    program = lowered(F.mish, randn(3), backends=["toy"])
    assert ops_on(program, "torch") == ["aten.mish.default"]
    assert "in its decomposition" in reasons(program)[0]


@pytest.mark.parametrize(
    ("bug", "message"),
    [("raise", "KeyError"), ("forget", "neither refused"), ("dangle", "nothing wrote")],
)
def test_a_visitors_bug_is_never_reported_as_a_refusal(bug, message):
    with pytest.raises(offramp.OfframpError, match=message):
        lowered(torch.sin, randn(3), backends=[offramp.backend("toy", bug=bug)])


def test_a_partition_that_only_moves_data_leaves_the_engine():
    program = lowered(lambda x: x.t().reshape(-1).lgamma(), randn(3, 2), backends=["xnnpack"])
    assert owners(program) == ["host", "torch"]
    assert "only move data" in reasons(program)[-1]


def test_masks_stay_on_the_host_and_are_made_once():
    def forward(x, keep):
        for _ in range(3):
            x = F.scaled_dot_product_attention(x, x, x, keep[:, None, None] > 0)
        return x

    program = lowered(
        forward, randn(2, 2, 3, 4), torch.tensor([[1, 1, 0], [0, 0, 0]]), backends=["xnnpack"]
    )
    assert owners(program) == ["host", "xnnpack"]
    assert len(program.plan.partitions[0].outputs) == 2


def test_a_mask_drops_nan_where_the_engine_has_no_select():
    x, mask = randn(2, 4, 5), randn(4, 5) > 0
    x[:, mask] = torch.nan
    program = lower_all(lambda x, mask: x.masked_fill(mask, -1e4), x, mask, backend="enn")
    assert owners(program) == ["host"]


def test_layout_changes_cancel_between_convolutions():
    def forward(m, x):
        y = F.pad(m.a(x).sigmoid(), (1, 0))
        return m.b(torch.cat([y, y[:, :2] * 2], 1)).mean((2, 3))

    program = lowered(
        net(forward, a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(6, 2, 2)),
        randn(2, 3, 5, 6),
        backends=["xnnpack"],
    )
    (step,) = program._forward._executable.main.steps
    ops = delegate_for(step, program._forward._executable.weights).graph().ops
    assert sum("transpose" in op.type for op in ops) == 1
    names = {node.name for node in program.plan.partitions[0].nodes}
    assert {op.origin for op in ops} <= names


def block():
    layers = nn.Conv2d(2, 3, 1), trained(nn.BatchNorm2d(3)), nn.ReLU(), nn.Conv2d(3, 2, 1)
    return nn.Sequential(nn.Sequential(*layers), nn.Tanh()).eval()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"exclude_ops": ["aten.relu"]}, ["relu"]),
        ({"exclude_ops": "batch_norm"}, ["batch_norm"]),
        ({"exclude_ops": [torch.ops.aten.tanh.default, torch.ops.aten.relu]}, ["relu", "tanh"]),
        ({"exclude_ops": torch.ops.aten.relu}, ["relu"]),
        ({"exclude_ops": {"relu": "too slow"}.keys()}, ["relu"]),
        ({"exclude_modules": ["0.3"]}, ["conv2d"]),
        ({"exclude_modules": ["0"]}, ["conv2d", "batch_norm", "relu", "conv2d"]),
        ({"exclude_modules": ["*.2"]}, ["relu"]),
        ({"exclude_modules": [nn.Conv2d]}, ["conv2d", "conv2d"]),
    ],
)
def test_exclusions(options, expected):
    program = lowered(block(), randn(1, 2, 3, 3), backends=["xnnpack"], **options)
    assert [op.split(".")[1] for op in ops_on(program, "torch")] == expected
    assert set(reasons(program)) == {f"excluded by {next(iter(options))}"}


def test_an_excluded_module_takes_its_control_flow_along():
    gate = as_module(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    plan = offramp.partition(
        nn.Sequential(gate).eval(), (randn(3),), backends=["xnnpack"], exclude_modules=["0"]
    )
    assert owners(plan) == ["torch"] * 3


def test_a_module_can_be_excluded_as_an_object():
    model = block()
    program = lowered(model, randn(1, 2, 3, 3), backends=["xnnpack"], exclude_modules=[model[1]])
    assert ops_on(program, "torch") == ["aten.tanh.default"]


@pytest.mark.parametrize("options", [{"exclude_ops": ["rellu"]}, {"exclude_modules": [nn.GELU]}])
def test_an_exclusion_that_matches_nothing_warns(options):
    with pytest.warns(UserWarning, match="matches no node"):
        lowered(block(), randn(1, 2, 3, 3), backends=["xnnpack"], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"backends": ["toy"], "fallback": False},
            r"(?s)fallback=False.*aten.conv2d.*toy: no visitor",
        ),
        ({"backends": ["xnpack"]}, "installed ones are .*xnnpack"),
        ({"backends": ["toy", "toy"]}, "listed twice"),
        ({"backends": ["torch", "toy"]}, "always come last"),
        ({"backends": [3]}, "takes names"),
        ({"exclude_ops": [torch.relu]}, "exclude_ops takes names"),
        ({"exclude_modules": [nn.ReLU()]}, "exclude_modules takes paths"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(offramp.OfframpError, match=message):
        offramp.partition(block(), (randn(1, 2, 3, 3),), **options)


def test_an_exported_program_takes_no_examples():
    x = randn(1, 2, 3, 3)
    with pytest.raises(offramp.OfframpError, match="already has its inputs"):
        offramp.partition(torch.export.export(block(), (x,)), (x,))


def test_a_program_owns_its_weights():
    model, x = (
        net(lambda m, x: (m.fc(x) * m.gain, m.gain), fc=nn.Linear(3, 3), gain=randn(3)).eval(),
        randn(2, 3),
    )
    program = offramp.lower(model, (x,), backends=["xnnpack"])
    expected = [y.clone() for y in model(x)]
    for weight in model.state_dict().values():
        weight.zero_()
    assert_close(list(program(x)), expected)


def test_the_plan_fits_a_screen_and_survives_saving():
    class Layer(nn.Module):
        def forward(self, x):
            return (x.sin() + 2).lgamma()

    program = lowered(nn.Sequential(*(Layer() for _ in range(40))), randn(3), backends=["toy"])
    text = str(program.plan)
    assert len(text.splitlines()) <= 40 and max(map(len, text.splitlines())) <= 120
    assert "80 partitions" in text and "lgamma x40 in " in text
    refusal = program.plan.refusals[0]
    assert refusal.node.module == "0"
    assert refusal.node.source.partition(":")[0] == "test_partitioning.py"
    loaded = reloaded(program).plan
    assert json.loads(json.dumps(loaded.to_dict())) == program.plan.to_dict()
    assert sum(entry["share"] for entry in loaded.to_dict()["backends"].values()) == pytest.approx(
        1
    )
    with pytest.raises(offramp.OfframpError, match="lowered already"):
        loaded.lower()


def test_a_plan_keeps_the_state_that_it_was_made_with():
    model, x = net(lambda m, x: m.total.add_(x) * 2, total=torch.zeros(2)).eval(), torch.ones(2)
    plan = offramp.partition(model, (x,), backends=["xnnpack"])
    expected = model(x)
    assert_close(plan.lower()(x), expected)


def test_a_custom_op_whose_result_is_unread_never_reaches_a_visitor(monkeypatch):
    @torch.library.custom_op("partitioning::wave", mutates_args=())
    def wave(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    class Wave(NodeVisitor):
        def define_node(self, node, graph):
            graph.add("sin", [node["x"]], [node.output])

    wave.register_fake(torch.empty_like)
    visitors = discovery.plugin("toy").visitors
    monkeypatch.setitem(visitors, "partitioning.wave.default", [(Wave(), "offramp")])
    assert owners(lowered(lambda x: wave(x), randn(3), backends=["toy"])) == ["toy"]
    program = lowered(lambda x: (wave(x), x.cos())[1], randn(3), backends=["toy"])
    assert ops_on(program, "torch") == ["partitioning.wave.default"]


def test_bad_threads_are_refused_before_the_export():
    with pytest.raises(offramp.OfframpError, match="threads must be"):
        offramp.lower(as_module(lambda x: 1 / 0), (randn(1),), threads=0)


def test_a_backend_is_configured_by_one_name():
    with pytest.raises(offramp.OfframpError, match="one name"):
        offramp.backend(["toy"])


@pytest.mark.parametrize(
    ("function", "options", "kind"),
    [
        (torch.lgamma, {}, "no_visitor"),
        (lambda x: x.double().sin(), {}, "unsupported"),
        (torch.sin, {"exclude_ops": ["sin"]}, "excluded"),
        (lambda x: x.nonzero(), {}, "data_dependent"),
        (lambda x: x.t(), {}, "not_worthwhile"),
    ],
)
def test_a_refusal_has_a_kind_that_is_saved(function, options, kind):
    program = reloaded(lowered(function, randn(2, 3), backends=["xnnpack"], **options))
    assert {refusal.kind for refusal in program.plan.refusals} == {kind}


def test_an_excluded_path_that_names_no_module_is_an_error():
    model, x = nn.Sequential(nn.ReLU(), nn.Identity()).eval(), randn(3)
    with pytest.raises(offramp.OfframpError, match="'relu' matches no node, and none of model"):
        offramp.partition(model, (x,), backends=["xnnpack"], exclude_modules=["relu"])
    with pytest.warns(UserWarning, match="'1' matches no node"):
        offramp.partition(model, (x,), backends=["xnnpack"], exclude_modules=["1"])
