"""Runs a block: its steps in order, and its control flow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from offramp._errors import FormatError, InputError
from offramp._ir import data_sizes
from offramp._ir.executable import Block, Control, Step
from offramp._ir.execution import execute, schedule
from offramp._plugin.discovery import HOST, TORCH
from offramp._runtime.arrays import Boundary, constant, empty

# From dense inputs and the value of each symbol to a new list of dense outputs.
Runner: TypeAlias = Callable[[Sequence[Any], Mapping[str, int]], list[Any]]

steps_in = Block.partitions


def inconsistent(problem: str) -> FormatError:
    return FormatError(f"the program contradicts itself: it computed {problem}")


def runner_for(block: Block, open_step: Callable[[Step], Runner]) -> Runner:
    """A function that runs the block. `open_step` gives the runner of each partition."""
    runners = {
        step: open_step(step) if isinstance(step, Step) else _control(step, open_step)
        for step in block.steps
    }
    if [(step.inputs, step.outputs) for step in block.steps] == [(block.inputs, block.outputs)]:
        return runners[block.steps[0]]
    binds = bool(data_sizes.in_shapes(value for step in block.steps for value in step.outputs))
    if binds:
        runners = {step: _with_data_sizes(step, runner) for step, runner in runners.items()}
    used = [*block.outputs, *(value for step in block.steps for value in step.inputs)]
    constants = {value: constant(value) for value in used if value.is_constant}
    steps = [
        ((runners[step], step.inputs, step.outputs[::-1]), dead)
        for step, dead in schedule(block.steps, block.outputs)
    ]

    def run(inputs: Sequence[Any], sizes: Mapping[str, int]) -> list[Any]:
        arrays = constants.copy()
        for position, value in enumerate(block.inputs):
            arrays[value] = inputs[position]
        for runner, reads, reversed_writes in execute(steps, arrays):
            outputs = runner([arrays[value] for value in reads], sizes)
            for value in reversed_writes:
                arrays[value] = outputs.pop()
        return [arrays[value] for value in block.outputs]

    return (lambda inputs, sizes: run(inputs, _CallSizes(sizes))) if binds else run


class _CallSizes(dict[str, int]):
    """The sizes of one call, which grow as steps bind those that depend on data."""

    def __init__(self, given: Mapping[str, int]) -> None:
        super().__init__(given)
        self.given = given


def _with_data_sizes(step: Step | Control, runner: Runner) -> Runner:
    """A runner that takes `_CallSizes`, and adds those that the step's results bind.

    Engines prepare anew for each set of sizes, so they get only those of their own inputs.
    """
    is_engine = isinstance(step, Step) and step.backend not in (HOST, TORCH)
    own = sorted(data_sizes.in_shapes(step.inputs))
    axes = [
        (name, position, axis)
        for position, value in enumerate(step.outputs)
        for name, axis in data_sizes.bindings(value)
    ]

    def run_engine(inputs: Sequence[Any], sizes: Any) -> list[Any]:
        chosen = {name: sizes[name] for name in own if name in sizes}
        return runner(inputs, {**sizes.given, **chosen} if chosen else sizes.given)

    def run(inputs: Sequence[Any], sizes: Any) -> list[Any]:
        outputs = runner(inputs, dict(sizes))
        for name, position, axis in axes:
            size = outputs[position].shape[axis]
            if sizes.setdefault(name, size) != size:
                raise InputError(
                    f"the model needs two sizes that depend on data to be equal, but on these "
                    f"inputs they are {sizes[name]} and {size}"
                )
        return outputs

    return run_engine if is_engine else run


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
