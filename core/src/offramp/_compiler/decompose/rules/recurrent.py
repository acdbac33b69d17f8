"""Recurrent layers, unrolled over a fixed length. Each layer projects all its inputs at once."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from offramp._compiler.decompose.rules.table import require, require_fixed, rewrites
from offramp._compiler.importer.readers.table import name_of
from offramp._ir.graph import Node

_MAX_STEPS = 2048
State = list[Tensor]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    gates = from_input + from_hidden
    input_gate, keep, _, output_gate = gates.sigmoid().chunk(4, -1)
    cell = keep * state[1] + input_gate * gates.chunk(4, -1)[2].tanh()
    return [output_gate * cell.tanh(), cell]


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    reset, keep, _ = (from_input + from_hidden).sigmoid().chunk(3, -1)
    new = (from_input.chunk(3, -1)[2] + reset * from_hidden.chunk(3, -1)[2]).tanh()
    return [new + keep * (state[0] - new)]


_CELLS: dict[str, Callable[[Tensor, Tensor, State], State]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, state: [(from_input + from_hidden).tanh()],
    "rnn_relu": lambda from_input, from_hidden, state: [(from_input + from_hidden).relu()],
}


@rewrites(*(f"{name}_cell" for name in _CELLS))
def cell(node: Node, args: dict[str, Any], out: Tensor) -> State:
    state = _state(args["hx"])
    from_input = F.linear(args["input"], args["w_ih"], args["b_ih"])
    from_hidden = F.linear(state[0], args["w_hh"], args["b_hh"])
    return _CELLS[name_of(node).removesuffix("_cell")](from_input, from_hidden, state)


@rewrites(*(f"{name}.input" for name in _CELLS))
def recurrent(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    x = args["input"].transpose(0, 1) if args["batch_first"] else args["input"]
    directions = 2 if args["bidirectional"] else 1
    runs = args["num_layers"] * directions
    require_fixed(args["input"], int(args["batch_first"]))
    require(x.shape[0] * runs <= _MAX_STEPS, f"at most {_MAX_STEPS} steps over all layers")
    each = len(args["params"]) // runs
    finals: list[State] = []
    for first in range(0, runs, directions):
        passes = []
        for run in range(first, first + directions):
            weights = args["params"][run * each : (run + 1) * each]
            if not args["has_biases"]:
                weights = [*weights[:2], None, None, *weights[2:]]
            state = [part[run] for part in _state(args["hx"])]
            hidden, state = _unrolled(name_of(node), x, state, weights, backward=run > first)
            passes.append(hidden)
            finals.append(state)
        x = torch.cat(passes, -1)
    states = [torch.stack(parts) for parts in zip(*finals, strict=True)]
    return [x.transpose(0, 1) if args["batch_first"] else x, *states]


def _state(given: Tensor | State) -> State:
    return given if isinstance(given, list) else [given]


def _unrolled(
    kind: str, x: Tensor, state: State, weights: list[Any], backward: bool
) -> tuple[Tensor, State]:
    """One layer in one direction: its output at every step, and its last state."""
    weight_in, weight_hidden, bias_in, bias_hidden, *projection = weights
    order = slice(None, None, -1 if backward else 1)
    hidden = []
    for from_input in F.linear(x, weight_in, bias_in).unbind(0)[order]:
        state = _CELLS[kind](from_input, F.linear(state[0], weight_hidden, bias_hidden), state)
        if projection:
            state[0] = F.linear(state[0], projection[0])
        hidden.append(state[0])
    return torch.stack(hidden[order]), state
