"""Keeps state in an adapter's own buffers between calls.

A variant uses a `DeviceBuffer` for a state if all of its steps that read or write that state are
partitions of one backend. The state moves only when something else needs it: another backend, the
caller, or a forked child.
"""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from offramp._errors import EngineError, OfframpError, PluginError
from offramp._ir.executable import Control, Executable, Step
from offramp._ir.values import SCALAR_DTYPES, Array, Value
from offramp._plugin.delegate import DeviceBuffer, RuntimeAdapter
from offramp._plugin.discovery import blame
from offramp._runtime.arrays import Boundary


@dataclass(eq=False)
class OnDevice:
    """Stands for a state's array. `copy` has the same contents, if they are on the host too.

    With neither a buffer nor a copy, the state is lost, and `loss` says how.
    """

    buffer: DeviceBuffer | None
    value: Value
    package: str
    copy: Array | None = None
    loss: str = ""


@dataclass(frozen=True)
class _Use:
    """What one variant does with one state."""

    name: str
    old: Value
    new: Value
    # Whether any step reads the old contents, and whether one computes the new.
    is_read: bool
    is_written: bool
    # One of those steps, if they are all partitions of one backend with the same options.
    step: Step | None
    # Whether nothing needs the old contents after the step that computes the new.
    may_overwrite: bool


def _uses(executable: Executable) -> list[_Use]:
    main = executable.main
    readers: dict[Value, list[int]] = defaultdict(list)
    writers = {}
    for position, each in enumerate(main.steps):
        writers.update(dict.fromkeys(each.outputs, position))
        for value in each.inputs:
            readers[value].append(position)
    returned, uses = Counter(main.outputs), []
    updates = main.outputs[len(main.outputs) - len(executable.state) :]
    for (name, old), new in zip(executable.state_inputs.items(), updates, strict=True):
        writer = writers.get(new)
        positions = readers[old] + ([] if writer is None else [writer, *readers[new]])
        step = _of_one_backend([main.steps[position] for position in positions])
        types = {(value.dtype, value.shape) for value in (old, new, executable.state[name])}
        if len(types) > 1 or old.dtype in SCALAR_DTYPES or 0 in old.shape:
            step = None
        is_last = writer is not None and max(readers[old], default=0) <= writer
        may_overwrite = is_last and not returned[old]
        uses.append(
            _Use(name, old, new, bool(readers[old]), writer is not None, step, may_overwrite)
        )
    return uses


def _of_one_backend(steps: list[Step | Control]) -> Step | None:
    first = steps[0] if steps else None
    if isinstance(first, Step) and all(
        isinstance(step, Step) and (step.backend, step.options) == (first.backend, first.options)
        for step in steps
    ):
        return first
    return None


def read(buffer: DeviceBuffer, value: Value, package: str) -> Array:
    """The contents of a buffer, as a checked array that shares memory with nothing."""
    with blame(package, "reading state from its device"):
        arrays = [buffer.read()]
    boundary = Boundary([value], lambda found: PluginError(f"{package} read {found} from a buffer"))
    # `read` may return the buffer's own memory, which the next call overwrites.
    array: Array = boundary.check(arrays, {})[0].copy()
    return array


def _read_only(array: Array) -> Array:
    """So that a step copies it before an update in place, and a result is never a view of it."""
    view = array.view()
    view.flags.writeable = False
    return view


