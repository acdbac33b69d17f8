"""`program.profile`."""

import json
import time

import numpy as np
import pytest
import torch
from torch import nn

import offramp
import toy_backend
from offramp.sdk import OpTime
from toy_backend import toy_installed  # noqa: F401


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the toy engine moves: by 3 ms a run, of which it reports 1 ms an op."""
    now, run = [0.0], toy_backend.Runtime.run

    def slow(self, inputs, sizes):
        now[0] += 3e-3
        return run(self, inputs, sizes)

    def profile(self, inputs, sizes):
        now[0] += 1
        ops = self.delegate.graph().ops
        return [OpTime(type=op.type, origin=op.origin, seconds=1e-3) for op in ops]

    monkeypatch.setattr(toy_backend.Runtime, "run", slow)
    monkeypatch.setattr(toy_backend.Runtime, "profile", profile)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])


def net():
    layers = nn.Linear(4, 4), nn.Tanh(), nn.Softplus(), nn.Linear(4, 4)
    return nn.Sequential(*layers).eval(), (torch.randn(2, 4),)


def test_times_by_partition_operator_and_module(clock, tmp_path):
    model, args = net()
    program = offramp.lower(model, args, backends=["toy"], exclude_ops=["softplus"])
    profile = program.profile(*args)
    assert profile.seconds == pytest.approx(6e-3)
    assert [part.backend for part in profile.partitions] == ["toy", "torch", "toy"]
    assert [part.seconds for part in profile.partitions] == pytest.approx([3e-3, 0, 3e-3])
    reported = [(op.partition, op.type, op.node.module) for op in profile.operators if op.seconds]
    assert reported == [(0, "linear", "0"), (0, "tanh", "1"), (2, "linear", "3")]
    assert profile.modules["1"] == 1e-3
    assert "2.00 ms  66.7%  toy linear x2" in str(profile)
    assert json.loads(json.dumps(profile.to_dict()))["partitions"][2]["calls"] == 1

    profile.to_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(event["name"], event["ts"], event["dur"]) for event in events if event["dur"]] == [
        ("call", 0, 6000),
        ("partition 0: toy", 0, 3000),
        ("0: linear", 0, 1000),
        ("1: tanh", 1000, 1000),
        ("partition 2: toy", 3000, 3000),
        ("3: linear", 3000, 1000),
    ]
    with pytest.raises(offramp.OfframpError, match="cannot write"):
        profile.to_trace(tmp_path / "absent" / "trace.json")


def test_control_flow_counts_each_run_of_a_body(clock):
    class Model(nn.Module):
        def forward(self, x):
            rows = torch._higher_order_ops.map(lambda row: row.tanh(), x)
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (rows,))

    x = torch.ones(5, 3)
    program = offramp.lower(Model().eval(), (x,), backends=["toy"])
    profile = program.profile(x)
    times = {
        part.nodes[0].op: (timed.calls, pytest.approx(timed.seconds))
        for part, timed in zip(program.plan.partitions, profile.partitions, strict=True)
        if part.backend == "toy"
    }
    wanted = {"tanh": (5, 15e-3), "sin": (1, 3e-3), "cos": (0, 0)}
    assert times == {f"aten.{name}.default": figures for name, figures in wanted.items()}
    operators = {op.type: op.seconds for op in profile.operators if op.seconds}
    assert operators == pytest.approx({"tanh": 5e-3, "sin": 1e-3})
    assert profile.to_trace().count('"name": "tanh"') == 5


def test_state_and_inputs_are_left_as_they_were():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.position = nn.Buffer(torch.zeros(3, 2)), nn.Buffer(torch.tensor([0]))

        def forward(self, x):
            self.rows.index_copy_(0, self.position, x.mul_(2))
            self.position += 1
            return self.rows.sum(0)

    model = Cache().eval()
    program = offramp.lower(model, (torch.ones(1, 2),), backends=["xnnpack"])
    assert program(torch.ones(1, 2)).tolist() == [2, 2]
    state, x = (
        [array.copy() for array in list(program._instance.state.values())],
        torch.full((1, 2), 50.0),
    )
    program.profile(x=x)
    assert x.tolist() == [[50, 50]]
    np.testing.assert_equal(list(program._instance.state.values()), state)
    assert program(torch.ones(1, 2)).tolist() == [4, 4]
    with pytest.raises(offramp.OfframpError, match="shape"):
        program.profile(torch.ones(2, 2))


def test_other_calls_read_no_clock(monkeypatch):
    model, args = net()
    program = offramp.lower(model, args, backends=["xnnpack"], exclude_ops=["softplus"])
    program.profile(*args)
    with monkeypatch.context() as patch:
        patch.delattr(time, "perf_counter")
        result = program(*args)
    torch.testing.assert_close(result, model(*args))


def test_xnnpack_host_and_torch_report_their_operators():
    layers = nn.Embedding(9, 64), nn.Linear(64, 64), nn.Softplus(), nn.Linear(64, 8)
    tokens = torch.tensor([1, 2, 3])
    program = offramp.lower(
        nn.Sequential(*layers).eval(), (tokens,), backends=["xnnpack"], exclude_ops=["softplus"]
    )
    profile = program.profile(tokens.numpy())
    found = {(profile.partitions[op.partition].backend, op.node.module) for op in profile.operators}
    assert found == {("host", "0"), ("xnnpack", "1"), ("torch", "2"), ("xnnpack", "3")}


def test_a_simulator_and_a_silent_engine_are_named():
    model, args = net()
    program = offramp.lower(model[:1].eval(), args, backends=["enn"], simulate=True)
    profile = program.profile(*args)
    assert "enn ran on its simulator" in str(profile)
    assert "No operator times from enn" in str(profile)
    assert "enn (simulator)" in profile.to_trace()
    assert profile.modules == pytest.approx({"0": profile.partitions[0].seconds})
    assert '"cat": "estimate"' in profile.to_trace()


def test_a_plugins_fault_is_its_own(monkeypatch):
    model, args = net()
    monkeypatch.setattr(toy_backend.Runtime, "profile", lambda *_: [1.5])
    with pytest.raises(offramp.OfframpError, match="profiling partition 0"):
        offramp.lower(model[:1].eval(), args, backends=["toy"]).profile(*args)
