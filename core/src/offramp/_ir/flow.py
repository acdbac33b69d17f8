"""Derives a plan's control flow from a program's blocks, so that a file need not hold it twice."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from offramp._ir.executable import Block, Control, Executable, Step
from offramp._ir.summary import Body, ControlFlow, Crossing, Summary
from offramp._ir.values import SCALAR_DTYPES, Value, storage_dtype


def width(value: Value) -> int:
    """The bytes of one element."""
    return 8 if value.dtype in SCALAR_DTYPES else storage_dtype(value.dtype).itemsize


def with_flow(executable: Executable) -> Executable:
    """A valid program from a file, with `summary.flow` filled in."""
    summary = executable.summary
    flow = flow_of(executable.main, summary)
    return dataclasses.replace(executable, summary=dataclasses.replace(summary, flow=flow))


def flow_of(main: Block, summary: Summary) -> Body | None:
    """None if there is no control flow, or if the steps are not the summary's partitions."""
    if not any(isinstance(step, Control) for step in main.steps):
        return None
    if [step.partition for step in main.partitions()] != list(range(len(summary.partitions))):
        return None
    crossings = [c for part in summary.partitions for c in (*part.inputs, *part.outputs)]
    written = {c.id for part in summary.partitions for c in part.outputs}
    example_bytes = {c.type: c.nbytes for c in crossings}
    new_ids = itertools.count(max((c.id for c in crossings), default=0) + 1)

    def body(block: Block) -> Body:
        known = _crossings_of(block, summary, written)

        def listed(values: Sequence[Value]) -> tuple[Crossing, ...]:
            computed = [value for value in dict.fromkeys(values) if not value.is_constant]
            for value in computed:
                if value not in known:
                    # A file has no example sizes. 0 stands for a size that no partition shows.
                    fixed = math.prod(n if isinstance(n, int) else 0 for n in value.shape)
                    nbytes = example_bytes.get(repr(value), fixed * width(value))
                    known[value] = Crossing(next(new_ids), repr(value), nbytes)
            return tuple(known[value] for value in computed)

        def entry(step: Step | Control) -> int | ControlFlow:
            if isinstance(step, Step):
                return step.partition
            kind = "scan" if step.kind == "map" and step.carried else step.kind
            bodies = tuple(map(body, step.bodies))
            return ControlFlow(kind, listed(step.inputs), listed(step.outputs), bodies)

        return Body(tuple(map(entry, block.steps)), listed(block.outputs))

    return body(main)


def _crossings_of(block: Block, summary: Summary, written: set[int]) -> dict[Value, Crossing]:
    """The summary's entry for each value that one of the block's own partitions reads or writes."""
    known: dict[Value, Crossing] = {}
    steps = [step for step in block.steps if isinstance(step, Step)]
    for step in steps:
        known.update(zip(step.outputs, summary.partitions[step.partition].outputs, strict=False))
    # Linking may reorder a partition's inputs, so they are matched by type. Inputs of one type can
    # still be told apart by which partitions read them.
    value_readers: defaultdict[Value, list[int]] = defaultdict(list)
    crossing_readers: defaultdict[Crossing, list[int]] = defaultdict(list)
    for step in steps:
        for value in step.inputs:
            if value not in known:
                value_readers[value].append(step.partition)
        for crossing in summary.partitions[step.partition].inputs:
            if crossing.id not in written:
                crossing_readers[crossing].append(step.partition)
    candidates: defaultdict[tuple[str | int, ...], list[Crossing]] = defaultdict(list)
    for crossing, readers in reversed(crossing_readers.items()):
        candidates[crossing.type, *readers].append(crossing)
    for value, readers in value_readers.items():
        if found := candidates[repr(value), *readers]:
            known[value] = found.pop()
    return known
