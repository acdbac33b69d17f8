"""`offramp.tune`. No test reads the real clock."""

import copy
import itertools
import json
import math
import tempfile

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import offramp
import tuning_backend
from offramp._compiler import request
from offramp._compiler.quantize.error import relative_l2
from offramp._compiler.quantize.quantizer import Quantizer
from offramp._plugin import discovery
from offramp._tools.cli import main
from offramp._tools.tune import probe, quantized, timing, tuner
from offramp.sdk import Availability, Setting

HAS_CHILD = probe.Probe._has_child


@pytest.fixture(autouse=True)
def declare(tmp_path, monkeypatch):
    """Installs the backend "timed", where a child process finds it too."""
    info = tmp_path / "timed-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: timed\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{discovery.BACKENDS}]\ntimed = tuning_backend\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(timing, "clock", lambda: tuning_backend.now[0])
    monkeypatch.setattr(timing, "_MAX_PAUSES", 0)
    monkeypatch.setattr(probe.Probe, "_has_child", lambda _: False)
    monkeypatch.setattr(tuning_backend, "opened", set())
    torch.manual_seed(0)

    def declare(*settings, **fields):
        fields |= {"settings": lambda: settings} if settings else {}
        monkeypatch.setattr(tuning_backend, "declared", fields)
        discovery.plugin.cache_clear()

    discovery._entry_points.cache_clear()
    yield declare
    discovery._entry_points.cache_clear()
    discovery.plugin.cache_clear()


@pytest.fixture
def timed_by_size(monkeypatch):
    """A real engine's call counts as a microsecond for each byte of its weights."""
    call = timing.TimedCall.time

    def time(self, instance):
        call(self, instance)
        return 1e-6 * sum(block.size for block in instance.weights._blocks)

    monkeypatch.setattr(timing.TimedCall, "time", time)


def setting(exact=False, scheme=None, **options):
    return Setting(options=options, exact=exact, scheme=scheme)


def items(count, *shape):
    return [(torch.randn(*shape),) for _ in range(count)]


def tune(**options):
    """A one-op model, whose error is the backend's `drift`."""
    model, x = nn.Linear(8, 8).eval(), torch.randn(4, 8)
    if "max_error" in options:
        options.setdefault("calibration", items(4, 4, 8))
    return offramp.tune(model, (x,), **{"backends": ["timed"]} | options)


def statuses(program):
    return [each.status for each in program.plan.tuning.candidates]


def chosen(program):
    (winner,) = (each for each in program.plan.tuning.candidates if each.status == "chosen")
    steps = [step for each in program._executables for step in each.main.partitions()]
    ran = [step.options for step in steps if step.backend == winner.backend]
    assert ran and all(options.items() >= winner.options.items() for options in ran)
    return winner


def test_without_a_budget_only_exact_settings_compete(declare):
    declare(setting(True), setting(True, seconds=0.005), setting(seconds=0.001))
    program = tune()
    assert statuses(program) == ["slower", "chosen"]
    assert [c.seconds for c in program.plan.tuning.candidates] == pytest.approx([0.01, 0.005])
    assert chosen(program).options == {"seconds": 0.005}


def test_a_setting_that_claims_to_be_exact_is_measured_too(declare):
    declare(setting(True, seconds=0.001, drift=0.01), setting(True))
    assert statuses(tune()) == ["over_budget", "chosen"]


@pytest.mark.parametrize(
    ("budget", "drift"), [(0.001, None), (0.0101, None), (0.02, 0.01), (0.2, 0.1)]
)
def test_the_fastest_setting_within_the_budget_wins(declare, budget, drift):
    declare(setting(True), setting(seconds=0.005, drift=0.01), setting(seconds=0.001, drift=0.1))
    program = tune(max_error=budget)
    assert chosen(program).options.get("drift") == drift
    errors = [each.error for each in program.plan.tuning.candidates]
    assert errors == pytest.approx([0, 0.01, 0.1], abs=1e-5)


