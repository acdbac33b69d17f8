"""Calls Qualcomm's library in the child process, and tells the machine's faults from a graph's.

The core answers an `EngineError` by moving nodes to the next backend. So that class is raised only
while the library still handles a known-good graph. Any other failure is a `MachineError`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from offramp.sdk import ChildProcess, EngineError, OfframpError
from offramp_qnn import installation, worker
from offramp_qnn.binding.htp import Chip, UnreadableBinaryError
from offramp_qnn.installation import MachineError
from offramp_qnn.options import QnnOptions
from offramp_qnn.socs import SOCS, soc_name, soc_number

CHILD = ChildProcess("Qualcomm's QNN library")

_T = TypeVar("_T")
_CHECK_SECONDS = 60.0


def device(options: QnnOptions) -> worker.Device:
    library, has_npu = installation.usable_library(), not installation.emulates()
    if has_npu:
        start(library, has_npu)  # So that a fault of the NPU is not blamed on `soc`.
    return library, has_npu, soc_number(options.soc)


def call(function: Callable[..., _T], options: QnnOptions, *args: Any) -> _T:
    """`function(device, *args)` in the child."""
    with checked(options, on_npu=function is worker.load):
        return CHILD.call(function, device(options), *args, timeout=options.timeout)


@contextlib.contextmanager
def checked(options: QnnOptions, on_npu: bool) -> Iterator[None]:
    """After a failure, compile a one-op graph, and with `on_npu` run it too."""
    try:
        yield
    except MachineError:
        _record_failure()
        raise
    except EngineError as failure:
        if on_npu and not isinstance(failure, UnreadableBinaryError):
            CHILD.close()  # Its handles are stale if the NPU has restarted.
        timeout = min(options.timeout, _CHECK_SECONDS)
        try:
            CHILD.call(worker.self_test, device(options), on_npu, timeout=timeout)
        except OfframpError as error:
            _record_failure()
            first = "" if str(failure) == str(error) else f". The first failure was: {failure}"
            raise MachineError(
                f"Qualcomm's QNN library fails on this machine even for a one-op graph: {error}"
                f"{first}. Check its installation, the NPU's driver and the `timeout` option, or "
                f"leave 'qnn' out of backends{installation.dma_heap_advice()}"
            ) from failure
        raise


def _record_failure() -> None:
    """Make the next check of availability try the library."""
    installation.failed.add(installation.library())
    start.cache_clear()


@functools.cache
def start(library: Path, has_npu: bool) -> tuple[str, Chip]:
    """The SDK's version and this machine's chip. Raises `MachineError` if the library fails."""
    try:
        return CHILD.call(worker.start, library, has_npu, timeout=_CHECK_SECONDS)
    except (EngineError, MachineError) as error:
        advice = installation.dma_heap_advice()
        raise MachineError(f"cannot start {library}: {error}{advice}") from error


def describe(options: QnnOptions) -> dict[str, str]:
    """For a hardware report, which is wanted also where the library cannot start."""
    facts = {"Chip": "no Snapdragon NPU", "Compiled for": options.soc, "QNN SDK": "not started"}
    try:
        facts["QNN SDK"], chip = start(installation.usable_library(), not installation.emulates())
    except OfframpError as error:
        facts |= {"Chip": "unknown", "QNN error": str(error)}
    else:
        if not installation.emulates():
            name = soc_name(chip.number)
            facts["Chip"] = (
                f"{name} (QNN number {chip.number}, Hexagon v{chip.hexagon}, "
                f"{chip.vtcm_mb} MB of VTCM){'' if name in SOCS else ', not in the table'}"
            )
    return facts | installation.driver_facts()
