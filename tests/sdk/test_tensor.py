"""The SDK's `Tensor` notation, and its helpers for subgraphs and quantization."""

import math

import numpy as np
import pytest
import torch

import lowering_checks
import offramp
from offramp._plugin.discovery import plugin
from offramp.sdk import (
    FLOAT16_MAX,
    Builder,
    NodeVisitor,
    Op,
    Quantization,
    Refused,
    Subgraph,
    Tensor,
    Value,
    ops,
)


@torch.library.custom_op("sdk_tensor::formula", mutates_args=())
def formula(x: torch.Tensor) -> torch.Tensor:
    y = (2 - x) * x.sigmoid() + 3 / (x.abs() + 1) - (-x).clamp(0, 1) ** 2
    y = y.maximum(x) / 2 - y.mean(-1, keepdim=True)
    y = torch.cat([y[..., 1:], y[..., :1]], -1).permute(2, 1, 0).reshape(x.shape)
    return y + x[..., :1].expand(x.shape)


formula.register_fake(torch.empty_like)


class FormulaVisitor(NodeVisitor):
    def define_node(self, node, graph):
        x = Tensor(graph, node["x"])
        y = (2 - x) * x.unary("sigmoid") + 3 / (abs(x) + 1) - (-x).clamp(0, 1) ** 2
        y = y.maximum(x) / 2 - y.reduce("mean", [-1])
        y = Tensor.concat([y.slice(-1, 1, 3), y.slice(-1, 0, 1)], -1)
        y = y.permute([-1, 1, 0]).reshape(x.shape)
        (y + x.slice(-1, 0, 1).expand(x.shape)).store(node.output)


@pytest.mark.parametrize(("backend", "dynamic"), [("xnnpack", False), ("mps", True)])
def test_a_formula_runs_through_a_backends_own_visitors(backend, dynamic, monkeypatch):
    visitors = plugin(backend).visitors
    monkeypatch.setitem(visitors, "sdk_tensor.formula.default", [(FormulaVisitor(), "test")])

    class Model(torch.nn.Module):
        def forward(self, x):
            return formula(x)

    x = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))
    shapes = [{0: torch.export.Dim("batch")}] if dynamic else None
    model = Model().eval()
    program = offramp.lower(model, (x,), backends=[backend], simulate=True, dynamic_shapes=shapes)
    assert lowering_checks.owners(program) == [backend]
    lowering_checks.assert_close(program(x), formula(x))


@pytest.fixture
def views():
    return []


@pytest.fixture
def graph(views):
    return Builder(None, "node", lambda view: views.append(view) or [], False, {})


def test_store_copies_only_a_value_that_is_already_written(graph, views):
    x, first, second = (Value("float32", (2, 3)) for _ in range(3))
    y = Tensor(graph, x) + 1
    assert not views
    y.store(first)
    y.store(second)
    assert [(type(v), v.output) for v in views] == [(ops.Binary, first), (ops.Reshape, second)]
    assert views[1].input is first


def test_masks_broadcast_and_choose_the_right_branch(graph, views):
    x, y = Tensor(graph, Value("float32", (3,))), Tensor(graph, Value("float32", (2, 1)))
    mask = (x < y) & x.ne(0)
    assert (mask.dtype, mask.shape) == ("bool", (2, 3))
    assert x.where(mask, y).value.shape == x.masked_fill(mask, y).value.shape == (2, 3)
    assert [view.function for view in views[:3]] == ["lt", "ne", "logical_and"]
    assert [view.if_true for view in views[3:]] == [x.value, y.value]
    with pytest.raises(TypeError, match="where"):
        bool(mask)


@pytest.mark.parametrize("number", [0.5, 300, math.inf, math.nan])
def test_a_number_that_an_integer_tensor_cannot_hold_is_refused(graph, number):
    with pytest.raises(Refused, match="does not fit int8"):
        Tensor(graph, Value("int8", (2,))) * number


def test_a_constant_is_rearranged_without_an_operation(graph, views):
    data = np.arange(6, dtype=np.float32)
    moved = Tensor(graph, Value.of(data)).reshape((2, 3)).permute((1, 0))
    assert np.array_equal(moved.value.data, data.reshape(2, 3).T)
    assert not views


def test_moves_keep_the_quantization_and_a_cast_drops_it(graph):
    qparams = Quantization(scale=np.full((1, 1), 0.5), zero_point=np.zeros((1, 1)), minimum=0)
    x = Tensor(graph, Value("int8", (2, 3), quantization=qparams))
    taken = x.take([2, 0], -1).around(0).value
    assert taken.shape == (1, 2, 2)
    assert taken.quantization.is_same_as(qparams)
    assert x.to("float32").value.quantization is None
    assert qparams.integer_range("int8") == (0, 127)


def test_without_copies():
    x, a, b, c, d, out, again = (Value("float32", (6,)) for _ in range(7))
    matrix = Value("float32", (2, 3))
    steps = [
        *(("reshape", x, matrix), ("reshape", matrix, a), ("exp", a, b), ("reshape", b, c)),
        *(("log", c, d), ("reshape", d, out), ("reshape", d, again)),
    ]
    graph = Subgraph((x,), (out, again), tuple(Op(t, (i,), (o,)) for t, i, o in steps))
    left = [(op.type, *op.inputs, *op.outputs) for op in graph.without_copies("reshape").ops]
    assert left == [("exp", x, b), ("log", b, out), ("reshape", out, again)]


def test_float16_max():
    assert np.finfo(np.float16).max == FLOAT16_MAX