def test_the_budget_must_hold_for_nearly_every_item(declare):
    """The drift is relative to the layer's result, so the shift dilutes it for small inputs."""
    declare(setting(True), setting(seconds=0.001, drift=0.01))
    model = Around(lambda layer, x: layer(x) + torch.arange(64) % 2 * 4).eval()
    data = [(torch.randn(4, 64) * scale,) for scale in (4, 4, 1, 1, 1, 1, 1, 1)]

    def candidate(budget):
        options = {"backends": ["timed"], "exclude_ops": ["aten.add"], "calibration": data}
        return offramp.tune(model, data[0], max_error=budget, **options).plan.tuning.candidates[1]

    overall = candidate(0.1).error
    assert "on other inputs" in candidate(1.25 * overall).reason
    assert candidate(2.01 * overall).status == "chosen"


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_tie_goes_to_the_more_exact(declare, order):
    tied = [(0.0104, 0.001), (0.0102, 0.002), (0.01, 0.003)]
    declare(*(setting(seconds=tied[i][0], drift=tied[i][1]) for i in order))
    program = tune(max_error=0.1)
    assert chosen(program).options["drift"] == 0.002
    assert statuses(program) == [["slower", "chosen", "tied"][i] for i in order]


def test_a_change_in_load_and_spikes_do_not_change_the_winner(declare, monkeypatch):
    calls = itertools.count()

    def load():  # The machine is five times as slow from the second candidate on.
        number = next(calls)
        return (5 if number > 9 else 1) * (30 if number % 4 == 1 else 1)

    monkeypatch.setattr(tuning_backend, "load", [load])
    declare(setting(True), setting(True, seconds=0.009), setting(True, seconds=0.0095))
    assert statuses(tune()) == ["slower", "chosen", "slower"]


@pytest.mark.parametrize("change", range(2, 64, 6))
def test_equal_programs_tie_whenever_the_machine_speeds_up(monkeypatch, change):
    calls = itertools.count()
    monkeypatch.setattr(timing.TimedCall, "time", lambda *_: 0.03 if next(calls) < change else 0.02)

    class Idle:
        def reset(self):
            pass

    assert timing.compare(Idle(), Idle(), [timing.TimedCall("forward", [], ())])[0] == 1


def test_slow_candidates_get_few_calls_and_losers_are_released(declare, monkeypatch):
    most = []
    monkeypatch.setattr(
        tuning_backend, "load", [lambda: most.append(len(tuning_backend.opened)) or 1]
    )
    declare(setting(True), *(setting(True, seconds=0.1 * n) for n in range(1, 6)))
    tune()
    assert max(most) == 2 and not tuning_backend.opened
    assert len(most) < 80


def test_failures_are_recorded_and_the_search_goes_on(declare, monkeypatch, tmp_path):
    monkeypatch.setattr(probe.Probe, "_has_child", HAS_CHILD)
    faults = "crash", "error", "bug", "nan"
    declare(*(setting(True, fault=fault, seconds=0.001) for fault in faults), setting(True))
    program = tune()
    assert statuses(program) == ["failed", "failed", "failed", "over_budget", "chosen"]
    reasons = [each.reason for each in program.plan.tuning.candidates]
    assert "SIGSEGV" in reasons[0] and "KeyError" in reasons[2] and "not finite" in reasons[3]
    program.save(tmp_path / "a.offramp")
    assert b"/home" not in (tmp_path / "a.offramp").read_bytes()
    plan = offramp.load(tmp_path / "a.offramp").plan
    assert plan.tuning == program.plan.tuning and plan.tuning.cpu in str(plan)
    page = plan.to_html()
    assert "<b>" not in page and "Infinity," not in page and "engine.so" in page


