"""Single operators against PyTorch, and what the serializer and the adapter promise."""

import numpy as np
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
