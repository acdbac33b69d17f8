"""Run options: settings of this machine, which reach a plugin and are never saved."""

import copy
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import board_backend
import offramp
from board_backend import RunOptions, step
from fake_programs import SUMMARY, executable, f32
from offramp._plugin import discovery, run_options
from offramp._tools.cli import main
from offramp.sdk import Availability

X = np.float32([1, 2, 3])


@pytest.fixture(autouse=True)
def board(monkeypatch):
    yield from board_backend.installed(monkeypatch)


@pytest.fixture
def path(board, tmp_path):
    x, y = f32(3), f32(3)
    partitions = (dataclasses.replace(SUMMARY.partitions[0], backend="board"),)
    summary = dataclasses.replace(SUMMARY, partitions=partitions)
    built = executable([x], [y], [step(lambda x: [x + 1], [x], [y])])
    offramp.Program(dataclasses.replace(built, summary=summary)).save(tmp_path / "a.offramp")
    return tmp_path / "a.offramp"


def test_they_reach_the_adapter_and_copies_and_are_never_saved(board, path, tmp_path):
    options = {"board": {"address": Path("usb1"), "mode": "fast"}}
    program = offramp.load(path, options=options)
    options["board"]["mode"] = "changed later"
    assert program(X)[0].tolist() == copy.copy(program)(X)[0].tolist() == [2, 3, 4]
    program.save(tmp_path / "b.offramp")
    assert (tmp_path / "b.offramp").read_bytes() == path.read_bytes()
    offramp.load(path)(X)
    assert board.opened == [RunOptions("usb1", "fast")] * 2 + [RunOptions()]


def test_they_reach_availability_in_calls_and_reports(path):
    absent, present = offramp.load(path, options={"board": {"address": "usb9"}}), offramp.load(path)
    with pytest.raises(offramp.OfframpError, match="cannot run on this machine: no board at usb9"):
        absent(X)
    for program, engine in (absent, "unavailable"), (present, "native"):
        for plan in program.plan, program.plan.methods["forward"], program.methods["forward"].plan:
            assert plan.to_dict()["backends"]["board"]["engine"] == engine
            assert ("cannot run here" in str(plan)) == (program is absent)


@pytest.mark.parametrize("availability", [Availability, lambda: Availability()])
def test_availability_need_not_take_them(path, monkeypatch, availability):
    plugin = discovery.plugin("board")
    backend = dataclasses.replace(plugin.backend, availability=availability)
    monkeypatch.setattr(plugin, "backend", backend)
    assert offramp.load(path, options={"board": {"address": "usb9"}})(X)[0].tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"board": {"adress": "x"}}, "no run option 'adress'; its run options are address, mode,"),
        ({"board": {"level": 2}}, "'level' is saved with the program"),
        ({"board": {"cores": "2"}}, "run option 'cores' of backend 'board' must be int"),
        ({"board": {"mode": "hot"}}, "'fast', 'cool'"),
        ({"board": {"cores": 0}}, "cores must be positive"),
        ({"host": {"cores": 1}}, "it takes none"),
        ({"bored": {}}, "no backend is named 'bored'; the installed ones are board,"),
        ({"address": "usb1"}, "a dict for each backend"),
        ("board", "a dict for each backend"),
    ],
)
def test_mistakes_are_errors_that_list_what_exists(path, options, message):
    with pytest.raises(offramp.OfframpError, match=message):
        offramp.load(path, options=options)


def test_a_run_option_given_as_a_saved_one_is_pointed_out():
    with pytest.raises(offramp.OfframpError, match="'address' is a run option: pass options="):
        offramp.backend("board", address="usb1")


@pytest.mark.parametrize("planned", [False, True])
def test_lowering_verifies_and_checks_with_them(monkeypatch, planned):
    plugin, seen = discovery.plugin("xnnpack"), []

    def availability(options):
        seen.append(options.address)
        return Availability()

    changed = {"run_options": RunOptions, "availability": availability}
    monkeypatch.setattr(plugin, "backend", dataclasses.replace(plugin.backend, **changed))
    model, args = torch.nn.Linear(3, 2).eval(), (torch.ones(1, 3),)
    settings = {"options": {"xnnpack": {"address": "usb1"}}, "verify": True}
    if planned:
        program = offramp.partition(model, args, backends=["xnnpack"]).lower(**settings)
    else:
        program = offramp.lower(model, args, backends=["xnnpack"], **settings)
    assert program.plan.partitions[0].notes[0].startswith("verified")
    assert offramp.check(model, program, args).cause is None
    program.profile(*args)
    assert set(seen) == {"usb1"}


def test_the_command_line(board, path, tmp_path):
    def offramp_(*words):
        result = CliRunner().invoke(main, list(map(str, words)))
        assert run_options.current() == {}
        return result

    np.save(tmp_path / "x.npy", X)
    given = ["--run-option", "board:address=usb1,cores=2", "--run-option", "board:mode=fast"]
    assert offramp_("run", path, tmp_path / "x.npy", *given).exit_code == 0
    assert offramp_("bench", path, "--calls", 1, *given).exit_code == 0
    assert board.opened == [RunOptions("usb1", "fast", 2)] * 2
    assert offramp_("run", *given, tmp_path / "missing").exit_code == 2
    assert "given twice" in offramp_("run", path, *given, *given).output
    assert "BACKEND:OPTION=VALUE" in offramp_("run", path, "--run-option", "board").output
    assert "its run options are" in offramp_("run", path, "--run-option", "board:x=1").output

    assert "run options: address=usb0, mode=cool, cores=1" in offramp_("backends").output
    listed = offramp_("backends", "--json", "--run-option", "board:address=usb9").stdout
    (entry,) = (entry for entry in json.loads(listed) if entry["name"] == "board")
    assert (entry["can_run"], entry["reason"]) == (False, "no board at usb9")
