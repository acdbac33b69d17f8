"""Recurrent layers, unrolled over a fixed length. Each layer projects all its inputs at once."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from offramp._frontend.readers.table import name_of
from offramp._frontend.rules.table import is_fixed, rewrites
from offramp._ir.graph import Node

_MOST_STEPS = 2048
State = list[Tensor]


def _lstm(given: Tensor, fed_back: Tensor, state: State) -> State:
    gates = given + fed_back
    admit, keep, _, emit = gates.sigmoid().chunk(4, -1)
    cell = keep * state[1] + admit * gates.chunk(4, -1)[2].tanh()
    return [emit * cell.tanh(), cell]


def _gru(given: Tensor, fed_back: Tensor, state: State) -> State:
    reset, keep, _ = (given + fed_back).sigmoid().chunk(3, -1)
    new = (given.chunk(3, -1)[2] + reset * fed_back.chunk(3, -1)[2]).tanh()
    return [new + keep * (state[0] - new)]


_CELLS: dict[str, Callable[[Tensor, Tensor, State], State]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, fed_back, state: [(given + fed_back).tanh()],
    "rnn_relu": lambda given, fed_back, state: [(given + fed_back).relu()],
}


@rewrites(*(f"{name}.input" for name in _CELLS))
def recurrent(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    x = args["input"].transpose(0, 1) if args["batch_first"] else args["input"]
    directions = 2 if args["bidirectional"] else 1
    if not is_fixed(x.shape[0]) or x.shape[0] * args["num_layers"] * directions > _MOST_STEPS:
        return None
    initial = args["hx"] if isinstance(args["hx"], list) else [args["hx"]]
    each = len(args["params"]) // (args["num_layers"] * directions)
    finals: list[State] = []
    for _ in range(args["num_layers"]):
        passes = []
        for backward in range(directions):
            weight_in, weight_back, *rest = args["params"][len(finals) * each :][:each]
            bias_in, bias_back, *projection = rest if args["has_biases"] else (None, None, *rest)
            state = [part[len(finals)] for part in initial]
            order = slice(None, None, -1 if backward else 1)
            hidden = []
            for given in F.linear(x, weight_in, bias_in).unbind(0)[order]:
                state = _CELLS[name_of(node)](
                    given, F.linear(state[0], weight_back, bias_back), state
                )
                state[0] = F.linear(state[0], projection[0]) if projection else state[0]
                hidden.append(state[0])
            passes.append(torch.stack(hidden[order]))
            finals.append(state)
        x = torch.cat(passes, -1)
    states = [torch.stack(parts) for parts in zip(*finals, strict=True)]
    return [x.transpose(0, 1) if args["batch_first"] else x, *states]
