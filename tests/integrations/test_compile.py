"""`torch.compile(model, backend="offramp")`, against eager."""

import copy
import gc
import logging
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import offramp

pytestmark = pytest.mark.filterwarnings("error:offramp ", "error:the export holds")


@pytest.fixture(autouse=True)
def plans(caplog):
    """Gives the plan of each lowering so far."""
    torch.compiler.reset()
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "offramp")
    with torch.no_grad():
        yield lambda: [r.args[0] for r in caplog.get_records("call") if r.name == "offramp"]


def compiled(model, dynamic=None, **options):
    options = {"backends": ["xnnpack"], **options}
    return torch.compile(model, backend="offramp", dynamic=dynamic, options=options)


def owners(plan):
    return [partition.backend for partition in plan.partitions]


def mlp():
    return nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4)).eval()


def test_weights_are_frozen_and_lowered_once(plans):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval()
    model[1].running_mean.normal_()
    fast = compiled(model, fallback=False)
    for x in torch.randn(3, 1, 3, 8, 8):
        assert_close(fast(x), model(x))
    (plan,) = plans()
    assert owners(plan) == ["xnnpack"]
    assert len(plan.partitions[0].inputs) == 1
    assert {node.module for node in plan.partitions[0].nodes} == {"0", "1", "2"}


def test_options_are_lowers_and_the_plan_names_modules_and_lines(plans):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([mlp()])

        def forward(self, x):
            return self.blocks[0](x).sigmoid()

    model, x = Net().eval(), torch.randn(2, 32)
    for exclusion in "blocks.0.1", nn.GELU:
        assert_close(compiled(model, exclude_modules=[exclusion], threads=1)(x), model(x))
        assert owners(plans()[-1]) == ["xnnpack", "torch", "xnnpack"]
    line = Net.forward.__code__.co_firstlineno + 1
    assert plans()[-1].partitions[-1].nodes[-1].source == f"test_compile.py:{line}"
    advice = {"backend": "are backends", "calibration": "fullgraph=True", "metric": "max_error"}
    for name, words in advice.items():
        with pytest.raises(Exception, match=words):
            compiled(model, **{name: []})(x)
    with pytest.raises(offramp.OfframpError, match="no backend is named 'absent'"):
        compiled(model, backends=["absent"])(x)


