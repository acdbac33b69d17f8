"""Compiles a partition with Samsung's SDK, in a child process, since the SDK may crash or hang."""

import os

from offramp.sdk import ChildProcess, Compiled, Delegate, OfframpError
from offramp_enn import litecore, vocabulary
from offramp_enn.indices import IndexGuard
from offramp_enn.installation import ROOT_VARIABLE, libraries, missing
from offramp_enn.options import CHIPSETS

_child = ChildProcess("Samsung's ENN compiler")


def compile_model(delegate: Delegate) -> Compiled:
    """The partition as an NNC model."""
    if reason := missing():
        raise OfframpError(f"cannot compile for ENN: {reason}")
    graph = vocabulary.checked(delegate.graph())
    IndexGuard(graph)
    chipset, timeout = delegate.options.chipset, delegate.options.compile_timeout
    model = _child.call(litecore.generate, libraries(), graph, CHIPSETS[chipset], timeout=timeout)
    return Compiled(data=model, info={"chipset": chipset})


def compile_if_possible(delegate: Delegate) -> Compiled | str:
    """As `compile_model`, or, for a user who has named no SDK, a sentence for the plan."""
    if os.environ.get(ROOT_VARIABLE):
        return compile_model(delegate)
    IndexGuard(vocabulary.checked(delegate.graph()))
    return f"not compiled yet: {missing()}"
