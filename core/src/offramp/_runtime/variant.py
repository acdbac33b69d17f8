"""One call of one variant: its arguments, its steps, and the update of the state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from offramp._ir.executable import Executable
from offramp._runtime import undo
from offramp._runtime.arrays import Boundary, make_private
from offramp._runtime.blocks import inconsistent
from offramp._runtime.calling import Convention
from offramp._runtime.device_state import OnDevice
from offramp._runtime.session import Replica, Session


class Variant:
    """Runs an `Executable`. The session's state is the whole program's."""

    def __init__(self, executable: Executable, session: Session) -> None:
        self.executable, self.session, self._state = executable, session, session.state
        self.convention = Convention(executable)
        self._main, self._state_names = executable.main, list(executable.state)
        self._weights = executable.weights
        self._result_count = len(executable.results)
        self._mutated = [executable.arguments[i] for i in executable.signature.mutated]
        updated = [*self._mutated, *executable.state_inputs.values()]
        self._updated = Boundary(updated, inconsistent, (OnDevice,)) if updated else None

    def call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], leaves: Sequence[Any] = ()
    ) -> Any:
        """`leaves` are the flat arguments, if the caller has them already."""
        convention, session = self.convention, self.session
        if not leaves:
            is_plain = len(args) == convention.plain_arity and not kwargs
            leaves = args if is_plain else convention.leaves(args, kwargs)
        arrays, sizes, as_torch = convention.arrays(leaves)
        replica = session.first
        if replica.calls and not self._state_names:
            replica = session.least_busy()
        # CPython neither switches threads nor delivers Ctrl-C between here and the count.
        try:
            replica.calls += 1
            with replica.lock:
                if self._updated:
                    return self._call_and_update(
                        replica, leaves, arrays, sizes, as_torch, self._updated
                    )
                run = replica.runners.get(self._main)
                if self._weights._file_guard:
                    with self._weights._file_guard():
                        results = (run or session.runner(self._main, replica))(arrays, sizes)
                        make_private(results, arrays)
                else:
                    results = (run or session.runner(self._main, replica))(arrays, sizes)
                    make_private(results, arrays)
        finally:
            replica.calls -= 1
        return convention.results(results, as_torch)

    def _call_and_update(
        self,
        replica: Replica,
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
                run = session.runner(self._main, replica)
                outputs = run([*arrays, *self.state_inputs()], sizes)
                if session.uses_device and self._state_names:
                    session.device.finish(self.executable, outputs)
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
            if session.uses_device and self._state_names:
                session.device.end()
            undo.active_log.reset(token)
        return result

    def _commit(self, leaves: Sequence[Any], targets: Sequence[Any], new: list[Any]) -> None:
        self._state.update(zip(self._state_names, new[len(targets) :], strict=True))
        if targets:
            self.convention.write_back(leaves, targets, new[: len(targets)])

    def state_inputs(self) -> list[Any]:
        """The state for one call, after which the caller calls `session.device.end`."""
        if self.session.uses_device and self._state_names:
            return self.session.device.begin(self.executable, self.session.adapter)
        return list(map(self._state.__getitem__, self._state_names))