CHANGES = {
    "in place": lambda model: model[0].weight[7, 9].add_(5),
    "load_state_dict": lambda model: model.load_state_dict(mlp().state_dict()),
    "assigned": lambda model: model.load_state_dict(mlp().state_dict(), assign=True),
    "replaced": lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(32, 32))),
    "data replaced": lambda model: setattr(model[0].weight, "data", torch.randn(32, 32)),
    "data scaled": lambda model: model[0].weight.data.mul_(2),
    "one weight through data": lambda model: model[0].weight.data[7, 9].add_(5),
    "one bias through data": lambda model: model[0].bias.data[20].add_(3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_weights_is_noticed(change, plans):
    model, x = mlp(), torch.randn(2, 32)
    fast = compiled(model)
    before = fast(x)
    CHANGES[change](model)
    assert not torch.allclose(model(x), before)
    assert_close(fast(x), model(x))
    assert_close(fast(x), model(x))
    assert list(map(owners, plans())) == [["xnnpack"]] * 2


@pytest.mark.parametrize("inference", [False, True])
def test_the_smallest_unmarked_write_to_a_large_weight_is_noticed(inference, plans):
    with torch.inference_mode(inference), torch.no_grad():
        model, ids = nn.Embedding(1000, 128).eval(), torch.tensor([7, 300])
        fast, array = compiled(model), model.weight.detach().numpy()
        fast(ids)
        model.weight.data[7, 5] = 5
        assert_close(fast(ids), model(ids), rtol=0, atol=0)
        array.view(np.uint32)[300, 77] ^= 1
        for _ in range(2):
            assert_close(fast(ids), model(ids), rtol=0, atol=0)
    assert len(plans()) == 3


def test_a_write_to_a_strided_weight_is_noticed():
    model, x = nn.Linear(32, 4).eval(), torch.randn(2, 32)
    model.weight = nn.Parameter(torch.randn(4, 64)[:, ::2])
    fast = compiled(model)
    fast(x)
    model.weight.data[2, 9] += 5
    assert_close(fast(x), model(x))


def test_a_write_to_a_weight_that_dynamo_froze_is_noticed():
    model, x = mlp(), torch.randn(2, 32)
    with torch._inductor.config.patch(freezing=True):
        fast = compiled(model)
        fast(x)
        model[0].weight[7, 9] += 5
        assert_close(fast(x), model(x))


def test_without_compare_weights_only_versions_are_checked(plans):
    model, x = mlp(), torch.randn(2, 32)
    fast = compiled(model, compare_weights=False)
    before = fast(x)
    model[0].weight.data[7, 9] += 5
    assert_close(fast(x), before)
    torch.autograd.graph.increment_version(model[0].weight)
    assert_close(fast(x), model(x))
    assert len(plans()) == 2
    with pytest.raises(Exception, match="must be True or False"):
        compiled(model, compare_weights="no")(x)


def test_a_later_input_may_be_a_view_of_a_weight():
    model = nn.Module()
    model.rows = nn.Buffer(torch.zeros(2, 3))
    fast = compiled(lambda x: x.add_(1) + model.rows.sum())
    assert fast(torch.zeros(3)).tolist() == [1, 1, 1]
    with pytest.warns(UserWarning, match="shares memory"):
        assert fast(model.rows[0]).tolist() == [4, 4, 4]


def test_inference_mode(plans):
    with torch.inference_mode():
        model, x = mlp(), torch.randn(2, 32)
        fast = compiled(model)
        assert_close(fast(x), model(x))
        model[0].weight.mul_(2)
        assert_close(fast(x), model(x))
    assert len(plans()) == 2


@pytest.mark.parametrize("compare", [True, False])
def test_a_cache_that_one_graph_updates_in_inference_mode_is_seen_by_the_next(compare):
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Buffer(torch.zeros(64, 2048))

        def forward(self, x, position):
            self.rows.index_copy_(0, position, x)
            torch._dynamo.graph_break()
            return self.rows.sum(0) + x

    with torch.inference_mode():
        fast, x = compiled(Cache(), compare_weights=compare), torch.ones(1, 2048)
        assert [fast(x, torch.tensor([row])).unique().item() for row in (3, 4)] == [2, 3]


def test_numpy_arrays_are_inputs(plans):
    fast = compiled(lambda x: np.tanh(x) + 1)
    for x in np.float32([[1, 2, 3], [4, 5, 6]]):
        assert_close(fast(x), np.tanh(x) + 1)
    assert len(plans()) == 1


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, unused, x, *, extra):
        return self.layers(x + extra["shift"])


@pytest.mark.parametrize("kind", ["by position", "by keyword"])
def test_calibration_gives_the_program_that_lower_would(kind, plans):
    data = torch.randn(4, 8, 32) * 5
    if kind == "by position":
        model, calibration = mlp(), [(x,) for x in data]
        args, kwargs = (data[0] / 5,), {}
    else:
        model = Scaled().eval()
        calibration = [{"unused": x + 9, "x": x, "extra": {"shift": x[0] + 0}} for x in data]
        args, kwargs = (data[1], data[0] / 5), {"extra": {"shift": data[2, 0]}}
    options = {"backends": ["xnnpack"], "quantize": "int8", "max_error": 0.1}
    options["calibration"] = calibration
    fast = torch.compile(model, backend="offramp", fullgraph=True, options=options)
    program = offramp.lower(model, args, kwargs, **options)
    assert_close(fast(*args, **kwargs), program(*args, **kwargs), rtol=0, atol=0)
    assert plans()[0].quantization.layers == 2


