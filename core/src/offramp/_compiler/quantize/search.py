"""How many of the most sensitive layers must stay in float, found in few runs over the data."""

import itertools
from collections.abc import Callable, Sequence

from offramp._progress import tracked

# An error this near the goal leaves too little to gain for another run.
_NEAR = 0.9
# After so many guesses the search halves its interval, which bounds its length.
_GUESSES = 4


def fewest_in_float(
    alone: Sequence[float], measure: Callable[[int], float], kept: int, error: float, goal: float
) -> tuple[int, float]:
    """A count above `kept`, whose error is `error`, that meets `goal`, and the error of that count.

    `alone` is each layer's own error, largest first. The squares of such errors add up, roughly, so
    each measurement says where to make the next.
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
