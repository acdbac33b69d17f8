"""Compiles a partition with Samsung's SDK, in a child process, since the SDK may crash or hang."""

import os

from offramp.sdk import ChildProcess, Compiled, Delegate, OfframpError
from offramp_enn.binding import litecore
from offramp_enn.indices import IndexGuard
from offramp_enn.installation import ROOT_VARIABLE, libraries, missing
from offramp_enn.options import CHIPSETS
from offramp_enn.validation.payload import checked

_child = ChildProcess("Samsung's ENN compiler")


def compile_model(delegate: Delegate) -> Compiled:
    """The partition as an NNC model."""
    if reason := missing():
        raise OfframpError(f"cannot compile for ENN: {reason}")
    graph = checked(delegate.graph())
    IndexGuard(graph)
    chipset, timeout = delegate.options.chipset, delegate.options.compile_timeout
    model = _child.call(litecore.generate, libraries(), graph, CHIPSETS[chipset], timeout=timeout)
    return Compiled(data=model, info={"chipset": chipset})


def compile_if_possible(delegate: Delegate) -> Compiled | str:
    """As `compile_model`, but if no SDK is configured, a note for the plan."""
    if os.environ.get(ROOT_VARIABLE):
        return compile_model(delegate)
    IndexGuard(checked(delegate.graph()))
    return f"not compiled yet: {missing()}"