def test_quantize_leaves_a_graph_without_layers_in_float(plans):
    model, x = mlp(), torch.randn(2, 32)

    def split(x):
        x = torch.sigmoid(x)
        torch._dynamo.graph_break()
        return model(x)

    assert_close(compiled(split, quantize="int8-dynamic")(x), split(x), rtol=0, atol=0.02)
    without_layers, with_layers = plans()
    assert owners(without_layers) == owners(with_layers) == ["xnnpack"]
    assert without_layers.quantization is None and with_layers.quantization.layers == 2


def test_quantize_is_an_error_if_the_full_graph_has_no_layer():
    options = {"backends": ["xnnpack"], "quantize": "int8-dynamic"}
    fast = torch.compile(lambda x: x.sigmoid(), backend="offramp", fullgraph=True, options=options)
    with pytest.raises(offramp.OfframpError, match="Leave quantize out"):
        fast(torch.randn(2, 32))


def test_parameters_that_keep_changing_become_inputs(plans):
    model, x = mlp(), torch.randn(2, 32)
    fast = compiled(model)
    with pytest.warns(UserWarning, match="keep changing"):
        for _ in range(8):
            model[2].bias.add_(1)
            assert_close(fast(x), model(x))
    assert len(plans()) == 4


def test_instances_that_share_a_graph_keep_their_own_weights_and_can_be_freed(plans):
    models, x = [mlp(), mlp(), mlp()], torch.randn(2, 32)
    call = compiled(lambda model, x: model(x))
    for lowerings in 3, 6:
        for index in 0, 1, 2:
            models[index].load_state_dict(mlp().state_dict())
        for index in 0, 1, 2, 0, 1, 2:
            assert_close(call(models[index], x), models[index](x))
        assert len(plans()) == lowerings
    memory = StorageWeakRef(models.pop()[0].weight.untyped_storage())
    gc.collect()
    assert memory.expired()
    assert_close(call(models[0], x), models[0](x))
    assert len(plans()) == 6


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.total, self.last = nn.Buffer(torch.zeros(4)), nn.Buffer(torch.zeros(4))

    def forward(self, x):
        x.mul_(2)
        self.total += x.sum(0)
        self.last = self.last + x[0]
        return self.norm(self.layer(x)) + self.total + self.last


@pytest.mark.parametrize("training", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_buffers_and_inputs_are_mutated_as_in_eager(training, plans):
    model = Stateful().train(training)
    twin, fast = copy.deepcopy(model), compiled(model)
    counts = []
    for x in torch.randn(12, 3, 4):
        x, same = x.clone(), x.clone()
        assert_close(fast(x), twin(same))
        assert_close(x, same)
        assert_close(model.state_dict(), twin.state_dict())
        counts.append(len(plans()))
    assert counts[-3] == counts[-1], "a buffer that each call replaces is lowered for ever"
    assert "xnnpack" in owners(plans()[-1])


def test_graph_breaks_keep_aliases_strides_and_grad_mode(plans):
    layer = nn.Linear(4, 4)

    def function(x):
        row = x[1].add_(1)
        hidden = layer(x).relu_()
        first, (left, _) = hidden[:, 0], hidden.chunk(2, 1)
        turned = (hidden * 2).t()
        torch._dynamo.graph_break()
        row.mul_(3)
        first.sub_(1)
        torch._dynamo.graph_break()
        if hidden.sum() > -100:
            return layer(hidden), left, turned.t().view(-1), x
        return None

    x = torch.randn(3, 4)
    assert_close(compiled(function)(x.clone()), function(x.clone()))
    assert sum("xnnpack" in owners(plan) for plan in plans()) >= 2

    def switch(x):
        y = x + 1
        torch.set_grad_enabled(True)
        return y

    compiled(switch)(x)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("dynamic", [pytest.param(None, marks=pytest.mark.slow), True])
def test_dynamic_sizes_integers_and_floats(dynamic, plans):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).eval()

    def function(x, count, scale):
        batch, length, _ = x.shape
        y = model(x).view(batch * length, -1) * scale
        return y + count, y[: length - 1], batch * count

    fast = compiled(function, dynamic)
    for step in range(2, 11):
        args = torch.randn(step + 9, step + 20, 8), step, 0.5 if step < 5 else step / 7
        assert_close(fast(*args), function(*args))
        if step == 4:
            assert len(plans()) == (1 if dynamic else 2)
    assert len(plans()) <= 6
    assert all("xnnpack" in owners(plan) for plan in plans())


