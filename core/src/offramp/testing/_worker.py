"""A process in which a backend may crash or hang without harm to the run."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from offramp._errors import OfframpError

_LOG_LINES = 8


class Died(OfframpError):
    """The process that served a request ended. The worker is ready for the next."""


class Worker:
    """Sends requests to `_service.Requests`, which sees the packages that this process sees."""

    def __init__(self, with_opinfo: bool) -> None:
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._connection, theirs = multiprocessing.Pipe()
        module = "offramp.testing._service"
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(with_opinfo)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,
            )
        self.close = weakref.finalize(self, _end, process, self._log, os.getpid())

    def call(self, request: str, *args: Any, timeout: float = 0) -> Any:
        """The reply. Raises `Died` after a crash or `timeout` seconds, where 0 is no limit."""
        try:
            self._connection.send((request, args, timeout))
            kind, reply = self._connection.recv()
        except (EOFError, OSError):
            output = self._output()[-1:]
            raise OfframpError(f"the conformance worker ended: {''.join(output)}") from None
        output = self._output()
        if kind == "died":
            raise Died("\n    ".join([_cause(reply, timeout), *_telling(output)]))
        if kind == "error":
            raise OfframpError(reply)
        return reply

    def _output(self) -> list[str]:
        """The lines that the process has printed since the last request."""
        if self._log.closed:
            return []
        self._log.seek(0)
        text = self._log.read().decode(errors="replace")
        self._log.truncate(0)
        return [line for line in text.splitlines() if line.strip()]


def _end(process: subprocess.Popen[bytes], log: Any, owner: int) -> None:
    if os.getpid() == owner:
        # The group also holds the forked copy, and whatever a plugin started.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        log.close()


def _cause(status: int, timeout: float) -> str:
    if status == -signal.SIGALRM:
        return f"no answer within {timeout:g} s"
    if status < 0:
        return f"the process died: {signal.strsignal(-status)}"
    return f"the process exited with status {status}"


def _telling(output: list[str]) -> list[str]:
    """The last words of the process, and the innermost frames of its stack dump."""
    dump = next((n for n, line in enumerate(output) if "most recent call first" in line), None)
    if dump is None:
        return output[-_LOG_LINES:]
    return output[max(dump - _LOG_LINES // 2, 0) : dump + _LOG_LINES // 2]


_idle: dict[tuple[Any, ...], list[Worker]] = defaultdict(list)


@contextlib.contextmanager
def borrow(with_opinfo: bool) -> Iterator[Worker]:
    """A worker that is then kept for the next run, since starting one takes seconds."""
    idle = _idle[with_opinfo, os.getpid(), *sys.path]
    try:
        worker = idle.pop()
    except IndexError:
        worker = Worker(with_opinfo)
    try:
        yield worker
    except BaseException:
        worker.close()
        raise
    idle.append(worker)
