"""The kit finds each kind of fault in an installed plugin, and no fault in a good one."""

import json
import re
import sys

import pytest
from click.testing import CliRunner

import offramp
from faulty_install import installed_toy  # noqa: F401
from offramp._tools.cli import main
from offramp.sdk import ops
from offramp.testing import Report, Result, assert_conforms, conform, operators
from offramp.testing._worker import Died, Worker

LEAKY = ["view.LeakyRelu"]
# The samples of that grid with a negative slope, which is where the plugin misbehaves.
PLAIN, AFTER_CONV = "4", "4+conv"


def toy(fault):
    return offramp.backend("toy", fault=fault)


def faults(report):
    return {fault.sample: fault.outcome for fault in report.faults}


def command(*args):
    return CliRunner().invoke(main, ["conform", *map(str, args)])


def test_a_good_plugin_passes_and_its_refusals_are_counted_apart():
    report = conform("toy", LEAKY)
    report.assert_ok()
    assert report.engines == {"toy": "simulator"}
    assert {k: n for k, n in report.counts("toy").items() if n} == {"delegated": 9, "refused": 2}
    assert all("slope=0" in r.detail for r in report.results if r.outcome == "refused")


def test_a_lone_permute_stays_on_the_backend():
    report = conform("toy", ["view.Permute"], samples=4)
    assert report.counts("toy")["delegated"] >= 4
    assert not report.faults


def test_a_wrong_answer_is_found_and_its_reproducer_shows_it():
    report = conform(toy("wrong"), LEAKY)
    assert faults(report) == {PLAIN: "wrong", AFTER_CONV: "wrong"}
    with pytest.raises(AssertionError, match="To reproduce"):
        report.assert_ok()
    (script,) = (fault.reproducer for fault in report.faults if fault.reproducer)
    assert "leaky_relu" in script and "conv" not in script
    with pytest.raises(AssertionError, match="wrong: result 0 is"):
        exec(script, {})
    exec(script.replace("fault='wrong'", "fault=''"), {})


def test_a_fault_that_needs_a_convolution_before_it_is_found():
    report = conform(toy("fusion"), LEAKY)
    assert faults(report) == {AFTER_CONV: "wrong"}
    with pytest.raises(AssertionError, match="wrong"):
        exec(report.faults[0].reproducer, {})


def test_a_fault_that_no_sample_shows_alone_is_not_lost():
    (fault,) = conform(toy("crowd"), LEAKY).faults
    assert "only in one model with samples" in fault.detail
    with pytest.raises(AssertionError, match="wrong"):
        exec(fault.reproducer, {})


@pytest.mark.parametrize(
    ("fault", "detail"),
    [
        ("segfault", r"Segmentation fault(.|\n)*in misbehave"),
        pytest.param("exit", "exited with status 0.*giving up", marks=pytest.mark.slow),
        ("visitor", "offramp-toy failed .*no such slope"),
    ],
)
def test_a_crash_costs_only_its_own_samples(fault, detail):
    report = conform(toy(fault), LEAKY)
    assert faults(report) == {PLAIN: "crashed", AFTER_CONV: "crashed"}
    assert re.search(detail, report.faults[0].detail)
    assert report.counts("toy")["delegated"] == 7


@pytest.mark.slow
def test_a_hang_is_a_crash():
    report = conform(toy("hang"), LEAKY, timeout=10)
    assert faults(report) == {PLAIN: "crashed", AFTER_CONV: "crashed"}
    assert re.search(r"within 10 seconds(.|\n)*in misbehave", report.faults[0].detail)


def test_a_request_that_times_out_is_reported():
    worker = Worker(with_opinfo=False)
    with pytest.raises(Died, match="did not finish within"):
        worker.call("start", True, timeout=0.01)  # It imports OpInfo, which takes seconds.
    worker.close()
    with pytest.raises(offramp.OfframpError, match="was stopped"):
        worker.call("operators", False)


@pytest.mark.skipif(sys.platform != "linux", reason="the toy reads /proc")
def test_the_worker_is_no_fork_since_metal_would_not_survive_one():
    report = conform(toy("forked"), LEAKY)
    assert not report.faults and report.counts("toy")["delegated"] == 9


def test_a_plugins_probes_run_alone_and_only_on_it():
    report = conform([toy("wrong"), "host"], ["probe.*toy"])
    found = [(result.backend, result.sample, result.outcome) for result in report.results]
    assert found == [("toy", "steep", "delegated"), ("toy", "negative", "wrong")]
    with pytest.raises(offramp.OfframpError, match="no operator matches"):
        operators("probe.host")


