"""A callable program: its state, its open adapters, and the steps of one call."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from offramp._ir.executable import Executable
from offramp._runtime import undo
from offramp._runtime.arrays import Boundary, constant, make_private
from offramp._runtime.blocks import inconsistent
from offramp._runtime.calling import Convention
from offramp._runtime.session import Session
from offramp._runtime.steps import check_threads, require_installed


class Instance:
    """Runs an `Executable`, one call at a time. `state` has the order of `executable.state`."""

    def __init__(self, executable: Executable, threads: int | None, simulate: bool) -> None:
        check_threads(threads)
        for step in {step.backend: step for step in executable.main.partitions()}.values():
            require_installed(step)
        self.convention = Convention(executable)
        self.session = Session(executable, threads, simulate)
        weakref.finalize(self, self.session.close)
        self.state = self._initial_state = [*map(constant, executable.state.values())]
        self._weights = executable.weights
        self._result_count = len(executable.results)
        self._mutated = [executable.arguments[i] for i in executable.signature.mutated]
        updated = [*self._mutated, *executable.state_inputs.values()]
        self._updated = Boundary(updated, inconsistent) if updated else None

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        convention, session = self.convention, self.session
        leaves = convention.leaves(args, kwargs)
        arrays, sizes, as_torch = convention.arrays(leaves)
        with session.lock:
            if self._updated:
                return self._call_and_update(leaves, arrays, sizes, as_torch, self._updated)
            if self._weights._file_guard:
                with self._weights._file_guard():
                    results = (session.run or session.open())(arrays, sizes)
                    make_private(results, arrays)
            else:
                results = (session.run or session.open())(arrays, sizes)
                make_private(results, arrays)
        return convention.results(results, as_torch)

    def _call_and_update(
        self,
        leaves: Sequence[Any],
        arrays: list[Any],
        sizes: Mapping[str, int],
        as_torch: bool,
        updated: Boundary,
    ) -> Any:
        """Update all of the state and the mutated inputs, or none of them."""
        convention, session = self.convention, self.session
        targets = convention.targets(leaves) if self._mutated else []
        log: undo.UndoLog = []
        computed = False
        token = undo.active_log.set(log)
        try:
            with self._weights._unchanged():
                outputs = (session.run or session.open())([*arrays, *self.state], sizes)
                results = outputs[: self._result_count]
                new = updated.check(outputs[self._result_count :], sizes)
                make_private(new, arrays)
                make_private(results, [*arrays, *new])
            result = convention.results(results, as_torch)
            computed = True
            self._commit(leaves, targets, new)
        except BaseException:
            if computed:  # Ctrl-C during the commit: some inputs may be written, so finish it.
                self._commit(leaves, targets, new)
            else:
                undo.roll_back(log)
            raise
        finally:
            undo.active_log.reset(token)
        return result

    def _commit(self, leaves: Sequence[Any], targets: Sequence[Any], new: list[Any]) -> None:
        self.state = new[len(targets) :]
        if targets:
            self.convention.write_back(leaves, targets, new[: len(targets)])

    def reset(self) -> None:
        with self.session.lock:
            self.state = self._initial_state

    def copy_state(self) -> list[Any]:
        with self.session.lock, self._weights._unchanged():
            return [array.copy() for array in self.state]
