"""One quantizer for several methods, and `keep_float`, `place` and `metric`."""

import pytest
import torch
from torch import nn, randn

import offramp
from cases import net
from lowering_checks import owners, reloaded
from offramp._compiler.quantize.search import fewest_that_pass
from quantization_checks import ran_in_float, relative_l2

X = randn(8, 32, generator=torch.Generator().manual_seed(0))


class Translator(nn.Module):
    """`decode` reads what `encode` left. Both use `shared`, which is far the largest layer."""

    def __init__(self):
        super().__init__()
        self.shared = nn.Sequential(nn.Linear(32, 2048), nn.ReLU(), nn.Linear(2048, 32))
        self.read = nn.Linear(32, 32)
        self.register_buffer("memory", torch.zeros(8, 32))

    def encode(self, x):
        self.memory.copy_(self.shared(x) * 20)
        return x.sum()

    def decode(self, x):
        return self.shared(x) + self.read(self.memory)


def lower_translator(model, **options):
    methods = {name: offramp.Example((X,)) for name in ("encode", "decode")}
    return offramp.lower(model, methods=methods, backends=["xnnpack"], **options)


def translated(run):
    run.methods["encode"](X)
    return run.methods["decode"](X)


@torch.no_grad()
def expected_of(model):
    model.encode(X)
    result = model.decode(X)
    model.memory.zero_()
    return result


def float_modules(plan):
    nodes = (node for partition in plan.partitions for node in partition.nodes)
    return [node.module for node in nodes if node.name in plan.quantization.float_layers]


@pytest.mark.parametrize(("scheme", "share", "within"), [("int8", 0.45, 0.05), ("int4", 0.3, 0.2)])
def test_methods_share_integers_and_calibrate_on_written_state(scheme, share, within, tmp_path):
    model = Translator().eval()
    calibration = {"decode": [(X,), (randn(8, 32) * 2,)], "encode": [(X,)]}
    program = lower_translator(model, quantize=scheme, calibration=calibration)
    program.save(tmp_path / "q")
    assert (tmp_path / "q").stat().st_size < share * sum(p.nbytes for p in model.parameters())
    assert owners(program.methods["decode"]) == ["xnnpack"] and not ran_in_float(program)
    assert relative_l2(translated(reloaded(program)), expected_of(model)) < within


def test_a_budget_counts_error_that_arrives_through_state():
    model = Translator().eval()
    calibration = {"encode": [(X,)], "decode": [(X,)]}
    program = lower_translator(model, quantize="int4", calibration=calibration, max_error=0.003)
    assert relative_l2(translated(program), expected_of(model)) <= 0.003
    encode, decode = (float_modules(method.plan) for method in program.methods.values())
    assert encode and encode == [name for name in decode if name != "read"]


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([(X,)], "needs a dict with the calls of each method"),
        ({"encode": [(X,)]}, "calibration data for method 'decode'"),
        ({"encode": [(X,)], "decoder": [(X,)]}, "'decoder', which is not a method"),
        ({"encode": [(X,)], "decode": X}, r"argument tuples in calibration\['decode'\]"),
        ({"encode": [(X,)], "decode": [(X[:2],)]}, r"calibration\['decode'\] item 0 does not fit"),
    ],
)
def test_calibration_of_a_wrong_form(calibration, message):
    with pytest.raises(offramp.OfframpError, match=message):
        lower_translator(Translator().eval(), quantize="int8", calibration=calibration)


@pytest.mark.parametrize("rows", [1, 8])
def test_a_branch_that_calibration_misses_is_quantized_too(rows):
    model = net(lambda m, x: m.a(x) * (2 if x.shape[0] == 1 else 1), a=nn.Linear(32, 32)).eval()
    program = offramp.lower(
        model,
        (X,),
        dynamic_shapes=({0: torch.export.Dim.AUTO},),
        backends=["xnnpack"],
        quantize="int8",
        calibration=[(X[:rows],)],
    )
    assert len(program.methods["forward"].variants) == 2
    for partition in program.plan.partitions:
        assert "quant.quantize.default" in [node.op for node in partition.nodes]
    for x in (X[:1], X[:1].repeat(3, 1)):
        assert 0 < relative_l2(program(x), model(x).detach()) < 0.05


