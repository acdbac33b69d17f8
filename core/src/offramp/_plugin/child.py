"""Runs a vendor's library in another process, where it may crash, hang and print."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from offramp._errors import EngineError, OfframpError

_T = TypeVar("_T")

_BOOTSTRAP = f"""\
import sys
sys.path[:] = sys.argv[4:]
from {__name__} import _serve
_serve(*map(int, sys.argv[1:4]))
"""
_OUTPUT_BYTES = 600
_EXIT_SECONDS = 2


class ChildProcess:
    """One long-lived Python child, started by the first call. POSIX only.

    `name` is what errors call it, such as "the Acme compiler". The child does not import the
    user's script, prints nowhere, and ends with its parent. Concurrent calls run one at a time,
    and a forked parent starts a child of its own. `environment` has variables to set in the child,
    such as `LD_LIBRARY_PATH`, which the loader reads only when a process starts.
    """

    def __init__(self, name: str, environment: Mapping[str, str] | None = None) -> None:
        self.name, self._environment = name, dict(environment or {})
        self._lock = threading.Lock()
        self._child: _Child | None = None
        _instances.add(self)

    def call(self, function: Callable[..., _T], /, *args: Any, timeout: float | None = None) -> _T:
        """`function(*args)` in the child. It must be a module-level function outside `__main__`.

        Arguments and the result are pickled, but the data of contiguous NumPy arrays is copied
        through shared memory. What the function leaves in its module stays until the child ends.

        After a crash, or `timeout` seconds, this raises `EngineError` and the next call gets a
        fresh child. An `OfframpError` or `MemoryError` passes through; any other exception is a
        bug, and becomes a `RuntimeError` with the child's traceback.
        """
        from offramp._plugin import shared_memory

        request = shared_memory.dumps((function, args))
        result: _T
        with self._lock:
            if self._child is None or self._child.process.poll() is not None:
                self._stop()
                self._child = _Child(self._environment)
            memory = self._child.memory
            try:
                reply = self._child.exchange(
                    self.name, shared_memory.store(memory, request), timeout
                )
            except BaseException:
                # Ctrl-C too: the late reply would be taken for the next call's.
                self._stop()
                raise
            error, result = shared_memory.loads(memory, reply)
            shared_memory.trim(memory)
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        """End the child, if there is one. A later call starts another."""
        with self._lock:
            self._stop()

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.stop()


class _Child:
    """The parent's side of one child. `stop` also runs when this is collected, and at exit."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        import subprocess
        import tempfile
        from multiprocessing import Pipe

        from offramp._plugin import shared_memory

        self._owned = contextlib.ExitStack()
        self.stop = weakref.finalize(self, self._owned.close)
        self._output = self._owned.enter_context(tempfile.TemporaryFile("a+b", buffering=0))  # noqa: SIM115
        self.memory = self._owned.enter_context(shared_memory.create()).fileno()
        self._channel, their_channel = Pipe()
        their_lifeline, self._lifeline = Pipe(duplex=False)
        self._owned.enter_context(self._channel)
        self._owned.enter_context(self._lifeline)
        with their_channel, their_lifeline:
            descriptors = (their_channel.fileno(), their_lifeline.fileno(), self.memory)
            self.process = process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOTSTRAP, *map(str, (*descriptors, *sys.path))],
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=descriptors,
                start_new_session=True,
            )

        def kill() -> None:
            # A forked parent is not the child's parent, so there `poll` takes the child for gone.
            if process.poll() is None:
                # macOS refuses to signal a group whose last process has just ended.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

        self._owned.callback(kill)

    def exchange(self, name: str, request: bytes, timeout: float | None) -> bytes:
        self._output.truncate(0)
        try:
            self._channel.send_bytes(request)
            if self._channel.poll(timeout):
                return self._channel.recv_bytes()
            reason = f"did not finish within {timeout:g} seconds"
        except (EOFError, OSError):
            reason = self._exit_reason()
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _OUTPUT_BYTES))
        output = " ".join(self._output.read().decode(errors="replace").split())
        raise EngineError(f"{name} {reason}" + (f"; its last output: {output}" if output else ""))

    def _exit_reason(self) -> str:
        import subprocess

        try:
            status = self.process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        if status >= 0:
            return f"exited with status {status}"
        names = {number.value: number.name for number in signal.Signals}
        return f"crashed with {names.get(-status, f'signal {-status}')}"


_instances: weakref.WeakSet[ChildProcess] = weakref.WeakSet()


def _disown_children() -> None:
    """Close a fork's copies of the pipes, which would keep the children alive after the parent."""
    for instance in _instances:
        instance._lock = threading.Lock()
        instance._stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_children)


def _serve(channel_descriptor: int, lifeline: int, memory: int) -> None:
    """The child's main loop."""
    import fcntl
    import resource
    import traceback
    from multiprocessing.connection import Connection

    from offramp._plugin import shared_memory

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.set_inheritable(channel_descriptor, False)
    os.set_inheritable(memory, False)
    # When the parent's end of the lifeline closes, Linux ends this process group with SIGIO.
    # Unlike a watching thread, that works while a library hangs holding the interpreter lock.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    with contextlib.suppress(OSError):  # Other systems may not allow it on a pipe.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def answer(function: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
        return shared_memory.store(memory, shared_memory.dumps((None, function(*args))))

    channel = Connection(channel_descriptor)
    lost = Connection(lifeline, writable=False)
    with contextlib.suppress(EOFError, OSError):
        while channel.poll(None) and not lost.poll():
            try:
                channel.send_bytes(answer(*shared_memory.loads(memory, channel.recv_bytes())))
            except (OfframpError, MemoryError) as error:
                channel.send((error, None))
            except Exception:
                channel.send((RuntimeError(traceback.format_exc()), None))
    os._exit(0)
