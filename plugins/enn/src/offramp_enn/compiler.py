"""Compiles a partition with Samsung's SDK, in a child process, since the SDK may crash or hang."""

import functools
import os
import re
from pathlib import Path

from offramp.sdk import (
    ChildProcess,
    Compiled,
    Delegate,
    EngineError,
    OfframpError,
    Op,
    Subgraph,
    Value,
)
from offramp_enn.binding import litecore
from offramp_enn.indices import IndexGuard
from offramp_enn.installation import ROOT_VARIABLE, libraries, missing
from offramp_enn.legalize import engine_graph
from offramp_enn.options import CHIPSETS

# What a dynamic loader prints when it ends a process.
_LOADER_ERROR = re.compile("symbol lookup error|error while loading shared libraries|CANNOT LINK")
_CHECK_SECONDS = 120


@functools.lru_cache(1)
def _child(directory: Path) -> ChildProcess:
    """The SDK's libraries load one another by name, so its folder is on the child's path."""
    path = os.pathsep.join(filter(None, (str(directory), os.environ.get("LD_LIBRARY_PATH"))))
    return ChildProcess("Samsung's ENN compiler", {"LD_LIBRARY_PATH": path})


def compile_model(delegate: Delegate) -> Compiled:
    """The partition as an NNC model. An `EngineError` means that the SDK rejects this partition."""
    if reason := missing():
        raise OfframpError(f"cannot compile for ENN: {reason}")
    graph = engine_graph(delegate)
    IndexGuard(graph)
    chipset, directory = delegate.options.chipset, libraries()
    try:
        model = _generate(directory, graph, chipset, delegate.options.compile_timeout)
    except EngineError as error:
        if _LOADER_ERROR.search(str(error)):
            raise _broken(directory, str(error)) from None
        _require_working(directory, chipset)
        raise
    return Compiled(data=model, info={"chipset": chipset})


def compile_if_possible(delegate: Delegate) -> Compiled | str:
    """As `compile_model`, but if no SDK is configured, a note for the plan."""
    if os.environ.get(ROOT_VARIABLE):
        return compile_model(delegate)
    IndexGuard(engine_graph(delegate))
    return f"not compiled yet: {missing()}"


def _generate(directory: Path, graph: Subgraph, chipset: str, timeout: float) -> bytes:
    child = _child(directory)
    return child.call(litecore.generate, directory, graph, CHIPSETS[chipset], timeout=timeout)


@functools.cache
def _require_working(directory: Path, chipset: str) -> None:
    """Raises if the SDK is at fault. It gives the same status for that as for a rejected node."""
    child = _child(directory)
    try:
        errors = child.call(litecore.loader_errors, directory, timeout=_CHECK_SECONDS)
    except EngineError:
        errors = []  # Its libraries need not tolerate being loaded all together.
    child.close()
    if errors:
        raise _broken(directory, f"cannot load {errors[0]}")
    x, y, total = (Value("float32", (1, 3, 8, 8)) for _ in range(3))
    addition = Subgraph((x, y), (total,), (Op("ELTSUM", (x, y), (total,), origin="add"),))
    try:
        _generate(directory, addition, chipset, _CHECK_SECONDS)
    except EngineError as error:
        raise _broken(directory, f"it fails on a single addition for {chipset} ({error})") from None


def _broken(directory: Path, reason: str) -> OfframpError:
    return OfframpError(
        f"Samsung's SDK in {directory} does not work: {reason}. Unpack all of it again, and "
        f"install any library that `ldd` misses in that folder. {litecore.REQUIREMENTS}"
    )
