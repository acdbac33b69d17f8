"""Runs a whole graph in PyTorch, as the oracle for verification and calibration."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from offramp._backends.torch.interpreter import run_node, to_torch
from offramp._errors import OfframpError
from offramp._ir.data_sizes import measured
from offramp._ir.execution import execute, schedule
from offramp._ir.graph import Graph, Node
from offramp._ir.values import Value

Observe = Callable[[Value, Any], object]

# Calibration also runs the branch that is not taken, where a loop may never end.
_MAX_UNTAKEN_ITERATIONS = 64


def evaluate(
    graph: Graph, inputs: Sequence[Any], sizes: Mapping[str, int], observe: Observe | None = None
) -> list[Any]:
    """The graph's outputs. `observe` sees each value. PyTorch's RNG state is restored."""
    with torch.random.fork_rng(devices=[]):
        return _run(graph, inputs, sizes, observe)


def _run(
    graph: Graph,
    inputs: Sequence[Any],
    sizes: Mapping[str, int],
    observe: Observe | None,
    max_iterations: float = math.inf,
) -> list[Any]:
    known: dict[Value, Any] = {}
    sizes = dict(sizes)

    def keep(values: Sequence[Value | None], results: Sequence[Any]) -> None:
        for value, result in zip(values, results, strict=False):
            if value is not None:
                known[value] = result
                if value.is_dynamic:
                    sizes.update(measured([(value, result)]))
                if observe:
                    observe(value, result)

    def get(value: Value) -> Any:
        return known[value] if value in known else to_torch(value, value.data)

    keep(graph.inputs, inputs)
    for node in execute(schedule(graph.nodes, graph.outputs, Node.runtime_values), known):
        if node.bodies:
            given = list(map(get, node.values()))
            keep(node.outputs, _control(node, given, sizes, observe, max_iterations))
        elif node.members:
            operands = node.operands()
            group = Graph(operands, list(node.members), node.results())
            keep(node.outputs, _run(group, list(map(get, operands)), sizes, None))
        else:
            keep(node.outputs, run_node(node, known, sizes))
    return list(map(get, graph.outputs))


def _control(
    node: Node,
    operands: list[Any],
    sizes: Mapping[str, int],
    observe: Observe | None,
    max_iterations: float,
) -> list[Any]:
    def call(body: Graph, inputs: Sequence[Any]) -> list[Any]:
        return _run(body, inputs, sizes, observe, max_iterations)

    if node.op == "control.cond":
        taken, other = node.bodies if operands[0] else node.bodies[::-1]
        if observe:
            with suppress(OfframpError):  # The other branch need not work on these operands.
                _run(other, operands[1:], sizes, observe, _MAX_UNTAKEN_ITERATIONS)
        return call(taken, operands[1:])
    if node.op == "control.while_loop":
        count, iterations = len(node.outputs), 0
        while iterations < max_iterations and call(node.bodies[0], operands)[0]:
            operands[:count] = call(node.bodies[1], operands)
            iterations += 1
        return operands[:count]
    carried, end = node.args["carried"], node.args["carried"] + node.args["count"]
    state, rows = operands[:carried], []
    for entries in zip(*operands[carried:end], strict=True):
        results = call(node.bodies[0], [*state, *entries, *operands[end:]])
        state = results[:carried]
        rows.append(results[carried:])
    return [*state, *(torch.stack(column) for column in zip(*rows, strict=True))]