def test_budgets_hold_on_static_sizes():
    model, batch = nn.Linear(32, 32).eval(), torch.export.Dim("batch", max=64)
    program = offramp.lower(
        model,
        (X,),
        dynamic_shapes=({0: batch},),
        sizes={"batch": (4,)},
        backends=["xnnpack"],
        quantize="int8",
        calibration=[(X,), (X[:4],)],
        max_error=0.05,
    )
    assert 0 < relative_l2(program(X[:4]), model(X[:4]).detach()) < 0.05


def sensitive_net():
    """One huge channel swamps the input of layer 3."""
    model = nn.Sequential(
        nn.Linear(32, 32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32), nn.Linear(32, 32)
    )
    with torch.no_grad():
        model[1].bias[0] = 500
        model[3].weight[:, 0] *= 1e-4
    return model.eval()


@pytest.mark.parametrize(
    ("options", "backends"),
    [({"keep_float": ["3"]}, {"xnnpack"}), ({"place": {"3": "torch"}}, {"xnnpack", "torch"})],
)
def test_a_layer_is_kept_in_float(options, backends):
    model = sensitive_net()
    program = offramp.lower(model, (X,), backends=["xnnpack"], quantize="int8-dynamic", **options)
    assert set(owners(program)) == backends and not ran_in_float(program)
    assert float_modules(program.plan) == ["3"] and program.plan.quantization.layers == 3
    assert relative_l2(program(X), model(X).detach()) < 0.02


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int8-dynamic"},
        {"quantize": "int8-dynamic", "calibration": [(X,)], "max_error": 10},
        {"quantize": "int8"},
    ],
    ids=["alone", "with max_error", "calibrated by the metric"],
)
def test_a_metric_keeps_sensitive_layers_in_float(options):
    model = net(lambda m, x, gain: {"scores": m.body(x) * gain}, body=sensitive_net()).eval()
    expected, gain, runs = model.body(X).detach(), torch.ones(()), []

    def metric(run):
        runs.append(run)
        return 1 - relative_l2(run(X, gain=gain)["scores"], expected)

    if "calibration" in options:
        options = options | {"calibration": [(X, gain)]}
    program = offramp.lower(
        model, (X, gain), backends=["xnnpack"], metric=metric, max_drop=0.03, **options
    )
    assert len(runs) <= 6
    report = reloaded(program).plan.quantization
    assert report.layers and "body.3" in float_modules(program.plan)
    assert report.float_score == pytest.approx(1) and report.score >= 0.97
    assert report.score == pytest.approx(metric(program), abs=1e-6)
    assert f"metric {report.score:.4g}" in str(program.plan)


def test_a_metric_gets_methods_and_fresh_state():
    model = Translator().eval()
    expected = expected_of(model)

    def metric(run):
        assert relative_l2(run.methods["decode"](X), model.decode(X).detach()) < 0.3
        return -relative_l2(translated(run), expected)

    program = lower_translator(model, quantize="int4", metric=metric, max_drop=0.001)
    assert metric(program) >= -0.001


def test_a_metric_on_labels_finds_the_sensitive_layer():
    model = net(lambda m, x: m.body(x).argmax(1), body=sensitive_net()).eval()
    x = randn(256, 32)
    labels = model(x)
    program = offramp.lower(
        model,
        (x,),
        backends=["xnnpack"],
        quantize="int8-dynamic",
        metric=lambda run: (run(x) == labels).float().mean(),
        max_drop=0.1,
    )
    assert float_modules(program.plan) == ["body.3"]


def test_a_miss_on_the_engine_keeps_more_in_float():
    # The float model, the simulation, the engine, and the engine again.
    scores = iter([1.0, 1.0, 0.0, 1.0])

    def metric(run):
        run(X)
        return next(scores)

    program = offramp.lower(
        sensitive_net(), (X,), backends=["xnnpack"], quantize="int4", metric=metric, max_drop=0
    )
    assert float_modules(program.plan) == ["3"] and program.plan.quantization.score == 1


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda run: run(X), "must return one number"),
        (lambda run: run(X).sum() * torch.nan, "nan for the float model"),
        (lambda run: 1.0, "never called run"),
    ],
)
def test_bad_metrics(metric, message):
    options = {"backends": ["xnnpack"], "quantize": "int4", "metric": metric, "max_drop": 0.1}
    with pytest.raises(offramp.OfframpError, match=message):
        offramp.partition(nn.Linear(32, 2).eval(), (X,), **options)


