"""The undo log that rolls back in-place cache updates when a call fails."""

from contextvars import ContextVar
from typing import Any, TypeAlias

from offramp._ir.values import Array

# Each array that was written to, the subscript, and the entries that were there.
UndoLog: TypeAlias = list[tuple[Array, Any, Array]]

# The log of the call in progress, if its program has state.
active_log: ContextVar[UndoLog | None] = ContextVar("undo_log", default=None)


def save(array: Array, subscript: Any) -> None:
    """Call this before writing to `array[subscript]`."""
    if (log := active_log.get()) is not None:
        log.append((array, subscript, array[subscript].copy()))


def roll_back(log: UndoLog) -> None:
    for array, subscript, entries in reversed(log):
        array[subscript] = entries