def test_a_compiler_or_visitor_that_fails_costs_only_its_candidate(declare, monkeypatch, tmp_path):
    monkeypatch.setattr(probe.Probe, "_has_child", HAS_CHILD)
    (scratch := tmp_path / "tmp é").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    faults = [setting(True, fault=f"compiler {fault}") for fault in ("crash", "bug")]
    declare(*faults, setting(True, bug="raise"), setting(True))
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval(), torch.randn(4, 8)
    program = offramp.tune(model, (x,), backends="timed")
    assert statuses(program) == ["failed", "failed", "failed", "chosen"]
    reasons = [each.reason for each in program.plan.tuning.candidates]
    assert "compiling, it crashed with SIGSEGV" in reasons[0]
    assert "KeyError" in reasons[1] and "KeyError" in reasons[2]
    (step,) = program._executables[0].main.partitions()
    assert model[0].weight.detach().numpy().tobytes() in bytes(step.compiled.data)
    assert not list(scratch.glob("offramp*"))


@pytest.mark.parametrize(("limit", "patience"), [(None, "_PATIENCE"), (0, "_MIN_PATIENCE")])
def test_a_compiler_that_hangs_is_stopped(declare, monkeypatch, limit, patience):
    monkeypatch.setattr(probe.Probe, "_has_child", HAS_CHILD)
    monkeypatch.setattr(tuner, patience, 0.3)
    declare(setting(True, fault="compiler hang"))
    with pytest.raises(offramp.OfframpError, match="compiling, it did not finish"):
        tune(time_limit=limit)


def test_a_metric_that_raises_or_gives_nan_costs_only_that_candidate(declare):
    declare(setting(True), setting(seconds=0.005), setting(seconds=0.001))
    scores = iter([lambda: 1, lambda: 1, lambda: 1 / 0, lambda: math.nan])
    program = tune(metric=lambda run: len(run(torch.ones(4, 8))) * next(scores)(), max_drop=0)
    assert statuses(program) == ["chosen", "failed", "over_budget"]
    assert "metric raised ZeroDivisionError" in program.plan.tuning.candidates[1].reason


def test_a_metric_cannot_excuse_results_that_are_not_finite(declare):
    declare(setting(True), setting(fault="nan", seconds=0.001))
    program = tune(metric=lambda run: len(run(torch.ones(4, 8))), max_drop=0)
    assert statuses(program) == ["chosen", "over_budget"]


def test_a_metric_is_measured_on_the_engine(declare):
    declare(setting(True), setting(seconds=0.005, drift=-0.01), setting(seconds=0.001, drift=-0.2))
    model, x = nn.Linear(8, 8).eval(), torch.randn(4, 8)
    size = model(x).norm().item()
    program = offramp.tune(
        model, (x,), backends=["timed"], metric=lambda run: run(x).norm() / size, max_drop=0.05
    )
    assert statuses(program) == ["slower", "chosen", "over_budget"]
    assert [c.score for c in program.plan.tuning.candidates] == pytest.approx([1, 0.99, 0.8])


def test_ctrl_c_ends_it_and_closes_every_engine(declare):
    declare(setting(True), setting(True, fault="interrupt"), setting(True, seconds=0.001))
    with pytest.raises(KeyboardInterrupt):
        tune()
    assert not tuning_backend.opened


@pytest.mark.parametrize(("limit", "tried"), [(0, 2), (4, 3), (math.inf, 4)])
def test_a_time_limit_gives_the_best_so_far(declare, limit, tried):
    times = 0.5, 0.4, 0.3
    declare(setting(True, fault="error"), *(setting(True, seconds=time) for time in times))
    program = tune(time_limit=limit)
    assert statuses(program)[tried - 1 :] == ["chosen"] + ["skipped"] * (4 - tried)
    assert ("time limit" in str(program.plan)) == (tried < 4)


def test_when_nothing_holds_the_error_lists_every_candidate(declare):
    declare(setting(drift=0.1), setting(fault="error"))
    with pytest.raises(offramp.OfframpError, match=r"(?s)holds the budget.*drift=0.1.*failed"):
        tune(max_error=0.01)


def test_a_plugin_that_declares_nothing_takes_part(declare):
    declare()
    tried = tune(max_error=0.1).plan.tuning.candidates
    assert [(each.scheme, each.exact) for each in tried] == [(None, True), ("w8", False)]
    assert all(each.seconds and each.nbytes for each in tried)


