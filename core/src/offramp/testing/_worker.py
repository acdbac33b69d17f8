"""A child process in which a backend may crash or hang without harm to the run."""

import contextlib
import faulthandler
import os
import signal
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from offramp._errors import EngineError, OfframpError
from offramp._plugin.child import ChildProcess

# What errors call the worker, so the detail of a sample that killed it starts with this.
PROCESS = "the process"
_STACK_LINES = 6
# A request that has used this share of its time limit writes its stack, in case it has hung.
_NEARLY_LATE = 0.9


class Died(OfframpError):
    """A request crashed or timed out. The worker starts a fresh process for the next."""


class Worker:
    """Calls the functions of `_service` in a child process, so this one needs no torch.

    The child is a new interpreter, never a fork: GPU and NPU drivers do not survive one.
    """

    def __init__(self, with_opinfo: bool) -> None:
        self._with_opinfo = with_opinfo
        self._process = ChildProcess(PROCESS)
        self._pid: int | None = None
        self._closed = False

    def call(self, request: str, *args: Any, timeout: float | None = None) -> Any:
        """The reply. Raises `Died` after a crash or `timeout` seconds, not counting start-up."""
        self._pid = None if self._closed else self._process.call(os.getpid)
        with tempfile.NamedTemporaryFile("r", errors="replace") as stack:
            if self._closed:
                raise OfframpError("the conformance run was stopped")
            try:
                self._process.call(_serve, stack.name, None, "start", self._with_opinfo)
                try:
                    return self._process.call(
                        _serve, stack.name, timeout, request, *args, timeout=timeout
                    )
                except EngineError as error:
                    frames = [line.strip() for line in stack if line.strip()][:_STACK_LINES]
                    raise Died("\n    ".join([str(error), *frames])) from None
            finally:
                self._pid = None

    def close(self) -> None:
        """End the process, even while another thread waits for its reply."""
        self._closed = True
        if pid := self._pid:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
        self._process.close()


def _serve(stack_path: str, timeout: float | None, request: str, *args: Any) -> Any:
    """Runs in the child. A crash or a hang writes the Python stack to `stack_path`."""
    from offramp.testing import _service

    with open(stack_path, "w") as stack:
        faulthandler.enable(stack, all_threads=False)
        if timeout:
            faulthandler.dump_traceback_later(_NEARLY_LATE * timeout, file=stack)
        try:
            return getattr(_service, request)(*args)
        except EngineError as error:  # In the parent, that class means that the child is gone.
            raise OfframpError(str(error)) from error
        finally:
            faulthandler.cancel_dump_traceback_later()
            faulthandler.disable()


_idle: dict[tuple[Any, ...], list[Worker]] = defaultdict(list)


@contextlib.contextmanager
def borrow(with_opinfo: bool) -> Iterator[Worker]:
    """A worker that is then kept for the next run, since starting one takes seconds."""
    idle = _idle[with_opinfo, *sys.path]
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
