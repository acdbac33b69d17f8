"""Compares the speed of two programs on a machine that has other work to do."""

import copy
import math
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from offramp._errors import OfframpError
from offramp._runtime.instance import Instance
from offramp._runtime.trees import unflatten

clock = time.perf_counter

# Programs whose times differ by less than this factor tie.
TIE = 1.03
# After each round, a program that is slower by this factor needs no more rounds.
_DECISIVE = (3.0, 1.6, 1.3, 1.2, 1.15, 1.1, 1.1, 1.0)
_MIN_CALLS, _MAX_CALLS, _BURST_SECONDS = 3, 200, 0.05
# A call this long is timed once in a round, with no warm-up.
_LONG_CALL = 1.0
_PAUSE, _MAX_PAUSES = 0.005, 60


class TimedCall(NamedTuple):
    """The flat arguments of one call. The model writes to those at the positions `mutated`."""

    method: str
    leaves: Sequence[Any]
    mutated: Sequence[int]

    def time(self, instance: Instance) -> float:
        leaves = [copy.deepcopy(x) if i in self.mutated else x for i, x in enumerate(self.leaves)]
        variant = instance.methods[self.method].choose(leaves)
        # Without any tensor, a call is given by its fixed arguments.
        fixed = {} if leaves else unflatten(variant.executable.signature.arguments, iter(()))
        start = clock()
        variant.call((), fixed, leaves)
        return clock() - start


def burst(instance: Instance, calls: Sequence[TimedCall]) -> list[float]:
    """A few times for making all of the calls, from the initial state."""

    def sample() -> float:
        return sum(call.time(instance) for call in calls)

    _wait_for_idle_threads()
    instance.reset()
    # Every program has run before, but the other one has since taken the caches.
    if (first := sample()) > _LONG_CALL:
        return [first]
    times: list[float] = []
    while len(times) < _MIN_CALLS or (sum(times) < _BURST_SECONDS and len(times) < _MAX_CALLS):
        try:
            times.append(sample())
        except OfframpError:
            if not instance.initial:
                raise
            instance.reset()  # Such as a KV cache that is full.
            times.append(sample())
    return times


def typical(times: Sequence[float]) -> float:
    """The lower quartile. Other processes only ever add time."""
    return max(sorted(times)[(len(times) - 1) // 4], 1e-9)


def compare(
    ours: Instance, theirs: Instance, calls: Sequence[TimedCall]
) -> tuple[float, list[float], list[float]]:
    """The ratio of our time to theirs, and the times of both.

    They take turns, and the ratio is the median over the rounds. A core's speed can change by half
    when its sibling thread gets work, so only times from the same round are comparable.
    """
    times: dict[Instance, list[float]] = {ours: [], theirs: []}
    logs = []
    for number, decisive in enumerate(_DECISIVE):
        order = (theirs, ours) if number % 2 else (ours, theirs)
        found = {instance: burst(instance, calls) for instance in order}
        for instance in order:
            times[instance] += found[instance]
        logs.append(math.log(typical(found[ours]) / typical(found[theirs])))
        if abs(statistics.median(logs)) >= math.log(decisive):
            break
    return math.exp(statistics.median(logs)), times[ours], times[theirs]


def _wait_for_idle_threads() -> None:
    """An engine's thread pool spins for a while after a call, on cores that the next one needs."""
    for _ in range(_MAX_PAUSES):
        before = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - before < _PAUSE / 5:
            return