class DeviceState:
    """The device buffers of one program. Hold the session's lock to use it.

    A call is `begin`, the steps, `finish`, the caller's update of `state`, and `end`.

    Attributes:
        destinations: The buffer for each new state of the call in progress. The step that computes
            it takes it out.
    """

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state
        self.destinations: dict[Value, DeviceBuffer] = {}
        self._uses: dict[Executable, list[_Use]] = {}
        # By state, backend and options: one or two buffers, or none if the backend declined.
        self._buffers: dict[tuple[str, str, str], list[DeviceBuffer]] = {}
        self._allocated: list[tuple[DeviceBuffer, str]] = []
        self._written: dict[str, tuple[Value, OnDevice]] = {}
        self._in_call = False

    def begin(self, executable: Executable, adapter: Callable[[Step], RuntimeAdapter]) -> list[Any]:
        """The state as the variant's steps take it: arrays and buffers."""
        self._in_call = True
        if executable not in self._uses:
            self._uses[executable] = _uses(executable)
        return [self._prepare(use, adapter) for use in self._uses[executable]]

    def finish(self, executable: Executable, outputs: list[Any]) -> None:
        """Replace the buffers among the main block's outputs: with `OnDevice`, or with arrays."""
        uses = self._uses[executable]
        first = len(outputs) - len(uses)
        kept = {
            position: self._state[use.name] if use.new is use.old else self._written[use.name][1]
            for position, use in enumerate(uses, first)
            if use.new is use.old or use.name in self._written
        }
        for position, item in enumerate(outputs):
            if position in kept:
                outputs[position] = kept[position]
            elif isinstance(item, DeviceBuffer):
                outputs[position] = self.contents(item, executable.main.outputs[position])
            elif type(item) is OnDevice:
                name = next(name for name, entry in self._state.items() if entry is item)
                outputs[position] = self.array(name).copy()

    def end(self) -> None:
        """Give up each buffer that was overwritten for an update that was never committed."""
        for name, (new, written) in self._written.items():
            entry = self._state[name]
            is_stale = type(entry) is OnDevice and entry is not written
            is_intact = new in self.destinations or (written.buffer and written.buffer.intact)
            if is_stale and entry.buffer is written.buffer and not is_intact:
                entry.buffer, entry.loss = None, "a call failed after updating it in place"
        self._written.clear()
        self.destinations.clear()
        self._in_call = False

    def contents(self, buffer: DeviceBuffer, value: Value) -> Array:
        package = next(package for own, package in self._allocated if own is buffer)
        return read(buffer, value, package)

    def array(self, name: str) -> Array:
        """The state on the host. It may be the program's own array, so do not hand it out."""
        entry: Array | OnDevice = self._state[name]
        if not isinstance(entry, OnDevice):
            return entry
        if entry.copy is not None:
            return entry.copy
        if entry.buffer is None:
            raise EngineError(
                f"state {name!r} was kept on the device by {entry.package}, and is lost: "
                f"{entry.loss}. Call reset() or set_state() on the program"
            )
        return read(entry.buffer, entry.value, entry.package)

    def back_up(self, names: Iterable[str]) -> None:
        """Keep a copy on the host of each of these states, until its next update."""
        for name in names:
            entry = self._state[name]
            if type(entry) is OnDevice and entry.buffer is not None:
                entry.copy = _read_only(self.array(name))

    def before_fork(self) -> None:
        """A child cannot use the parent's device. What is not backed up is lost to it."""
        if not self._in_call:
            with contextlib.suppress(OfframpError, MemoryError):
                self.back_up(self._state)

    def detach(self, why: str) -> None:
        """Stop using the buffers, without touching them."""
        for entry in self._state.values():
            if type(entry) is OnDevice and entry.buffer is not None:
                entry.buffer, entry.loss = None, why

    def close(self) -> None:
        self.detach("the program was closed")
        self._buffers.clear()
        while self._allocated:
            buffer, package = self._allocated.pop()
            try:
                with blame(package, "releasing a state's buffer"):
                    buffer.close()
            except OfframpError as error:
                warnings.warn(str(error), stacklevel=1)

    def _prepare(self, use: _Use, adapter: Callable[[Step], RuntimeAdapter]) -> Any:
        """Put the old contents where the steps read them, and choose where the new go."""
        name, step = use.name, use.step
        buffers = self._buffers_for(use, step, adapter) if step else []
        if not (step and buffers):
            if use.is_read:
                self.back_up([name])
            return self.array(name) if use.is_read else self._state[name]
        entry = self._state[name]
        held = entry.buffer if type(entry) is OnDevice else None
        current = next((buffer for buffer in buffers if buffer is held), None)
        if current is None and use.is_read:
            current, array = buffers[0], self.array(name)
            with blame(step.package, "writing state to its device"):
                current.write(array)
            self._state[name] = OnDevice(current, use.old, step.package, _read_only(array))
        if use.is_written and use.new not in self.destinations:
            if current is not None and current.in_place and use.may_overwrite:
                target: DeviceBuffer | None = current
            else:
                target = next((buffer for buffer in buffers if buffer is not current), None)
            if target is None and (target := self._allocate(use, step, adapter)) is not None:
                buffers.append(target)
            if target is not None:
                self.destinations[use.new] = target
                self._written[name] = use.new, OnDevice(target, use.new, step.package)
        return current if use.is_read else self._state[name]

    def _buffers_for(
        self, use: _Use, step: Step, adapter: Callable[[Step], RuntimeAdapter]
    ) -> list[DeviceBuffer]:
        key = use.name, step.backend, repr(step.options)
        if key not in self._buffers:
            buffer = self._allocate(use, step, adapter)
            self._buffers[key] = [] if buffer is None else [buffer]
        return self._buffers[key]

    def _allocate(
        self, use: _Use, step: Step, adapter: Callable[[Step], RuntimeAdapter]
    ) -> DeviceBuffer | None:
        with blame(step.package, f"allocating the state {use.name!r}"):
            owner = adapter(step)
            if not overrides(owner, "allocate_state"):
                return None
            if not overrides(owner, "run_into"):
                raise TypeError("an adapter that has allocate_state must have run_into too")
            buffer = owner.allocate_state(use.name, use.old)
            if not isinstance(buffer, DeviceBuffer | None):
                raise TypeError(f"allocate_state must return a DeviceBuffer or None: {buffer!r}")
        if buffer is not None:
            self._allocated.append((buffer, step.package))
        return buffer


def overrides(adapter: RuntimeAdapter, method: str) -> bool:
    """Whether the adapter has its own version of an optional method."""
    default = getattr(RuntimeAdapter, method)
    return getattr(type(adapter), method, default) is not default
