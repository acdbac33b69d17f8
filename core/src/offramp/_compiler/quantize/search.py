"""Finds how many of the most sensitive layers must stay in float, in few runs over the data."""

import itertools
from collections.abc import Callable, Sequence

from offramp._progress import tracked

# An error this near the goal leaves too little to gain for another run.
_NEAR = 0.9
# After so many guesses the search bisects, which bounds its length.
_GUESSES = 4


def fewest_in_float(
    alone: Sequence[float], measure: Callable[[int], float], kept: int, error: float, goal: float
) -> tuple[int, float]:
    """How many layers to keep in float to meet `goal`, and the error that results.

    Keeping `kept` gives `error`, which is too high. `alone` is each layer's own error, largest
    first. The squares of those errors roughly add up, which predicts the next count to measure.
    """
    remaining = [*itertools.accumulate(own**2 for own in reversed(alone))][::-1]
    low, high, reached = kept, len(alone), 0.0
    for step in tracked(range(_GUESSES + (high - low).bit_length()), "Fitting the error budget"):
        if high - low == 1 or reached >= _NEAR * goal:
            break
        if step < _GUESSES and error > 0:
            allowed = remaining[kept] * (goal / error) ** 2
            kept = next((n for n in range(low + 1, high) if remaining[n] <= allowed), high - 1)
        else:
            kept = (low + high) // 2
        error = measure(kept)
        if error <= goal:
            high, reached = kept, error
        else:
            low = kept
    return high, reached


def fewest_that_pass(count: int, passes: Callable[[int], bool], kept: int) -> int:
    """How many of `count` layers to keep in float, given that `kept` are too few and all suffice.

    A metric is slow and often moves in steps. So this looks near `kept` first, where the most
    sensitive layers are, and stops within a quarter of the answer.
    """
    low, high, stride = kept, count, 1
    while high - low > max(1, (high - kept) // 4):
        tried = min(kept + stride, (low + high) // 2)
        if passes(tried):
            high, stride = tried, count
        else:
            low, stride = tried, stride * 4
    return high
