"""A backend with run options and memory of its own, which counts what crosses its boundary.

It runs the steps of `fake_programs`, under the name "board".
"""

import dataclasses
from typing import Literal

import numpy as np
from importlib_metadata import EntryPoint

import fake_programs
from offramp._plugin import discovery
from offramp.sdk import Availability, Backend, DeviceBuffer, RuntimeAdapter, hookimpl


@dataclasses.dataclass(frozen=True)
class Options:
    level: int = 1


@dataclasses.dataclass(frozen=True)
class RunOptions:
    address: str | None = "usb0"
    mode: Literal["fast", "cool"] = "cool"
    cores: int = 1

    def __post_init__(self):
        if self.cores < 1:
            raise ValueError("cores must be positive")


@dataclasses.dataclass
class Board:
    """How the backend behaves, and what it has seen. Transfers count elements."""

    in_place: bool = False
    declines: tuple = ()
    limit: float | None = None
    has_extremes: bool = True
    uploaded: int = 0
    downloaded: int = 0
    buffers: list = dataclasses.field(default_factory=list)
    opened: list = dataclasses.field(default_factory=list)

    def transfers(self):
        """Since the last time that this was asked."""
        counts, self.uploaded, self.downloaded = (self.uploaded, self.downloaded), 0, 0
        return counts


board = Board()


class Buffer(DeviceBuffer):
    def __init__(self, value):
        self.board, self.in_place = board, board.in_place
        self.memory = np.full(value.shape, -99, value.dtype)
        board.buffers.append(self)

    def read(self):
        self.board.downloaded += self.memory.size
        return self.memory.copy()

    def write(self, array):
        self.board.uploaded += array.size
        self.memory[...] = array

    def extremes(self):
        return (self.memory.min(), self.memory.max()) if self.board.has_extremes else None

    def close(self):
        self.board.buffers.remove(self)
        del self.memory


class Adapter(RuntimeAdapter):
    def __init__(self, delegate, settings):
        board.opened.append(settings.options)
        self.function = fake_programs.engine.functions[delegate.payload]

    def allocate_state(self, name, value):
        return None if name in board.declines else Buffer(value)

    def run_into(self, inputs, outputs, sizes):
        board.uploaded += sum(x.size for x in inputs if not isinstance(x, Buffer))
        board.downloaded += sum(x.size for x in outputs if not isinstance(x, Buffer))
        arrays = [x.memory.copy() if isinstance(x, Buffer) else x for x in inputs]
        for output in outputs:  # So that a failure leaves them in a mess.
            getattr(output, "memory", output)[...] = -99
        for output, result in zip(outputs, self.function(*arrays), strict=True):
            getattr(output, "memory", output)[...] = result


def availability(options):
    there = options.address in ("usb0", "usb1")
    return Availability(native=there, reason="" if there else f"no board at {options.address}")


@hookimpl
def offramp_backend():
    return Backend(
        "board",
        options=Options,
        run_options=RunOptions,
        availability=availability,
        max_magnitude=lambda _: board.limit,
    )


@hookimpl
def offramp_runtime_adapter():
    return Adapter


def installed(monkeypatch):
    """The body of a fixture: installs this backend and "handmade", and yields a new `Board`."""
    for _ in fake_programs.installed(monkeypatch):
        entries = [*discovery._entry_points(), EntryPoint("board", __name__, discovery.BACKENDS)]
        monkeypatch.setattr(discovery, "_entry_points", lambda entries=entries: entries)
        monkeypatch.setitem(globals(), "board", Board())
        yield board


def step(function, inputs, outputs):
    return dataclasses.replace(fake_programs.step(function, inputs, outputs), backend="board")
