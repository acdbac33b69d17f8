"""Finds how few of a scheme's layers can stay in float, by measuring each choice on the engine."""

import contextlib
import math
from collections.abc import Callable

from offramp._compiler.quantize.search import fewest_in_float, fewest_that_pass
from offramp._tools.tune.budget import Budget
from offramp._tools.tune.quantized import Calibrated
from offramp._tools.tune.standings import Standings, Trial


class _TooSlow(Exception):
    """A choice that misses the budget is already slower than the best program."""


class Search:
    """`build` gives a measured program with that many weights in float.

    Attributes:
        best: The fastest program that holds the budget, or else the last that missed it.
    """

    def __init__(self, first: Trial, build: Callable[[int], Trial], standings: Standings) -> None:
        self.best, self._build, self._standings = first, build, standings

    def run(self, calibrated: Calibrated, budget: Budget, floor: float) -> None:
        """`floor` is the error with every layer in float, which no choice gets below."""

        def excess(error: float) -> float:
            return math.sqrt(max(error**2 - floor**2, 0))

        kept, bound = 0, self.best.accuracy.bound
        with contextlib.suppress(_TooSlow):
            if bound > budget.max_error:
                alone, goal = list(calibrated.ranking.values()), excess(budget.max_error)
                kept, _ = fewest_in_float(
                    alone, lambda n: excess(self._try(n).accuracy.bound), 0, excess(bound), goal
                )
            if self.best.miss and kept < calibrated.count:
                fewest_that_pass(calibrated.count, lambda n: not self._try(n).miss, kept)

    def _try(self, kept: int) -> Trial:
        trial = self._build(kept)
        if not self.best.miss and (trial.miss or kept > self.best.kept):
            trial.close()
            return trial
        self.best.close()
        self.best = trial
        if trial.miss and self._standings.is_too_slow(trial):
            raise _TooSlow
        return trial
