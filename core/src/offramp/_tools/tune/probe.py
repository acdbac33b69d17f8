"""Runs a candidate in a child process, so that an engine's crash does not end the tuning.

The child imports this module, so it must not import torch.
"""

import contextlib
import os
import tempfile
from collections.abc import Sequence

from offramp._errors import OfframpError
from offramp._format import container
from offramp._ir.executable import Executable
from offramp._plugin import run_options
from offramp._plugin.child import ChildProcess
from offramp._runtime import tensors
from offramp._runtime.instance import Instance
from offramp._tools.tune.timing import TimedCall


class Probe:
    def __init__(self, calls: Sequence[TimedCall], threads: int) -> None:
        self._child, self._threads = ChildProcess("its engine"), threads
        self._calls = [
            call._replace(
                leaves=[tensors.to_array(x) if tensors.is_tensor(x) else x for x in call.leaves]
            )
            for call in calls
        ]

    def check(self, executables: Sequence[Executable], timeout: float | None) -> None:
        """Raises `EngineError` for a crash or a timeout, and for nothing else.

        The child lacks what the user's script has registered, such as custom operators, so an
        exception there proves nothing. Without a child or room for the file, there is no check.
        """
        if os.name != "posix":
            return
        with contextlib.ExitStack() as stack:
            try:
                self._child.call(os.getpid)
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="offramp-tune-"))
                path = os.path.join(folder, "candidate.offramp")
                container.write(container.Contents(executables, {}), path)
            except (OfframpError, OSError):
                return
            arguments = path, self._calls, self._threads, run_options.current()
            self._child.call(_run, *arguments, timeout=timeout)

    def close(self) -> None:
        self._child.close()


def _run(
    path: str, calls: Sequence[TimedCall], threads: int, options: run_options.RunOptions
) -> None:
    with contextlib.suppress(Exception), run_options.using(options):
        instance = Instance(container.read(path, check_weights=False).executables, threads, False)
        with contextlib.closing(instance.session):
            for call in (*calls, *calls):
                call.time(instance)