@pytest.mark.parametrize("needed", [1, 2, 7, 90, 200])
def test_the_metric_is_evaluated_few_times(needed):
    tried = []
    kept = fewest_that_pass(200, lambda kept: tried.append(kept) or kept >= needed, 0)
    assert needed <= kept <= needed * 4 / 3 and len(tried) <= 8


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.recall = nn.Linear(32, 32), nn.Linear(32, 32)
        self.register_buffer("hidden", torch.zeros(8, 32))

    def forward(self, x):
        hidden = (self.read(x) + self.recall(self.hidden)).tanh()
        self.hidden.copy_(hidden)
        return hidden


def test_calibration_sees_the_state_that_earlier_calls_leave():
    model, calls = Recurrent().eval(), [(randn(8, 32),) for _ in range(8)]
    options = {"quantize": "int8", "calibration": calls}
    program = offramp.lower(model, calls[0], backends=["xnnpack"], **options)
    assert program.plan.quantization.layers == 2 and not ran_in_float(program)
    with torch.no_grad():
        assert all(relative_l2(program(x), model(x)) < 0.05 for (x,) in calls)


class Cached(nn.Module):
    """Takes three calls, and then its cache is full."""

    def __init__(self):
        super().__init__()
        self.read = nn.Linear(32, 32)
        self.register_buffer("cache", torch.zeros(3, 8, 32))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        self.cache.index_copy_(0, self.position, x[None])
        self.position.add_(1)
        return self.read(self.cache.sum(0))


def test_calibration_runs_in_a_row_until_the_cache_is_full():
    model, calls = Cached().eval(), [(X.abs(),)] * 5
    options = {"quantize": "int8", "calibration": calls}
    program = offramp.lower(model, calls[0], backends=["xnnpack"], **options)
    assert program.plan.quantization.layers == 1 and not ran_in_float(program)
    with torch.no_grad():
        assert all(relative_l2(program(x), model(x)) < 0.05 for (x,) in calls[:3])


class Notebook(Translator):
    def encode(self, x):
        self.memory.copy_(x * 20)

    def clear(self):
        self.memory.zero_()


def test_calibration_needs_the_method_that_writes_the_state_and_keeps_the_order():
    model, calls = Notebook().eval(), [(X,)]
    methods = {name: offramp.Example((X,)) for name in ("encode", "decode")}
    options = {"backends": ["xnnpack"], "quantize": "int8"}
    options["methods"] = methods | {"clear": offramp.Example(())}
    with pytest.raises(offramp.OfframpError, match="'encode', which writes the state 'memory'"):
        offramp.lower(model, calibration={"decode": calls}, **options)
    calibration = {"decode": calls, "encode": calls, "clear": [()]}
    program = offramp.lower(model, calibration=calibration, **options)
    assert not ran_in_float(program)
    assert relative_l2(translated(program), expected_of(model)) < 0.05


def test_a_budget_that_the_engine_misses_in_float_is_an_error():
    backends = [offramp.backend("xnnpack", fp16=True)]
    options = {"quantize": "int8-dynamic", "calibration": [(X,)], "max_error": 2e-5}
    with pytest.raises(offramp.OfframpError, match="with every layer in float"):
        offramp.lower(nn.Linear(32, 32).eval(), (X,), backends=backends, **options)


def test_keep_float_takes_a_module_without_weights_and_subclasses_in_an_export():
    class Dense(nn.Linear):
        pass

    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.MaxPool2d(2), Dense(4, 32)).eval()
    args = (randn(1, 8, 8, 8),)
    options = {"backends": ["xnnpack"], "quantize": "int8", "calibration": [args]}
    program = offramp.lower(model, args, keep_float=["1"], **options)
    assert program.plan.quantization.float_layers == ("max_pool2d",)
    assert offramp.check(model, program, args).ok
    plan = offramp.partition(torch.export.export(model, args), keep_float=[nn.Linear], **options)
    assert "linear" in plan.quantization.float_layers