@pytest.mark.parametrize("fields", [{"tolerance": 5e-3}, {"max_magnitude": 65504.0}])
def test_an_fp16_engine_is_not_exact_by_default(declare, fields):
    declare(**fields)
    with pytest.raises(offramp.OfframpError, match="no exact setting"):
        tune()
    assert not chosen(tune(max_error=0.1)).exact


def test_the_users_options_hold_for_every_candidate(declare):
    declare(setting(True), setting(True, seconds=0.005))
    half = [offramp.backend("timed", half=True)]
    winner = chosen(tune(backends=half, max_error=0.1))
    assert winner.options == {"seconds": 0.005, "half": True} and not winner.exact


@pytest.mark.parametrize(
    "fields",
    [
        {"availability": lambda: Availability(native=False, stand_in="simulator")},
        {"settings": lambda: 1 / 0},
        {"settings": lambda: [setting(scheme="unknown")]},
        {"settings": lambda: [setting(unknown=1)]},
    ],
)
def test_simulators_and_broken_plugins_do_not_compete(declare, fields):
    declare(**fields)
    with pytest.raises(offramp.OfframpError, match="nothing to try"):
        tune()
    program = tune(backends=["timed", "xnnpack"])
    assert [part.backend for part in program.plan.partitions] == ["xnnpack"]
    assert program.plan.tuning.candidates[-1].reason


def test_a_standby_backend_competes(declare, timed_by_size):
    declare(standby=True)
    assert {"timed", "xnnpack"} <= {c.backend for c in tune(backends=None).plan.tuning.candidates}