def test_a_compilers_veto_is_a_refusal():
    report = conform(toy("veto"), LEAKY)
    (vetoed,) = (result for result in report.results if result.sample == PLAIN)
    assert not report.faults
    assert vetoed.outcome == "refused" and "dislikes negative slopes" in vetoed.detail


def test_a_good_plugin_passes_every_scenario():
    report = conform("toy", ["scenario.*"])
    report.assert_ok()
    assert report.counts("toy")["unexportable"] == 0
    ran_there = {result.operator for result in report.results if result.outcome == "delegated"}
    assert ran_there == set(operators("scenario.*"))


@pytest.mark.parametrize(
    ("fault", "scenario", "found"),
    [
        ("int32", "int64", r"add\(int64.*: wrong: call 3: result 0"),
        ("zeros", "bad_index", "embedding.*: wrong: call 2: returns a result where PyTorch raises"),
        ("wraps", "bad_index", "embedding.*: wrong: call 3: returns a result"),
        ("index32", "bad_index", "embedding.*: wrong: call 6: returns a result"),
        ("unchecked", "bad_index", "embedding.*: crashed: .*IndexError"),
        ("first_size", "dynamic", r"mean\(.*: wrong: call 2: result 0"),
        ("stale_state", "state", r"KVCache\(.*: wrong: call 2: result 0"),
        ("in_place", "aliasing", r"read_input_again\(.*: wrong: call 1"),
        ("half_sum", "half", r"sum\(float16.*: wrong"),
        ("naive_sum", "long_sums", r"mean\(.*: wrong: call 2"),
        ("drops_nan", "float_range", r"relu\(.*: wrong: call 2: .* where PyTorch has nan"),
        ("fuses_shared", "fusion", r"inner_read_again\(conv_clamp.*: wrong"),
    ],
)
def test_a_scenario_finds_its_kind_of_fault(fault, scenario, found):
    report = conform(toy(fault), [f"scenario.{scenario}"])
    assert re.search(found, "\n".join(map(str, report.faults)))
    assert sum(bool(each.reproducer) for each in report.faults) == 1


def test_a_scenarios_reproducer_shows_its_fault():
    (fault,) = conform(toy("stale_state"), ["scenario.state"]).faults
    with pytest.raises(AssertionError, match="KVCache"):
        exec(fault.reproducer, {})


def test_a_quick_run_keeps_scenarios_whole_and_calls_each_function_of_a_grid():
    names = ["view.Compare", "scenario.aliasing"]
    quick, whole = conform("toy", names, quick=True), conform("toy", names)
    assert set(quick.results) < set(whole.results)
    assert quick.results[-5:] == whole.results[-5:]
    functions = [{r.call.partition("(")[0] for r in each.results} for each in (quick, whole)]
    assert functions[0] == functions[1]
    with pytest.raises(offramp.OfframpError, match="chooses its own samples"):
        conform("toy", quick=True, samples=2)


@pytest.mark.parametrize(
    ("args", "quick", "with_opinfo"),
    [([], True, False), (["--all"], False, True), (["--samples", 2], False, True)],
)
def test_the_command_is_quick_unless_told_what_to_run(args, quick, with_opinfo, monkeypatch):
    asked = {}

    def record(backends, names, **settings):
        asked.update(settings, names=names)
        return Report(engines={"toy": "simulator"}, results=())

    monkeypatch.setattr(offramp.testing, "conform", record)
    result = command("toy", *args)
    assert result.exit_code == 0, result.output
    assert asked["quick"] == quick == ("--all runs the whole sweep" in result.stderr)
    assert {"view.Conv", "scenario.int64", "quantized.conv"} < set(asked["names"])
    assert {"model.whole", "model.saved", "probe.toy"} < set(asked["names"])
    assert ("erfinv" in asked["names"]) == with_opinfo


def test_every_op_view_has_a_grid():
    views = {name for name in ops.__all__ if name[0].isupper()} - {"View", "Call", "Named"}
    assert set(operators("view.*")) == {f"view.{name}" for name in views}


def test_a_seed_picks_the_same_operators_again():
    first = operators("view.*", pick=5, seed=1)
    assert len(first) == 5
    assert first == operators("view.*", pick=5, seed=1) != operators("view.*", pick=5, seed=2)


