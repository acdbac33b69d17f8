"""Times the turns of a loop without a line in its body."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T")


def clocked(items: Iterable[_T], seconds: list[float]) -> Iterator[_T]:
    """The items. `seconds` gains the time that the caller's loop spends on each."""
    for item in items:
        start = time.perf_counter()
        yield item
        seconds.append(time.perf_counter() - start)
