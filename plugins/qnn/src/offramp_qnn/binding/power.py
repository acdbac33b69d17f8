"""Votes for the NPU's clock speeds. Without a vote, it runs at the system's low defaults."""

import contextlib
import threading
import time
from collections.abc import Iterator
from ctypes import POINTER, addressof, byref, c_uint32, c_void_p

from offramp_qnn.binding import abi
from offramp_qnn.binding.htp import Library
from offramp_qnn.options import PERFORMANCE_MODES

_DCVS, _RPC_POLLING, _PERFORMANCE_POWER_MODE = 1, 3, 0x10
_IDLE_SECONDS = 1.0


class Power:
    """Holds a vote while graphs run, and withdraws it after an idle second."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._lock = threading.Lock()
        self._mode, self._last_run = "system", 0.0
        self._id: c_uint32 | None = None

    @contextlib.contextmanager
    def voting(self, mode: str) -> Iterator[str | None]:
        """Yields the reason if a new vote was rejected. That costs only speed."""
        with self._lock:
            failure = None
            if mode != self._mode:
                self._withdraw()
                self._mode, failure = mode, self._vote(mode)
            try:
                yield failure
            finally:
                self._last_run = time.monotonic()

    def _vote(self, mode: str) -> str | None:
        if (wanted := PERFORMANCE_MODES[mode]) is None:
            return None
        found, client = POINTER(abi.Infrastructure)(), c_uint32()
        if reason := self._library.try_call("deviceGetInfrastructure", byref(found)):
            return f"deviceGetInfrastructure failed: {reason}"
        self._functions = found.contents
        if status := self._functions.create_id(0, 0, byref(client)) & 0xFFFF:
            return f"createPowerConfigId failed with error {status}"
        self._id = client
        threading.Thread(target=self._withdraw_when_idle, args=(client,), daemon=True).start()
        # Each group starts with a flag that says whether it applies.
        scaling = (1, wanted.scales_down, _PERFORMANCE_POWER_MODE)
        sleep = (1, wanted.wake_microseconds, 0, 0)
        bus = core = (1, *[wanted.voltage_corner] * 3)
        if status := self._set(_DCVS, client.value, *scaling, *sleep, *bus, *core):
            return f"setPowerConfig failed with error {status}"
        if wanted.polling_microseconds:
            # Separately and unchecked, since Hexagon v68 and some drivers cannot poll.
            self._set(_RPC_POLLING, wanted.polling_microseconds)
        return None

    def _set(self, *words: int) -> int:
        config = abi.PowerConfig(*words)
        configs = (c_void_p * 2)(addressof(config), None)
        return int(self._functions.set_config(self._id, configs) & 0xFFFF)

    def _withdraw(self) -> None:
        if self._id is not None:
            # Polling belongs to the process, and would outlast the id.
            self._set(_RPC_POLLING, 0)
            self._functions.destroy_id(self._id)
        self._id, self._mode = None, "system"

    def _withdraw_when_idle(self, client: c_uint32) -> None:
        while self._id is client:
            time.sleep(_IDLE_SECONDS / 2)
            with self._lock:
                if self._id is client and time.monotonic() - self._last_run > _IDLE_SECONDS:
                    self._withdraw()