def test_a_later_backend_takes_refused_nodes_unless_it_fails(declare, timed_by_size):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Softmax(-1)).eval(), torch.randn(4, 64)
    declare(setting(True))
    program = offramp.tune(model, (x,), backends=["timed", "xnnpack"], place={"0": "timed"})
    assert [part.backend for part in program.plan.partitions] == ["timed", "xnnpack"]
    declare(setting(True, fault="error"))
    program = offramp.tune(model, (x,), backends=["xnnpack", "timed"], exclude_ops=["aten.softmax"])
    assert statuses(program) == ["chosen", "failed"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int8"}, "tune chooses the scheme"),
        ({"simulate": True}, "never simulators"),
        ({"max_error": 0.1, "calibration": None}, "max_error needs"),
        ({"max_error": 0.1, "calibration": []}, "is empty"),
        ({"max_error": 0.1, "calibration": items(1, 4, 9)}, "item 0 does not fit"),
        ({"max_error": -1}, "positive number"),
        ({"max_drop": 0.1}, "go together"),
        ({"metric": lambda run: 1, "max_drop": 0.1}, "never called run"),
        ({"time_limit": math.nan}, "time_limit"),
        ({"time_limit": "5"}, "time_limit"),
        ({"threads": 0}, "threads"),
        ({"backends": ["torch"]}, "nothing to try"),
        ({"keep_float": ["missing"]}, "missing"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(offramp.OfframpError, match=message):
        tune(**options)


class Stream(nn.Module):
    """Writes to an input, and to a cache that holds three calls."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)
        self.register_buffer("cache", torch.zeros(3, 32))
        self.register_buffer("at", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        self.cache.index_copy_(0, self.at, self.layer(x.mul_(2)))
        self.at += 1
        return self.cache.sum(0)

    def peek(self, x):
        return self.layer(x) + self.cache


def test_timing_leaves_the_model_the_inputs_and_the_state_alone(timed_by_size):
    model, x, data = Stream().eval(), torch.randn(1, 32), items(2, 1, 32)
    twin, before, random = copy.deepcopy(model), x.clone(), torch.get_rng_state()
    program = offramp.tune(
        model,
        (x,),
        methods={"peek": offramp.Example((x.clone(),))},
        backends=["xnnpack"],
        calibration={"forward": data, "peek": data},
        max_error=0.03,
        threads=1,
        metadata={"a": 1},
    )
    assert "failed" not in statuses(program) and chosen(program).scheme
    assert torch.equal(x, before) and torch.equal(random, torch.get_rng_state())
    assert not model.at and not program.get_state()["at"] and program.metadata == {"a": 1}
    assert program.plan.tuning.threads == program._threads == 1
    assert relative_l2([[program(x.clone())]], [[twin(x.clone())]]) < 0.03


def network():
    model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(64, 64), nn.Tanh())))
    with torch.no_grad():
        for layer in model[::2]:
            layer.weight *= 2
    return model.eval()


def test_it_exports_once_calibrates_each_scheme_once_and_holds_on_other_inputs(
    declare, timed_by_size, monkeypatch
):
    counts = []
    for owner, name in (
        (request, "import_methods"),
        (Quantizer, "prepare"),
        (quantized, "sensitivities"),
    ):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, f=real, n=name: counts.append(n) or f(*a))
    both = [Setting(options={"fp16": fp16}, scheme="int8") for fp16 in (False, True)]
    monkeypatch.setattr(discovery.Plugin, "settings", lambda _: [Setting(exact=True), *both])
    model, data, unseen = network(), items(8, 16, 64), items(16, 16, 64)
    program = offramp.tune(
        model, data[0], backends=["xnnpack"], calibration=iter(data), max_error=0.02
    )
    assert counts == ["import_methods", "prepare", "sensitivities"]
    winner, report = chosen(program), program.plan.quantization
    assert winner.scheme == "int8" and 0 < winner.float_layers == len(report.float_layers) < 4
    with torch.no_grad():
        errors = [
            relative_l2([[program(*a)] for a in s], [[model(*a)] for a in s])
            for s in (data, unseen)
        ]
    assert errors[0] == pytest.approx(winner.error, rel=1e-3) and errors[1] < 0.02
    assert offramp.check(model, program, data[0]).ok


def test_schemes_share_the_errors_of_layers_that_they_quantize_alike(timed_by_size, monkeypatch):
    """Rows of 72 do not split into blocks, so int4 leaves the first weight at 8 bits."""
    ranked, real = [], quantized.sensitivities
    monkeypatch.setattr(quantized, "sensitivities", lambda *a: ranked.append(len(a[1])) or real(*a))
    model, data = nn.Sequential(nn.Linear(72, 64), nn.Linear(64, 64)).eval(), items(2, 16, 72)
    offramp.tune(model, data[0], backends=["xnnpack"], calibration=data, max_error=0.001)
    assert ranked == [2, 2, 1]


def test_a_metric_keeps_layers_in_float(timed_by_size):
    model, (x,) = network(), items(1, 64, 64)[0]
    wanted = model(x).detach()

    def metric(run):
        return -relative_l2([[run(x)]], [[wanted]])

    program = offramp.tune(model, (x,), backends=["xnnpack"], metric=metric, max_drop=0.008)
    assert chosen(program).float_layers and metric(program) == chosen(program).score >= -0.008


def test_cheap_layers_stay_in_float_before_costly_ones(timed_by_size, monkeypatch):
    dynamic = [Setting(exact=True), Setting(scheme="int8-dynamic")]
    monkeypatch.setattr(discovery.Plugin, "settings", lambda _: dynamic)
    monkeypatch.setattr(
        quantized, "sensitivities", lambda q, *_: dict(zip(q.weights, (0.005, 0.006), strict=True))
    )
    model, data = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1024)).eval(), items(4, 16, 64)
    program = offramp.tune(model, data[0], backends=["xnnpack"], calibration=data, max_error=0.0075)
    assert program.plan.quantization.float_layers == ("linear",)


def test_dynamic_shapes_and_listed_sizes_are_each_timed(declare):
    declare(setting(True))
    shapes = ({0: torch.export.Dim("n")},)
    assert chosen(tune(dynamic_shapes=shapes)).seconds == pytest.approx(0.01)
    program = tune(dynamic_shapes=shapes, sizes={"n": (2, 6, 8)})
    assert chosen(program).seconds == pytest.approx(0.03)
    assert program(torch.ones(5, 8)).shape == (5, 8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("budget", [None, 0.05])
def test_half_precision_models(timed_by_size, dtype, budget):
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.ReLU()).eval().to(dtype)
    data = [(x.to(dtype),) for (x,) in items(2, 1, 8, 8, 8)]
    program = offramp.tune(model, data[0], backends=["xnnpack"], calibration=data, max_error=budget)
    assert "failed" not in statuses(program) and bool(chosen(program).scheme) == bool(budget)
    assert torch.allclose(program(*data[0]), model(*data[0]), atol=0.05)


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(64, 64), function

    def forward(self, x):
        return self.function(self.layer, x)


def test_random_numbers_do_not_count_as_error(timed_by_size):
    model, data = Around(lambda layer, x: layer(x) + torch.randn_like(x)).eval(), items(2, 4, 64)
    program = offramp.tune(model, data[0], backends=["xnnpack"], calibration=data, max_error=0.02)
    assert chosen(program).scheme


def test_another_output_shape_misses_the_budget(timed_by_size):
    model, data = Around(lambda layer, x: (y := layer(x))[y > 0]).eval(), items(2, 256, 64)
    program = offramp.tune(model, data[0], backends=["xnnpack"], calibration=data, max_error=0.02)
    assert statuses(program) == ["chosen", *["over_budget"] * 3]


def test_a_metric_may_accept_another_output_shape(timed_by_size):
    model, (x,) = Around(lambda layer, x: (y := layer(x))[y > 0]).eval(), items(1, 256, 64)[0]
    options = {"backends": ["xnnpack"], "metric": lambda run: run(x).mean(), "max_drop": 0.05}
    assert chosen(offramp.tune(model, (x,), **options)).scheme


def drifting(declare, function, drift, exact=False, **options):
    """The statuses of a right setting, and of a faster one whose linear layer is a little off."""
    declare(setting(True), setting(exact, seconds=0.001, drift=drift))
    data = items(4, 16, 64)
    options |= {"backends": "timed", "calibration": data}
    return statuses(offramp.tune(Around(function).eval(), data[0], **options))


@pytest.mark.parametrize(
    "second",
    [
        lambda y: (y * 200).long(),
        lambda y: (y * 200).frac() > 0.5,
        lambda y: (y * 200).long().abs().sum().item(),
        lambda y: torch.polar(torch.ones_like(y), y * 200).sum(),
        lambda y: (y * 200).sin() * 1e-9,
        lambda y: torch.where((y * 200).frac() > 0.5, y, -math.inf),
    ],
    ids=["int", "bool", "number", "complex", "tiny", "mask"],
)
def test_the_budget_covers_every_kind_of_output(declare, second):
    def outputs(layer, x):
        return {"first": (y := layer(x)), "second": second(y)}

    assert drifting(declare, outputs, 0.01, max_error=0.05) == ["chosen", "over_budget"]


def test_labels_that_stay_the_same_hold_the_budget(declare):
    def outputs(layer, x):
        return (y := layer(x)), y.argmax(1)

    assert drifting(declare, outputs, 0.01, max_error=0.05) == ["slower", "chosen"]


@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_a_candidate_may_not_hide_what_is_not_finite_in_pytorch(declare, special):
    def outputs(layer, x):  # All special in PyTorch, and all finite if the layer drifts.
        y = layer(x)
        return torch.where(y.abs() > 0.995 * (x @ layer.weight.T + layer.bias).abs(), special, y)

    declare(setting(True), setting(seconds=0.001, drift=-0.01))
    model, data = Around(outputs).eval(), items(2, 4, 64)
    options = {
        "backends": "timed",
        "exclude_ops": ["aten.matmul", "aten.mul", "aten.add"],
        "calibration": data,
    }
    program = offramp.tune(model, data[0], max_error=0.05, **options)
    assert statuses(program) == ["chosen", "over_budget"]


def test_wrong_integers_are_not_exact(declare):
    found = drifting(declare, lambda layer, x: (layer(x) * 200).long(), 0.01, exact=True)
    assert found == ["chosen", "over_budget"]


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x: (layer(x) * 1e5).sin(),
        lambda layer, x: layer(x).softmax(-1).sum(-1) - 1,
        lambda layer, x: layer(x + 1e5) - layer(x * 0 + 1e5),
        lambda layer, x: (layer(x) * 1e7).long(),
    ],
)
def test_an_ill_conditioned_model_gets_the_program_that_lower_gives(timed_by_size, function):
    model, x = Around(function).eval(), torch.randn(32, 64)
    program = offramp.tune(model, (x,), backends="xnnpack")
    assert chosen(program).exact
    assert torch.equal(program(x), offramp.lower(model, (x,), backends="xnnpack")(x))


def test_an_ill_conditioned_output_does_not_excuse_another(declare):
    def outputs(layer, x):
        return (y := layer(x)), (y * 1e6).sin()

    assert drifting(declare, outputs, 0.01, exact=True) == ["chosen", "over_budget"]


@pytest.mark.parametrize(
    ("model", "shape", "reason"),
    [
        (lambda: nn.Conv2d(32, 32, 1), (1, 32, 4, 4), "no weight gets 4 bits"),
        (lambda: nn.Linear(72, 64), (4, 72), "no weight gets 4 bits"),
        (lambda: nn.Sequential(nn.Linear(72, 32), nn.Linear(32, 8)), (16, 72), "within the budget"),
        (nn.GELU, (4, 8), "no layer"),
    ],
)
def test_int4_is_skipped_where_no_weight_gets_4_bits(
    timed_by_size, monkeypatch, model, shape, reason
):
    settings = [Setting(exact=True), Setting(scheme="int4")]
    monkeypatch.setattr(discovery.Plugin, "settings", lambda _: settings)
    data = items(4, *shape)
    options = {"backends": ["xnnpack", "torch"], "calibration": data, "max_error": 0.03}
    program = offramp.tune(model().eval(), data[0], **options)
    assert statuses(program) == ["chosen", "skipped"]
    assert reason in program.plan.tuning.candidates[1].reason


def test_a_model_that_no_backend_takes_is_built_once(declare):
    declare(setting(True), setting(half=True), setting(scheme="w8"))
    model, data = nn.Linear(8, 8).double().eval(), [(torch.randn(4, 8).double(),)]
    program = offramp.tune(model, data[0], backends="timed", calibration=data, max_error=0.1)
    assert statuses(program) == ["chosen", "skipped", "skipped"]
    assert torch.allclose(program(*data[0]), model(*data[0]))


def test_a_model_that_takes_no_tensor(timed_by_size):
    model = Around(lambda layer, n: layer(torch.ones(n, 64))).eval()
    assert torch.allclose(offramp.tune(model, (3,), backends=["xnnpack"])(3), model(3), atol=1e-5)


def test_the_command(declare, tmp_path, monkeypatch):
    declare(setting(True), setting(seconds=0.005, drift=0.01))
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(nn.Linear(8, 8).eval(), items(1, 4, 8)[0]), "m.pt2")
    np.save("calls.npy", torch.randn(3, 4, 8).numpy())

    def run(line):
        return CliRunner().invoke(main, line.split(), catch_exceptions=False)

    done = run("tune m.pt2 -b timed --calibration calls.npy --max-error 0.02 --html r.html --json")
    candidates = json.loads(done.stdout)["plan"]["tuning"]["candidates"]
    assert [each["status"] for each in candidates] == ["slower", "chosen"]
    assert "* timed:drift=0.01,seconds=0.005" in run("explain m.offramp").stdout
    assert "drift=0.01" in (tmp_path / "r.html").read_text()
    assert "MODEL" in run("tune").stderr and run("tune m.pt2 --time-limit -1").exit_code == 2
    assert "needs --calibration" in run("tune m.pt2 --max-error 0.02").stderr
    assert "not what .pte means" in run("tune m.pt2 -o m.pte").stderr
