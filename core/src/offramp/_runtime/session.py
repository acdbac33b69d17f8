"""Opens and closes a program's runtime adapters, safely across threads and `fork`."""

from __future__ import annotations

import os
import sys
import threading
import warnings
import weakref
from typing import Any

from offramp._errors import OfframpError
from offramp._ir.executable import Block, Step
from offramp._ir.weights import Weights
from offramp._plugin import discovery, run_options
from offramp._plugin.delegate import RunSettings, RuntimeAdapter
from offramp._runtime.blocks import Runner, runner_for
from offramp._runtime.device_state import DeviceState, overrides
from offramp._runtime.steps import StepRunner, open_step, settings_for

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
# What a forked child inherited. It is never released: a destructor would wait for threads, or end
# processes, that belong to the parent.
_inherited: list[Any] = []
_forked_with_torch = False


class Session:
    """Opens adapters when they are first needed. Hold `lock` to open and to run.

    Attributes:
        options: The run options that were in effect when it was made.
        state: Each state's array, or an `OnDevice` in its place.
        uses_device: Whether any open adapter can keep state. Until then, calls bypass `device`.
    """

    def __init__(self, weights: Weights, threads: int | None, simulate: bool) -> None:
        self._weights = weights
        self._threads = threads
        self._simulate = simulate
        self.options = run_options.current()
        self.state: dict[str, Any] = {}
        self.uses_device = False
        self._start()
        _sessions.add(self)

    def _start(self) -> None:
        self.lock = threading.RLock()
        self.device = DeviceState(self.state)
        self.runners: dict[Block, Runner] = {}
        self._settings: dict[str, RunSettings] = {}
        self._adapters: dict[Step, RuntimeAdapter] = {}

    def runner(self, main: Block) -> Runner:
        """On first use this loads every partition, after checking that its backend can run here."""
        if main not in self.runners:
            for step in main.partitions():
                if step.backend not in self._settings:
                    self._settings[step.backend] = self._settings_for(step.backend)
            self.runners[main] = runner_for(main, self.open_step)
        return self.runners[main]

    def close(self) -> None:
        # At exit, a daemon thread may still be inside an engine.
        if not self.lock.acquire(blocking=False):
            return
        try:
            self.runners.clear()
            self.device.close()
            while self._adapters:
                step, adapter = self._adapters.popitem()
                try:
                    with discovery.blame(step.package, f"closing partition {step.partition}"):
                        adapter.close()
                except OfframpError as error:
                    warnings.warn(str(error), stacklevel=1)
            self._settings.clear()
        finally:
            self.lock.release()

    def abandon(self) -> None:
        """In a forked child: start again, without touching what the parent opened."""
        _inherited.append((self._adapters, self._settings, self.device))
        self.device.detach("it could not be read when this process was forked, as during a call")
        self._start()

    def _settings_for(self, backend: str) -> RunSettings:
        threads = self._threads
        if backend == discovery.TORCH and _forked_with_torch:
            # OpenMP's pool does not survive a fork: a parallel operator would wait for ever.
            threads = 1
            sys.modules["torch"].set_num_threads(1)
        with run_options.using(self.options):
            return settings_for(discovery.plugin(backend), threads, self._simulate, {})

    def open_step(self, step: Step) -> Runner:
        return StepRunner(step, self.adapter(step), self.device.destinations).run

    def adapter(self, step: Step) -> RuntimeAdapter:
        if step not in self._adapters:
            settings = self._settings[step.backend]
            self._adapters[step] = open_step(step, self._weights, settings)
            self.uses_device |= overrides(self._adapters[step], "allocate_state")
        return self._adapters[step]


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
    for session in _sessions:
        session.abandon()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
