"""Compiles a partition with Samsung's SDK, in a child process, since the SDK may crash or hang."""

import os
from pathlib import Path

from offramp.sdk import ChildProcess, Compiled, Delegate, OfframpError
from offramp_enn import litecore, vocabulary
from offramp_enn.indices import IndexGuard
from offramp_enn.options import CHIPSETS

ROOT_VARIABLE = "EXYNOS_AI_LITECORE_ROOT"

_child = ChildProcess("Samsung's ENN compiler")


def _libraries() -> Path:
    return Path(os.environ[ROOT_VARIABLE], "lib", "x86_64-linux").absolute()


def missing() -> str:
    """Why nothing can be compiled here, or "" if the SDK is in place."""
    if not os.environ.get(ROOT_VARIABLE):
        return f"compiling needs {ROOT_VARIABLE} set to Samsung's Exynos AI LiteCore SDK"
    for name in litecore.LIBRARIES:
        if not os.path.isfile(_libraries() / name):
            return f"{ROOT_VARIABLE} is not Samsung's SDK: there is no {_libraries() / name}"
    return ""


def compile_model(delegate: Delegate) -> Compiled:
    """The partition as an NNC model."""
    if reason := missing():
        raise OfframpError(f"cannot compile for ENN: {reason}")
    graph = vocabulary.checked(delegate.graph())
    IndexGuard(graph)
    chipset, timeout = delegate.options.chipset, delegate.options.compile_timeout
    model = _child.call(litecore.generate, _libraries(), graph, CHIPSETS[chipset], timeout=timeout)
    return Compiled(data=model, info={"chipset": chipset})


def compile_if_possible(delegate: Delegate) -> Compiled | str:
    """As `compile_model`, or, for a user who has named no SDK, a sentence for the plan."""
    if os.environ.get(ROOT_VARIABLE):
        return compile_model(delegate)
    IndexGuard(vocabulary.checked(delegate.graph()))
    return f"not compiled yet: {missing()}"
