"""State stays in Metal buffers."""

import copy

import pytest
import torch
from torch import nn

import offramp
from offramp_mps.runtime import _Buffer


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 4)
        self.register_buffer("cache", torch.zeros(16, 4))
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, row):
        self.cache[row] = self.project(x)
        self.total += x.sum()
        return (x @ self.cache.T).softmax(-1) @ self.cache + self.total

    def peek(self, x):
        return x @ self.cache.T


@pytest.mark.parametrize("fp16", [False, True])
@torch.no_grad()
def test_a_cache_stays_on_the_gpu_across_calls_and_methods(fp16, monkeypatch):
    def step(row):
        args = torch.randn(1, 4), torch.tensor([row])
        close(program(*args), model(*args))
        close(program.methods["peek"](x), model.peek(x))

    def close(actual, expected):
        tolerance = 5e-3 if fp16 else 1e-5
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)

    torch.manual_seed(0)
    model, x = Memory().eval(), torch.randn(1, 4)
    program = offramp.lower(
        model,
        (x, torch.tensor([0])),
        methods={"peek": offramp.Example((x,))},
        backends=[offramp.backend("mps", fp16=fp16)],
        simulate=True,
    )
    assert {part.backend for part in program.plan.partitions} == {"mps"}
    step(0)

    moved, read, write = [], _Buffer.read, _Buffer.write
    monkeypatch.setattr(_Buffer, "read", lambda b: moved.append(b.array.size) or read(b))
    monkeypatch.setattr(_Buffer, "write", lambda b, a: moved.append(a.size) or write(b, a))
    step(1)
    with pytest.raises(offramp.OfframpError, match="out of"):
        program(x, torch.tensor([16]))
    step(2)
    assert max(moved) == x.numel()

    program.profile(x, torch.tensor([3]))
    assert offramp.check(model, program, (x, torch.tensor([3]))).cause is None
    program = copy.copy(program)
    step(3)
    for name, array in program.get_state().items():
        close(torch.from_numpy(array), getattr(model, name))
