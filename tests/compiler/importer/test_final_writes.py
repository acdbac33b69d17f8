"""Writes to buffers at the end of a graph are functionalized without a second trace."""

import copy

import pytest
import torch
from torch import nn

import offramp
from lowering_checks import assert_close
from offramp._compiler.importer.final_writes import with_final_writes_as_outputs


class Rows(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.a, self.b = body, nn.Buffer(torch.ones(4, 3)), nn.Buffer(torch.ones(4, 3))

    def forward(self, x, at):
        return self.body(self, x, at)


def last(m, x, at):
    y, z = m.a[:2] * x, m.b[:2] + x
    m.b.index_copy_(0, at, y)
    m.a.index_copy_(0, at, z)
    return y


def returns_a_view(m, x, at):
    view = m.a[:2]
    m.a.index_copy_(0, at, x)
    return view


def copies_a_written_buffer(m, x, at):
    y, view = m.b + 1, m.a[:2]
    m.a.index_copy_(0, at, x)
    m.b.index_copy_(0, at, view)
    return y


def reads_afterwards(m, x, at):
    m.a.index_copy_(0, at, x)
    return m.a + 1


@pytest.mark.parametrize("body", [last, returns_a_view, copies_a_written_buffer, reads_afterwards])
def test_only_writes_that_nothing_sees_skip_the_trace(body):
    model, at = Rows(body).eval(), torch.tensor([1, 3])
    exported = torch.export.export(copy.deepcopy(model), (torch.randn(2, 3), at))
    rewritten = with_final_writes_as_outputs(exported)
    assert (rewritten is not None) == (body is last)
    program = offramp.lower(rewritten or exported, backends=["host"])
    for x in torch.randn(3, 2, 3):
        assert_close(program(x, at), model(x, at))
