"""The functions that run in the child process, and the state that they keep there."""

import functools
from collections.abc import Sequence
from pathlib import Path

from offramp.sdk import Array, Op, Subgraph
from offramp_qnn.binding.htp import Context, ContextBinary, Htp, Library

# The library's path and QNN's number for the SoC.
Device = tuple[Path, int]

_contexts: dict[int, Context] = {}
_library = functools.cache(Library)


@functools.cache
def _htp(device: Device) -> Htp:
    path, soc = device
    return Htp(_library(path), soc)


def validate(device: Device, op: Op, constant: Sequence[bool]) -> str | None:
    return _htp(device).validate(op, constant)


def compile_graph(device: Device, graph: Subgraph) -> ContextBinary:
    return _htp(device).compile(graph)


def load(device: Device, key: int, binary: ContextBinary) -> None:
    _contexts[key] = Context(_htp(device), binary)


def execute(key: int, inputs: Sequence[Array]) -> list[Array] | None:
    """The outputs, or None if this process has not loaded `key`."""
    return _contexts[key].execute(inputs) if key in _contexts else None


def release(key: int) -> None:
    if key in _contexts:
        _contexts.pop(key).close()
