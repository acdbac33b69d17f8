"""Runs a context binary in the child process: on the NPU, or on Qualcomm's x86 emulator."""

import collections
import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from offramp.sdk import Array, Delegate, EngineError, OfframpError, RunSettings, RuntimeAdapter
from offramp_qnn import indices, installation, machine, worker
from offramp_qnn.binding.htp import ContextBinary, UnreadableBinaryError
from offramp_qnn.compiler import compile_delegate, stored_binary, to_compiled
from offramp_qnn.machine import CHILD

_keys = itertools.count()
# The garbage collector may close an adapter in the middle of another's call to the child, so
# closed contexts are only noted here, and freed before the next run.
_closed: collections.deque[int] = collections.deque()


class QnnRuntime(RuntimeAdapter):
    """One partition's context, which is loaded into the child on first use."""

    def __init__(self, delegate: Delegate, settings: RunSettings) -> None:
        super().__init__(delegate, settings)
        soc, here = delegate.options.soc, installation.local_soc()
        if here not in (None, soc):
            raise OfframpError(
                f"this program was compiled for {soc}, but this machine is a {here}; lower the "
                f"model again with offramp.backend('qnn', soc={here!r}). To compile here for "
                "another chip, pass verify=False"
            )
        self._key = next(_keys)
        self._timeout = delegate.options.timeout
        self._performance = "system" if settings.simulate else settings.options.performance
        self._binary = stored_binary(delegate)
        self._index_ranges = indices.input_ranges(delegate.graph())

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[Array]:
        indices.check(inputs, self._index_ranges)
        self._release_closed()
        # The context is missing at first, and after a crash has replaced the child.
        while (results := self._execute(inputs)) is None:
            self._load()
        with np.errstate(over="ignore"):  # What has saturated is infinite in float16.
            return [
                result.astype(value.dtype, copy=False).reshape(value.fixed_shape)
                for result, value in zip(results, self.delegate.outputs, strict=True)
            ]

    def close(self) -> None:
        _closed.append(self._key)

    def _release_closed(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                CHILD.call(worker.release, _closed.popleft(), timeout=self._timeout)

    def _execute(self, inputs: Sequence[Array]) -> list[Array] | None:
        with machine.checked(self.delegate.options, on_npu=True):
            reply = CHILD.call(
                worker.execute, self._key, inputs, self._performance, timeout=self._timeout
            )
        if reply is None:
            return None
        results, failure = reply
        if failure:
            mode, self._performance = self._performance, "system"
            warnings.warn(
                f"the NPU runs at the system's speed, not in the mode {mode!r}: {failure}",
                stacklevel=1,
            )
        return results

    def _load(self) -> None:
        """Load the saved binary if this SDK can read it, else the cached one, else compile."""
        if self._try_to_load(self._binary):
            return
        from offramp_qnn import cache

        delegate, soc = self.delegate, self.delegate.options.soc
        folder = self.settings.options.cache
        entry = cache.entry_for(folder, delegate) if folder else None
        if entry and (cached := cache.read(entry)):
            self._binary = stored_binary(dataclasses.replace(delegate, compiled=cached))
            if self._try_to_load(self._binary):
                return
        self._binary = compile_delegate(delegate)
        try:
            self._load_binary(self._binary)
        except EngineError as error:
            raise EngineError(f"cannot load a context binary for {soc} here: {error}") from error
        if entry:
            cache.write(entry, to_compiled(self._binary, soc))

    def _try_to_load(self, binary: ContextBinary | None) -> bool:
        if binary is not None:
            with contextlib.suppress(UnreadableBinaryError):
                self._load_binary(binary)
                return True
        return False

    def _load_binary(self, binary: ContextBinary) -> None:
        machine.call(worker.load, self.delegate.options, self._key, binary)
