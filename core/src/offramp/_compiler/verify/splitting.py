"""Divides a partition that an engine rejects into the longest runs of claims that it accepts."""

from collections.abc import Callable

# An engine may accept a node only with its neighbours: GELU after a dense layer, or an add before
# its norm. So a run may end, or start, this many claims away from where it first fails.
_NEIGHBOURS = 3


def accepted_runs(count: int, accepts: Callable[[range], bool]) -> tuple[list[range], list[int]]:
    """The runs in order, and the positions that are in none. `accepts` should cache its answers."""
    runs: list[range] = []
    rejected: list[int] = []
    start = 0
    while start < count:
        run = _longest(start, start, count, accepts)
        if not run and runs and runs[-1].stop == start:
            before = runs[-1].start
            for cut in range(start - 1, max(before, start - 1 - _NEIGHBOURS), -1):
                if accepts(range(cut, start + 1)) and accepts(range(before, cut)):
                    runs[-1], run = range(before, cut), _longest(cut, start + 1, count, accepts)
                    break
        if run:
            runs.append(run)
        else:
            rejected.append(start)
        start = max(run.stop, start + 1)
    return runs, rejected


def _longest(start: int, good: int, count: int, accepts: Callable[[range], bool]) -> range:
    """The longest run from `start`, given that the one up to `good` is accepted or empty."""
    while True:
        ends = range(good + 1, min(good + 1 + _NEIGHBOURS, count) + 1)
        further = next((end for end in ends if accepts(range(start, end))), None)
        if further is None:
            return range(start, good)
        good, bad = further, count + 1
        while bad - good > 1:
            # Doubling first keeps the trials small, where a large one may run into a timeout.
            end = min(2 * good - start, count) if bad > count else (good + bad) // 2
            good, bad = (end, bad) if accepts(range(start, end)) else (good, end)
