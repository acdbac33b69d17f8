"""The functions that run in the child process, and the state that they keep there."""

import functools
from collections.abc import Sequence
from pathlib import Path

from offramp.sdk import Array, Op, Subgraph
from offramp_qnn.binding.htp import Context, ContextBinary, Htp, Library

# The library's path and QNN's number for the SoC.
Target = tuple[Path, int]

_contexts: dict[int, Context] = {}
_library = functools.cache(Library)


@functools.cache
def _htp(target: Target) -> Htp:
    path, soc = target
    return Htp(_library(path), soc)


def validate(target: Target, op: Op, constant: Sequence[bool]) -> str | None:
    return _htp(target).validate(op, constant)


def compile_graph(target: Target, graph: Subgraph) -> ContextBinary:
    return _htp(target).compile(graph)


def load(target: Target, key: int, binary: ContextBinary) -> None:
    _contexts[key] = Context(_htp(target), binary)


def execute(key: int, inputs: Sequence[Array]) -> list[Array] | None:
    """The outputs, or None if this process has not loaded `key`."""
    return _contexts[key].execute(inputs) if key in _contexts else None


def release(key: int) -> None:
    if key in _contexts:
        _contexts.pop(key).close()
