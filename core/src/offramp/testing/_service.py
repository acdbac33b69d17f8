"""What a worker process does. Run as a module, it serves the requests of `_worker.Worker`.

The first process only imports, which takes seconds. A forked copy of it does the work and loads
the plugins, and is replaced at once when it crashes or its alarm goes off.
"""

from __future__ import annotations

import faulthandler
import functools
import logging
import os
import signal
import sys
import warnings
from multiprocessing.connection import Connection
from typing import NoReturn

import torch
import torch.fx.config

from offramp._errors import OfframpError
from offramp._plugin.discovery import ConfiguredBackend, backend
from offramp.testing import _catalog, _reproducer
from offramp.testing._grids.groups import BY_SCHEME
from offramp.testing._quantized import QuantizedTrial
from offramp.testing._results import QUANTIZED
from offramp.testing._sample import Sample
from offramp.testing._trial import Trial, Unexportable

_samples = functools.lru_cache(1)(_catalog.samples_of)


@functools.lru_cache(64)
def _trial(operator: str, names: tuple[str, ...]) -> Trial:
    samples = [_samples(operator)[name] for name in names]
    if operator.startswith(QUANTIZED):
        return QuantizedTrial(samples, operator.removeprefix(QUANTIZED) in BY_SCHEME)
    return Trial(samples)


def _configured(spec: tuple[str, dict[str, object]]) -> ConfiguredBackend:
    return backend(spec[0], **spec[1])


class Requests:
    """Each method is a request. A backend travels as its name and its options."""

    @staticmethod
    def operators(with_opinfo: bool) -> list[str]:
        return _catalog.operator_names(with_opinfo)

    @staticmethod
    def samples(operator: str) -> dict[str, tuple[str, int]]:
        """Each sample's description, and its number of elements."""
        return {
            name: (str(sample), sum(x.numel() for x in sample.tensors()))
            for name, sample in _samples(operator).items()
        }

    @staticmethod
    def export(operator: str, names: tuple[str, ...]) -> str:
        """Why the samples do not export as one module, or nothing."""
        try:
            _trial(operator, names)
        except Unexportable as error:
            return str(error)
        return ""

    @staticmethod
    def run(
        operator: str, names: tuple[str, ...], spec: tuple[str, dict[str, object]]
    ) -> list[tuple[str, ...]]:
        return [tuple(finding) for finding in _trial(operator, names).run(_configured(spec))]

    @staticmethod
    def reproduce(
        operator: str, names: tuple[str, ...], spec: tuple[str, dict[str, object]]
    ) -> str:
        chosen = _configured(spec)
        trial = _trial(operator, names)
        script = "" if isinstance(trial, QuantizedTrial) else _reproducer.script(trial, chosen)
        return script or _reproducer.rerun_script(chosen, operator)


def _serve(connection: Connection[object, tuple[str, tuple[object, ...], float]]) -> NoReturn:
    faulthandler.enable(all_threads=False)
    # The alarm's default action ends the process even inside a vendor's library.
    faulthandler.register(signal.SIGALRM, all_threads=False, chain=True)
    while True:
        request, args, timeout = connection.recv()
        signal.setitimer(signal.ITIMER_REAL, timeout)
        try:
            reply = ("done", getattr(Requests, request)(*args))
        except OfframpError as error:
            reply = ("error", str(error))
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send(reply)


def main(descriptor: int, with_opinfo: bool) -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    # Source lines would all be the kit's own, and they take a good part of an export's time.
    torch.fx.config.do_not_emit_stack_traces = True
    # A thread pool would not survive the fork.
    torch.set_num_threads(1)
    connection: Connection[object, tuple[str, tuple[object, ...], float]] = Connection(descriptor)
    if with_opinfo:
        _catalog.opinfos()
    # The first export imports much of PyTorch's compiler.
    Trial([Sample(torch.neg, (torch.ones(1),))])
    while True:
        child = os.fork()
        if not child:
            _serve(connection)
        # Once the other end has closed, this fails and ends the loop.
        connection.send(("died", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2] == "True")
