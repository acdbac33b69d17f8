"""Opens and closes a program's runtime adapters, safely across threads and `fork`."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from offramp._errors import OfframpError
from offramp._ir.executable import Block, Step
from offramp._ir.weights import Weights
from offramp._plugin import discovery, run_options
from offramp._plugin.delegate import Delegate, RunSettings, RuntimeAdapter
from offramp._runtime.blocks import Runner, runner_for
from offramp._runtime.device_state import DeviceState, overrides
from offramp._runtime.steps import (
    StepRunner,
    default_threads,
    delegate_for,
    is_concurrent,
    open_delegate,
    settings_for,
    usable_cpus,
)

# Even with every CPU in use, a few more calls may start, so a long one does not block the rest.
_MIN_REPLICA_LIMIT = 4

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
# What a forked child inherited. It is never released: a destructor would wait for threads, or end
# processes, that belong to the parent.
_inherited: list[Any] = []
_forked_with_torch = False


class Common:
    """What a program shares with its copies. Hold `lock` to open an adapter.

    Closing never takes `lock`: the garbage collector may close a copy in any thread, even in one
    that the lock's holder is waiting for.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.by_backend: dict[str, dict[Any, Any]] = {}
        self.delegates: dict[Step, Delegate] = {}


class Replica:
    """One set of adapters, which serves one call at a time. Hold `lock` to open and to run.

    Attributes:
        calls: How many calls hold `lock` or wait for it. It only guides the choice of replica.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.calls = 0
        self.runners: dict[Block, Runner] = {}
        self.settings: dict[str, RunSettings] = {}
        self.adapters: dict[Step, RuntimeAdapter] = {}

    def close(self) -> None:
        self.runners.clear()
        while self.adapters:
            step, adapter = self.adapters.popitem()
            try:
                with discovery.blame(step.package, f"closing partition {step.partition}"):
                    adapter.close()
            except OfframpError as error:
                warnings.warn(str(error), stacklevel=1)
        self.settings.clear()


class Session:
    """Opens adapters when they are first needed, and more replicas when calls overlap.

    Attributes:
        common: A copy of the program takes the original's, before it opens anything.
        first: The replica that serves every call that uses state, and any other while it is idle.
            It also has the only adapters of each backend that is not `concurrent`.
        lock: That of `first`. It guards the state too.
        options: The run options that were in effect when it was made.
        state: Each state's array, or an `OnDevice` in its place.
        uses_device: Whether any open adapter can keep state. Until then, calls bypass `device`.
    """

    def __init__(
        self, weights: Weights, backends: Sequence[str], threads: int | None, simulate: bool
    ) -> None:
        self._weights, self._backends = weights, backends
        self._threads = threads
        self._simulate = simulate
        self.options = run_options.current()
        self.state: dict[str, Any] = {}
        self.uses_device = False
        self._limit = 0
        self._start(Common())
        _sessions.add(self)

    def _start(self, common: Common) -> None:
        self.common = common
        self.first = Replica()
        self.lock = self.first.lock
        self.device = DeviceState(self.state)
        self._replicas = {0: self.first}
        # Held while an adapter that is not `concurrent` opens or runs.
        self._turn = threading.RLock()

    def least_busy(self) -> Replica:
        """An idle replica, which may be new. At the limit, the one with the shortest queue."""
        self._limit = self._limit or self._replica_limit()
        replicas = self._replicas
        for number in range(self._limit):
            replica = replicas.get(number) or replicas.setdefault(number, Replica())
            if not replica.calls:
                return replica
        # A call from within a call must not wait for another thread that may be doing the same.
        busy = list(replicas.values())
        return min(busy, key=lambda each: (not each.lock._is_owned(), each.calls))  # type: ignore[attr-defined]

    def _replica_limit(self) -> int:
        with self.common.lock:
            concurrent = [is_concurrent(backend) for backend in self._backends]
        # The state may be in the buffers of a backend that must see one call at a time.
        if not any(concurrent) or (self.state and not all(concurrent)):
            return 1
        return max(_MIN_REPLICA_LIMIT, usable_cpus() // (self._threads or default_threads()))

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Inside this, the caller may use the state and the adapters of `first` directly."""
        first = self.first
        try:
            first.calls += 1
            with first.lock, self._turn:
                yield
        finally:
            first.calls -= 1

    def runner(self, main: Block, replica: Replica | None = None) -> Runner:
        """On first use this loads every partition, after checking that its backend can run here."""
        replica = replica or self.first
        if main not in replica.runners:
            for backend in dict.fromkeys(step.backend for step in main.partitions()):
                self._settings(backend, replica)
            replica.runners[main] = runner_for(main, lambda step: self.open_step(step, replica))
        return replica.runners[main]

    def close(self) -> None:
        replicas = list(self._replicas.values())
        # At exit, a daemon thread may still be inside an engine.
        if any(replica.calls for replica in replicas):
            return
        with contextlib.ExitStack() as held:
            for lock in (*(replica.lock for replica in replicas), self._turn):
                if not lock.acquire(blocking=False):
                    return
                held.callback(lock.release)
            self.device.close()
            for replica in reversed(replicas):
                replica.close()
            self.common = Common()

    def abandon(self, common: Common) -> None:
        """In a forked child: start again, without touching what the parent opened."""
        _inherited.append((self._replicas, self.common, self.device))
        self.device.detach("it could not be read when this process was forked, as during a call")
        self._start(common)

    def _settings(self, backend: str, replica: Replica) -> RunSettings:
        with self.common.lock, run_options.using(self.options):
            if replica is not self.first and not is_concurrent(backend):
                replica = self.first
            if backend not in replica.settings:
                threads = self._threads
                if backend == discovery.TORCH and _forked_with_torch:
                    # OpenMP's pool does not survive a fork: a parallel operator would never end.
                    threads = 1
                    sys.modules["torch"].set_num_threads(1)
                common = self.common.by_backend.setdefault(backend, {})
                plugin = discovery.plugin(backend)
                replica.settings[backend] = settings_for(
                    plugin, threads, self._simulate, {}, common
                )
            return replica.settings[backend]

    def open_step(self, step: Step, replica: Replica | None = None) -> Runner:
        replica = replica or self.first
        destinations = self.device.destinations if replica is self.first else None
        if len(self._backends) == 1 or is_concurrent(step.backend):
            return StepRunner(step, self.adapter(step, replica), destinations).run
        turn = self._turn
        with turn:
            run = StepRunner(step, self.adapter(step), destinations).run

        def run_in_turn(inputs: Sequence[Any], sizes: Mapping[str, int]) -> list[Any]:
            with turn:
                return run(inputs, sizes)

        return run_in_turn

    def adapter(self, step: Step, replica: Replica | None = None) -> RuntimeAdapter:
        replica, common = replica or self.first, self.common
        if step not in replica.adapters:
            with common.lock:
                if step not in common.delegates or not is_concurrent(step.backend):
                    common.delegates[step] = delegate_for(step, self._weights)
                settings = self._settings(step.backend, replica)
                replica.adapters[step] = open_delegate(step, common.delegates[step], settings)
            if replica is self.first:
                self.uses_device |= overrides(replica.adapters[step], "allocate_state")
        return replica.adapters[step]


def _before_fork() -> None:
    for session in list(_sessions):
        # Waiting for a call in another thread could deadlock.
        if session.uses_device and session.lock.acquire(blocking=False):
            try:
                session.device.before_fork()
            finally:
                session.lock.release()


def _after_fork() -> None:
    global _forked_with_torch
    _forked_with_torch = sys.modules.get("torch") is not None
    fresh: dict[Common, Common] = {}
    for session in _sessions:
        session.abandon(fresh.setdefault(session.common, Common()))


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
