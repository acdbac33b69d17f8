"""The programs that can still win. Every other one is released as soon as it loses."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from offramp._compiler.quantize.error import FLOAT_NOISE
from offramp._ir.executable import Executable
from offramp._runtime.instance import Instance
from offramp._tools.tune import timing
from offramp._tools.tune.accuracy import Accuracy
from offramp._tools.tune.entries import Entry
from offramp._tools.tune.timing import TIE, TimedCall


@dataclass(eq=False)
class Trial:
    """A built and measured program. `miss` says why it does not hold the budget."""

    entry: Entry
    executables: list[Executable]
    instance: Instance
    accuracy: Accuracy
    score: float | None
    miss: str
    kept: int
    # Its time as a multiple of the first program's.
    cost: float | None = None
    times: list[float] = dataclasses.field(default_factory=list)

    def close(self) -> None:
        self.instance.session.close()

    @property
    def inexactness(self) -> tuple[bool, float]:
        return not self.entry.record.exact, max(self.accuracy.error, FLOAT_NOISE)


class Standings:
    """Each program is timed in turns with the fastest so far, so costs compare across time."""

    def __init__(self, calls: Sequence[TimedCall]) -> None:
        self._calls = calls
        # Those that hold the budget and tie with the fastest, which is the first.
        self.contenders: list[Trial] = []
        self._costs: dict[Entry, float] = {}
        # The seconds of a cost of 1.
        self._unit: float | None = None

    def time(self, trial: Trial) -> None:
        if trial.cost is None:
            # A model that draws random numbers must get the same ones in each comparison.
            with torch.random.fork_rng(devices=[]):
                self._time(trial)

    def _time(self, trial: Trial) -> None:
        if self.contenders:
            fastest = self.contenders[0]
            ratio, trial.times, theirs = timing.compare(
                trial.instance, fastest.instance, self._calls
            )
            trial.cost = _cost(fastest) * ratio
            fastest.times += theirs
            self._unit = timing.typical(fastest.times) / _cost(fastest)
        else:
            trial.times = timing.burst(trial.instance, self._calls)
            self._unit = self._unit or timing.typical(trial.times)
            trial.cost = timing.typical(trial.times) / self._unit

    def is_too_slow(self, trial: Trial) -> bool:
        self.time(trial)
        return bool(self.contenders) and _cost(trial) > TIE * _cost(self.contenders[0])

    def enter(self, trial: Trial) -> None:
        """Record an entry's last program, and close those that can no longer win."""
        entry = trial.entry
        if trial.cost is not None:
            self._costs[entry] = trial.cost
        entry.record = dataclasses.replace(
            entry.record,
            error=trial.accuracy.error,
            score=trial.score,
            nbytes=_size(trial.executables),
            float_layers=trial.kept,
        )
        if trial.miss:
            return trial.close()
        ranked = sorted([*self.contenders, trial], key=_cost)
        self.contenders = []
        for each in ranked:
            ties = _cost(each) <= TIE * _cost(ranked[0])
            each.entry.settle("tied" if ties else "slower")
            if ties and all(each.inexactness < other.inexactness for other in self.contenders):
                self.contenders.append(each)
            else:
                each.close()

    def update(self, entries: Sequence[Entry]) -> None:
        """Bring the entries' times and statuses up to date. The most exact contender is chosen."""
        for entry in entries:
            if (cost := self._costs.get(entry)) is not None and self._unit:
                entry.record = dataclasses.replace(entry.record, seconds=cost * self._unit)
                if entry.record.status in ("chosen", "tied"):
                    entry.settle("tied" if cost <= TIE * _cost(self.contenders[0]) else "slower")
        if self.contenders:
            self.contenders[-1].entry.settle("chosen")

    def close(self) -> None:
        for trial in self.contenders:
            trial.close()


def _cost(trial: Trial) -> float:
    assert trial.cost is not None
    return trial.cost


def _size(executables: Sequence[Executable]) -> int:
    steps = [step for each in executables for step in each.main.partitions()]
    blobs = {*(s.payload for s in steps), *(s.compiled.data for s in steps if s.compiled)}
    return sum(block.size for block in executables[0].weights._blocks) + sum(map(len, blobs))
