"""Runs a block: its steps in order, and its control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from offramp._errors import FormatError, InputError
from offramp._ir.executable import Block, Control, Step
from offramp._ir.values import Value
from offramp._runtime.arrays import Boundary, constant, empty

# From dense inputs and the value of each symbol to a new list of dense outputs.
Runner: TypeAlias = Callable[[Sequence[Any], Mapping[str, int]], list[Any]]


def steps_in(block: Block) -> Iterator[Step]:
    """Every partition, those inside control flow included."""
    for step in block.steps:
        if isinstance(step, Step):
            yield step
        else:
            for body in step.bodies:
                yield from steps_in(body)


def inconsistent(problem: str) -> FormatError:
    return FormatError(f"the program contradicts itself: it computed {problem}")


def runner_for(block: Block, open_step: Callable[[Step], Runner]) -> Runner:
    runners = [
        open_step(step) if isinstance(step, Step) else _control(step, open_step)
        for step in block.steps
    ]
    if [(step.inputs, step.outputs) for step in block.steps] == [(block.inputs, block.outputs)]:
        return runners[0]

    slots: dict[Value, int] = {}

    def slots_of(values: Sequence[Value]) -> list[int]:
        return [slots.setdefault(value, len(slots)) for value in values]

    taken = len(slots_of(block.inputs))
    wiring = [(slots_of(step.inputs), slots_of(step.outputs)) for step in block.steps]
    returned = slots_of(block.outputs)
    rest = [constant(value) if value.is_constant else None for value in slots][taken:]

    # Each array is dropped after the last step that touches it.
    schedule = []
    needed = set(returned)
    for runner, (reads, writes) in zip(reversed(runners), reversed(wiring), strict=True):
        dead = {*reads, *writes} - needed
        needed |= dead
        schedule.append((runner, reads, writes, dead))
    schedule.reverse()

    def run(inputs: Sequence[Any], sizes: Mapping[str, int]) -> list[Any]:
        held = [*inputs, *rest]
        for runner, reads, writes, dead in schedule:
            outputs = runner([held[slot] for slot in reads], sizes)
            for slot in reversed(writes):
                held[slot] = outputs.pop()
            for slot in dead:
                held[slot] = None
        return [held[slot] for slot in returned]

    return run


def _body(block: Block, open_step: Callable[[Step], Runner]) -> Runner:
    run, boundary = runner_for(block, open_step), Boundary(block.inputs, inconsistent)
    return lambda inputs, sizes: run(boundary.check(inputs, sizes), sizes)


def _control(control: Control, open_step: Callable[[Step], Runner]) -> Runner:
    bodies = [_body(block, open_step) for block in control.bodies]
    boundary = Boundary(control.outputs, inconsistent)
    run = {"cond": _cond, "while_loop": _while_loop, "map": _map}[control.kind]
    return lambda inputs, sizes: boundary.check(run(control, bodies, inputs, sizes), sizes)


def _cond(
    control: Control, bodies: Sequence[Runner], inputs: Sequence[Any], sizes: Mapping[str, int]
) -> list[Any]:
    if_true, if_false = bodies
    return (if_true if np.any(inputs[0]) else if_false)(inputs[1:], sizes)


def _while_loop(
    control: Control, bodies: Sequence[Runner], inputs: Sequence[Any], sizes: Mapping[str, int]
) -> list[Any]:
    condition, body = bodies
    carried, others = list(inputs[: len(control.outputs)]), inputs[len(control.outputs) :]
    while np.any(condition([*carried, *others], sizes)[0]):
        carried = body([*carried, *others], sizes)
    return carried


def _map(
    control: Control, bodies: Sequence[Runner], inputs: Sequence[Any], sizes: Mapping[str, int]
) -> list[Any]:
    start, end = control.carried, control.carried + control.count
    carried, mapped, others = inputs[:start], inputs[start:end], inputs[end:]
    if len({len(array) for array in mapped}) != 1:
        raise InputError("the tensors that the model maps over differ in length")
    rows = []
    for row in range(len(mapped[0])):
        outputs = bodies[0]([*carried, *(array[row, ...] for array in mapped), *others], sizes)
        carried = outputs[:start]
        rows.append(outputs[start:])
    try:
        if rows:
            return [*carried, *map(np.stack, zip(*rows, strict=True))]
        return [*carried, *(empty(value, sizes) for value in control.outputs[start:])]
    except ValueError as error:
        raise InputError(f"the results of a map cannot be stacked: {error}") from None