def test_strides_decide_what_is_a_copy_as_in_eager():
    def function(x):
        wide = x.contiguous().add_(1).expand(2, -1, -1)
        return wide, torch.vmap(torch.dot)(x, x)

    fast = compiled(function, dynamic=True)
    for take in lambda base: base[:, 2:6], lambda base: base:
        base = torch.randn(3, 8)
        same = base.clone()
        assert_close(fast(take(base)), function(take(same)), check_stride=True)
        assert_close(base, same)


def test_gradients_come_from_pytorch_with_a_warning(plans):
    model, x = mlp(), torch.randn(2, 32)
    fast = compiled(model)
    with torch.enable_grad():
        with pytest.warns(UserWarning, match="gradients are needed"):
            got = torch.autograd.grad(fast(x).sum(), model[0].weight)
        assert_close(got, torch.autograd.grad(model(x).sum(), model[0].weight))
        assert not plans()
        assert_close(compiled(torch.no_grad()(lambda x: model(x)))(x), model(x))
    assert_close(fast(x), model(x))
    assert len(plans()) == 2


def test_what_a_program_cannot_do_runs_in_pytorch_with_a_warning():
    x = torch.randn(2, 32)
    with pytest.warns(UserWarning, match="not on the CPU"):
        assert compiled(lambda x: (x + 1).to("meta"))(x).is_meta

    def overlapping(a, b):
        return a.add_(1) + b

    base, same = torch.arange(4.0), torch.arange(4.0)
    with pytest.warns(UserWarning, match="shares memory"):
        assert_close(compiled(overlapping)(base[:3], base[1:]), overlapping(same[:3], same[1:]))
    assert_close(base, same)

    def reshaping(x):
        y = x + 1
        return y[0], y.unsqueeze_(0)

    with pytest.warns(UserWarning, match="shape of a tensor in place"):
        assert_close(compiled(reshaping)(x), reshaping(x))

    model = nn.Module()
    model.whole = nn.Buffer(torch.zeros(4))
    model.part = nn.Buffer(model.whole[:2])
    with pytest.warns(UserWarning, match="shares memory"):
        total = compiled(lambda: model.whole.add_(1).sum() + model.part.sum())
        assert [total(), total()] == [6, 12]


@pytest.mark.slow
def test_no_import_is_needed():
    script = """
import sys, torch
with torch.no_grad():
    assert torch.compile(torch.relu, backend="offramp")(torch.tensor([-1., 2])).tolist() == [0, 2]
assert "offramp._program" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_an_unmodified_classification_pipeline(plans):
    from transformers import pipeline

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classify = pipeline("text-classification", name)
    texts = ["Good.", "A dull, slow film.", "I would gladly watch all of it again tomorrow."]
    expected = classify(texts)
    classify.model = compiled(classify.model)
    for got, wanted in zip(classify(texts), expected, strict=True):
        assert got == {"label": wanted["label"], "score": pytest.approx(wanted["score"], abs=1e-5)}
    assert len(plans()) == 2
    assert all(plan.to_dict()["backends"]["xnnpack"]["share"] > 0.99 for plan in plans())


@pytest.mark.slow
def test_an_unmodified_generation_pipeline(plans):
    from transformers import pipeline

    generate = pipeline("text-generation", "distilbert/distilgpt2")
    settings = {"max_new_tokens": 8, "do_sample": False}
    expected = generate("The road turned", **settings)
    generate.model.forward = compiled(generate.model.forward)
    assert generate("The road turned", **settings) == expected
    assert 1 <= len(plans()) <= 3
    assert all(plan.to_dict()["backends"]["xnnpack"]["share"] > 0.99 for plan in plans())
