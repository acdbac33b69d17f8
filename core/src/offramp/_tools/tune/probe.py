"""Compiles and runs a candidate in a child process, so that a crash or a hang costs only it.

The child imports this module, so it must not import torch.
"""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from offramp._errors import EngineError, OfframpError
from offramp._format import container
from offramp._ir.executable import Executable
from offramp._ir.weights import Weights, aligned_copy
from offramp._plugin import discovery, run_options
from offramp._plugin.child import ChildProcess
from offramp._plugin.delegate import Delegate
from offramp._runtime import tensors
from offramp._runtime.instance import Instance
from offramp._tools.tune.timing import TimedCall


class Probe:
    """Its methods raise `OfframpError` for a crash or a timeout, and for nothing else.

    The child lacks what the user's script has registered, such as custom operators, so an
    exception there proves nothing.
    """

    def __init__(
        self, calls: Sequence[TimedCall], threads: int, timeout: Callable[[], float]
    ) -> None:
        self._child, self._threads, self._timeout = ChildProcess("it"), threads, timeout
        self._calls = [
            call._replace(
                leaves=[tensors.to_array(x) if tensors.is_tensor(x) else x for x in call.leaves]
            )
            for call in calls
        ]

    def compile(self, plugin: discovery.Plugin, delegate: Delegate) -> object:
        """The result of the plugin's compile hook, or None if the child got none."""
        if not plugin.hook.offramp_compile.get_hookimpls() or not self._has_child():
            return None
        weights = delegate.weights  # It holds weak references, which cannot be pickled.
        fields = {f.name: getattr(delegate, f.name) for f in dataclasses.fields(delegate)}
        fields["weights"] = weights._blocks, weights._checksums, weights._narrowed
        return self._call("compiling", _compile, plugin.name, fields)

    def run(self, executables: Sequence[Executable]) -> None:
        """Without a child or room for the file, this does nothing."""
        if not self._has_child():
            return
        with (
            contextlib.suppress(OSError),
            tempfile.TemporaryDirectory(prefix="offramp-tune-") as folder,
        ):
            path = os.path.join(folder, "candidate.offramp")
            try:
                container.write(container.Contents(executables, {}), path)
            except OfframpError:
                return
            self._call("running", _run, path, self._calls, self._threads)

    def close(self) -> None:
        self._child.close()

    def _has_child(self) -> bool:
        try:
            return os.name == "posix" and bool(self._child.call(os.getpid))
        except (OfframpError, OSError):
            return False

    def _call(self, doing: str, function: Callable[..., object], *args: Any) -> object:
        timeout, options = self._timeout(), run_options.current()
        try:
            return self._child.call(_quietly, options, function, *args, timeout=timeout)
        except EngineError as error:
            # An `EngineError` would make the core search for the node at fault, one hang at a time.
            raise OfframpError(f"while {doing}, {error}") from None
        except Exception:  # Something could not be pickled.
            return None


def _quietly(
    options: run_options.RunOptions, function: Callable[..., object], *args: Any
) -> object:
    with contextlib.suppress(Exception), run_options.using(options):
        return function(*args)
    return None


def _compile(backend: str, fields: dict[str, Any]) -> object:
    blocks, checksums, narrowed = fields.pop("weights")
    weights = Weights._of(list(map(aligned_copy, blocks)), checksums, narrowed=narrowed)
    delegate = Delegate(weights=weights, **fields)
    return discovery.plugin(backend).hook.offramp_compile(delegate=delegate)


def _run(path: str, calls: Sequence[TimedCall], threads: int) -> None:
    instance = Instance(container.read(path, check_weights=False).executables, threads, False)
    with contextlib.closing(instance.session):
        for call in (*calls, *calls):
            call.time(instance)
