"""Executes a list of nodes, and frees each value after its last use. Every interpreter uses it."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

_Node = TypeVar("_Node")

# Nodes in execution order, each with the values that are dead after it.
Schedule: TypeAlias = list[tuple[_Node, tuple[Hashable, ...]]]


def schedule(
    nodes: Sequence[_Node],
    outputs: Iterable[Hashable],
    values_of: Callable[[Any], Iterable[Hashable]] = lambda node: (*node.inputs, *node.outputs),
) -> Schedule[_Node]:
    """Find each value's last use. `values_of(node)` gives those that the node reads or writes."""
    live, entries = set(outputs), []
    for node in reversed(nodes):
        dead = set(values_of(node)) - live
        live |= dead
        entries.append((node, tuple(dead)))
    return entries[::-1]


def execute(
    entries: Schedule[_Node], values: dict[Any, Any], seconds: list[float] | None = None
) -> Iterator[_Node]:
    """Yield each node, for the caller's loop to compute into `values`. Then free its dead values.

    If `seconds` is given, each node's time is appended to it.
    """
    for node, dead in entries:
        if seconds is None:
            yield node
        else:
            start = time.perf_counter()
            yield node
            seconds.append(time.perf_counter() - start)
        for value in dead:
            values[value] = None
