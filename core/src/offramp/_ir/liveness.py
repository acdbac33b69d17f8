"""Dead code elimination, for any list of steps that read and write values."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

_Step = TypeVar("_Step")
_Value = TypeVar("_Value", bound=Hashable)


def live_steps(
    steps: Sequence[_Step],
    outputs: Iterable[_Value],
    reads: Callable[[_Step], Iterable[_Value]],
    writes: Callable[[_Step], Iterable[_Value]],
    has_effect: Callable[[_Step], bool],
) -> list[_Step]:
    """The steps that have an effect or that an output depends on, in their order."""
    needed, live = set(outputs), []
    for step in reversed(steps):
        if has_effect(step) or not needed.isdisjoint(writes(step)):
            needed.update(reads(step))
            live.append(step)
    return live[::-1]