def test_opinfo_operators_count_only_when_they_compute_on_the_backend():
    names = ["nn.functional.leaky_relu", "clone", "erfinv", "bernoulli", "empty_like", "allclose"]
    report = conform("toy", [*names, "uniform"], samples=4)
    report.assert_ok()
    assert report.delegated("toy") == ["nn.functional.leaky_relu"]
    outcomes = {name: {r.outcome for r in report.results if r.operator == name} for name in names}
    assert outcomes["clone"] == {"no-op"}
    assert outcomes["erfinv"] == outcomes["bernoulli"] - {"no-op"} == {"refused"}
    assert outcomes["allclose"] == {"unexportable"}


def test_a_resumed_run_repeats_only_what_did_not_pass(tmp_path):
    path, names = tmp_path / "results.jsonl", [*LEAKY, "view.Full"]
    first = conform(toy("wrong"), names, results=path)
    with path.open("a") as file:
        file.write('{"backend": "toy", "oper')
    assert conform(toy("wrong"), names, results=path, resume=True) == first
    assert path.read_text().count('"operator": "view.Full", "settings"') == 1
    assert path.read_text().count('"operator": "view.LeakyRelu", "settings"') == 2
    conform("toy", names, results=path, resume=True).assert_ok()
    assert path.read_text().count('"operator": "view.Full", "settings"') == 2


def test_a_run_of_no_operators_does_not_pass():
    with pytest.raises(offramp.OfframpError, match="nothing would be tested"):
        conform("toy", [])


def test_another_file_is_not_appended_to(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("mine")
    with pytest.raises(offramp.OfframpError, match="holds no conformance results"):
        conform("toy", LEAKY, results=path)
    assert path.read_text() == "mine"


def test_the_command_reports_and_writes_the_table(tmp_path):
    table = tmp_path / "operators.md"
    result = command("toy", "host", "--op", "view.Leaky*", "--table", table)
    assert result.exit_code == 0, result.output
    assert "using its simulator" in result.stderr
    assert "toy (simulator): 9 delegated, 2 refused, 0 wrong, 0 crashed" in result.stdout
    assert "| `view.LeakyRelu` | **5/6** |" in table.read_text()


def test_the_command_fails_on_a_wrong_plugin():
    result = command("toy:fault=wrong", "--op", *LEAKY, "--json")
    assert result.exit_code == 1
    report = json.loads(result.stdout)
    assert not report["ok"] and report["backends"]["toy"]["samples"]["wrong"] == 2


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Name a backend"),
        (["nowhere"], "the installed ones are"),
        (["toy", "toy", "--op", "view.Elu"], "each only once"),
        (["toy:colour=red"], "has no option 'colour'"),
        (["toy", "--op", "view.Convv"], "did you mean view.Conv"),
        (["toy", "--resume"], "needs --results"),
        (["toy", "--op", "view.Elu", "--timeout", "0"], "timeout must be above 0"),
    ],
)
def test_the_command_explains_bad_arguments(args, message):
    result = command(*args)
    assert result.exit_code != 0 and message in result.stderr


def test_one_call_can_be_tested_in_this_process():
    import torch

    x = torch.randn(3, 4)
    assert assert_conforms("toy", torch.nn.LeakyReLU(0.3), x).outcome == "delegated"
    assert assert_conforms("toy", torch.erf, x).outcome == "refused"
    with pytest.raises(AssertionError, match="does not export"):
        assert_conforms("toy", lambda x: x if x.sum() > 0 else -x, x)


def test_the_table_orders_names_that_differ_only_in_case():
    names = [spell(letter) for letter in "abcdefgh" for spell in (str.upper, str.lower)]
    results = [
        Result(backend="toy", operator=name, sample="0", call="", outcome="delegated")
        for name in reversed(names)
    ]
    table = Report(engines={"toy": "native"}, results=tuple(results)).to_markdown()
    assert re.findall(r"\| `(\w)` ", table) == names


@pytest.mark.slow
def test_several_jobs_give_the_same_report():
    names = [*LEAKY, "view.Flip", "view.Full"]
    assert conform(toy("wrong"), names, jobs=2) == conform(toy("wrong"), names)


@pytest.mark.slow
def test_a_run_that_is_interrupted_keeps_its_results_and_spoils_no_later_run(tmp_path):
    def interrupt(operator):
        raise KeyboardInterrupt(operator)

    path = tmp_path / "results.jsonl"
    with pytest.raises(KeyboardInterrupt) as finished:
        conform("toy", [*LEAKY, "view.Permute"], results=path, progress=interrupt)
    assert str(finished.value) in path.read_text()
    assert conform("toy", LEAKY).counts("toy")["delegated"] == 9
