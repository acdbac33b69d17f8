"""Single operators against PyTorch, and what the serializer and the adapter promise."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import offramp
from offramp.testing import assert_conforms, conform, operators

X = torch.linspace(-3, 3, 96).reshape(1, 2, 6, 8)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def lower(model, *inputs, **options):
    return offramp.lower(model.eval(), inputs, backends=["onnxruntime"], fallback=False, **options)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: functional.max_pool2d(functional.pad(x - 4, (1, 1, 1, 1)), 3),
        lambda x: functional.layer_norm(x, (6, 8)),
        lambda x: torch.sigmoid(x - 20),
        lambda x: torch.where(x > 1, x.clamp(max=2), x.mean(-1, keepdim=True)),
        lambda x: torch.cat([x[..., 1::3], x], -1).log_softmax(2),
    ],
)
def test_is_delegated(function):
    assert assert_conforms("onnxruntime", function, X).outcome == "delegated"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.max_pool2d(x, 2, 1, 1),
        lambda x: (x.amax(-1), x.amin(-1), x.amax(), x.clamp(-1, 1), x.relu()),
        lambda x: functional.layer_norm(x, (8,)),
        lambda x: 1 / torch.where(x < 1, x, -x),
        lambda x: functional.scaled_dot_product_attention(X, x, X, is_causal=True)[0, 1],
        lambda x: functional.scaled_dot_product_attention(x[:, :1, :2], X[:, 1:], X[:, 1:]),
    ],
)
def test_special_values(function):
    x = X.clone()
    x[0, 0, :2], x[0, 0, 2, 3], x[0, 0, 3] = -torch.inf, torch.nan, x[0, 0, 3] * 1e25
    x[0, 1, 0, 0], x[0, 1, 5, 1] = -0.0, torch.nan
    program = lower(Function(function), X)
    assert [partition.backend for partition in program.plan.partitions] == ["onnxruntime"]
    torch.testing.assert_close(program(x), function(x), equal_nan=True)


def test_a_mean_of_millions_or_of_nothing():
    rows = {"x": {0: torch.export.Dim("rows")}}
    program = lower(Function(lambda x: x.mean(0)), torch.ones(3, 2), dynamic_shapes=rows)
    assert [partition.backend for partition in program.plan.partitions] == ["onnxruntime"]
    torch.testing.assert_close(program(torch.full((3_000_000, 2), 0.1)), torch.full((2,), 0.1))
    assert program(torch.ones(0, 2)).isnan().all()


@pytest.mark.slow
def test_a_sample_of_each_views_grid_conforms():
    conform("onnxruntime", operators("view.*"), samples=8).assert_ok()


@pytest.mark.parametrize("index", [-1, 50])
def test_an_index_out_of_range_is_an_error(index):
    program = lower(nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 4)), torch.tensor([1, 2]))
    assert [partition.backend for partition in program.plan.partitions] == ["onnxruntime"]
    with pytest.raises(offramp.InputError, match="out of data bounds"):
        program(torch.tensor([1, index]))


def test_the_session_has_the_threads_asked_for(monkeypatch):
    threads, session = [], onnxruntime.InferenceSession

    def spy(model, options, **keywords):
        threads.append(options.intra_op_num_threads)
        return session(model, options, **keywords)

    monkeypatch.setattr(onnxruntime, "InferenceSession", spy)
    lower(nn.Linear(8, 4), X, threads=3)(X)
    assert threads == [3]


def test_a_native_file_runs_without_offramp(tmp_path):
    model = nn.Linear(8, 64)
    (path,) = lower(model, X).export_native(tmp_path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (result,) = session.run(None, {"input.0": X.numpy()})
    np.testing.assert_allclose(result, model(X).detach(), atol=1e-5)


def native_ops(program, folder):
    (path,) = program.export_native(folder)
    return [node.op_type for node in onnx.load(path).graph.node]


def rotate_halves(x):
    angles = x[:, :1, :, :4].abs()
    angles = torch.cat([angles, angles], -1)
    return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()


def rotate_pairs(x):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], x[0, 0, :, :4].exp(), x[0, 1, :, :4].tanh()
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


@pytest.mark.parametrize("function", [rotate_halves, rotate_pairs])
def test_a_rotary_embedding_is_one_operator(function, tmp_path):
    sizes = {"x": {2: torch.export.Dim.AUTO}}
    program = lower(Function(function), X, dynamic_shapes=sizes)
    assert native_ops(program, tmp_path).count("RotaryEmbedding") == 1
    for x in X, X[:, :, :3], X[:, :, :0]:
        torch.testing.assert_close(program(x), function(x))


def test_integers_and_masks_in_the_whole_graph():
    def function(x):
        mask = (x != 0) & ~(x > 7)
        positions = mask.long().cumsum(0) * 2**40 - torch.arange(x.shape[0])
        return torch.where(mask, positions, -x), torch.full_like(x, 3) + x.shape[0]

    backend, x = offramp.backend("onnxruntime", whole_graph=True), torch.tensor([3, 0, 9, -4, 1])
    sizes = {"x": {0: torch.export.Dim("length")}}
    program = offramp.lower(
        Function(function).eval(), (x,), backends=[backend], dynamic_shapes=sizes
    )
    assert [partition.backend for partition in program.plan.partitions] == ["onnxruntime"]
    for given in x, x[:2]:
        torch.testing.assert_close(program(given), function(given))


def test_a_partition_with_too_many_weights_is_split():
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(5))).eval()
    backend = offramp.backend("onnxruntime", max_weight_mb=600e-6)
    program = offramp.lower(model, (X,), backends=[backend], fallback=False)
    assert [len(partition.nodes) for partition in program.plan.partitions] == [2, 2, 1]
    torch.testing.assert_close(program(X), model(X))


def test_a_node_that_the_session_rejects_is_named(monkeypatch):
    from offramp_onnxruntime import visitors

    sessions, session = [], onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda *a, **k: sessions.append(a) or session(*a, **k)
    )
    monkeypatch.setitem(visitors.UNARY, "tanh", "Not")  # It takes no floats.
    model = Function(lambda x: x.abs().exp().neg().tanh()).eval()
    program = offramp.lower(model, (X,), backends=["onnxruntime"], verify=True)
    assert [(r.node.name, r.kind) for r in program.plan.refusals] == [("tanh", "engine_error")]
    assert len(sessions) == 2
    torch.testing.assert_close(program(X), model(X))
