"""What PyTorch computes for every value of a partitioned graph, on the example inputs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from offramp._errors import OfframpError
from offramp._ir.values import Value
from offramp._lowering.partitioner import Part, Region
from offramp._runtime.interpreter import run_node, to_torch


def reference_values(
    region: Region, inputs: Sequence[Any], sizes: Mapping[str, int]
) -> dict[Value, Any]:
    """Tensors and numbers. In a loop's body they are those of the first round."""
    kept: dict[Value, Any] = {}
    with torch.random.fork_rng(devices=[]):
        _run(region, inputs, sizes, kept)
    return kept


def _run(
    region: Region, inputs: Sequence[Any], sizes: Mapping[str, int], kept: dict[Value, Any]
) -> list[Any]:
    known = dict(zip(region.inputs, inputs, strict=True))

    def get(value: Value) -> Any:
        return known[value] if value in known else to_torch(value, value.data)

    for part in region.parts:
        for node in (claim.node for claim in part.claims):
            if part.bodies:
                results = _control(part, [get(value) for value in node.values()], sizes, kept)
            else:
                results = run_node(node, known, sizes)
            known |= {value: r for value, r in zip(node.outputs, results, strict=False) if value}
    for value, result in known.items():
        kept.setdefault(value, result)
    return [get(value) for value in region.outputs]


def _control(
    part: Part, operands: list[Any], sizes: Mapping[str, int], kept: dict[Value, Any]
) -> list[Any]:
    node = part.claims[0].node
    if node.op == "control.cond":
        taken, other = part.bodies if operands[0] else part.bodies[::-1]
        with suppress(OfframpError):  # The other branch need not work on these operands.
            _run(other, operands[1:], sizes, kept)
        return _run(taken, operands[1:], sizes, kept)
    if node.op == "control.while_loop":
        count = len(node.outputs)
        while _run(part.bodies[0], operands, sizes, kept)[0]:
            operands[:count] = _run(part.bodies[1], operands, sizes, kept)
        return operands[:count]
    carried, end = node.args["carried"], node.args["carried"] + node.args["count"]
    state, rows = operands[:carried], []
    for entries in zip(*operands[carried:end], strict=True):
        results = _run(part.bodies[0], [*state, *entries, *operands[end:]], sizes, kept)
        state = results[:carried]
        rows.append(results[carried:])
    return [*state, *(torch.stack(column) for column in zip(*rows, strict=True))]
