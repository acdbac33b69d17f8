"""The plugin hooks, which `offramp.sdk.hookspecs` re-exports."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from collections.abc import Mapping

    from offramp._ir.executable import Compiled
    from offramp._ir.subgraph import Op, Subgraph
    from offramp._plugin.backend import Backend
    from offramp._plugin.delegate import Delegate, RuntimeAdapter, Serializer
    from offramp._plugin.pte import PteWriter
    from offramp._plugin.review import Review
    from offramp._plugin.visitor import NodeVisitor

hookspec = pluggy.HookspecMarker("offramp")
hookimpl = pluggy.HookimplMarker("offramp")
"""Marks a function of a plugin's module as its implementation of the hook of that name."""


@hookspec(firstresult=True)
def offramp_backend() -> Backend:
    """Describe the backend. Listing calls only this, so import the rest inside the other hooks."""
    raise NotImplementedError


@hookspec
def offramp_node_visitors() -> list[NodeVisitor]:
    """The visitors, usually `visitors_in("my_plugin.visitors")`."""
    raise NotImplementedError


@hookspec(firstresult=True)
def offramp_serializer() -> type[Serializer] | None:
    """Optional. The serializer, if it is not the default one."""


@hookspec(firstresult=True)
def offramp_runtime_adapter() -> type[RuntimeAdapter]:
    """The class that runs a payload."""
    raise NotImplementedError


@hookspec(firstresult=True)
def offramp_validate_op(op: Op, options: Any) -> str | None:
    """Optional. Ask the vendor's library about a recorded operation: a reason refuses its node."""


@hookspec(firstresult=True)
def offramp_review_partition(graph: Subgraph, options: Any) -> Review | None:
    """Optional. Accept a partition with None, or return a `Review` to split it or refuse nodes.

    `graph` is what the serializer would get. This runs while partitioning, perhaps several times
    for the same nodes, so it must work without the engine and should not read constants' `data`.
    """


@hookspec(firstresult=True)
def offramp_compile(delegate: Delegate) -> Compiled | str | None:
    """Optional. Compile a payload ahead of time; the result is saved beside it.

    Return a sentence for the plan instead if compiling has to wait for another machine. Raise
    `EngineError` if the compiler rejects the partition or crashes: the nodes at fault then move to
    the next backend, or the partition is split if its parts compile. Any other `OfframpError` stops
    the lowering.
    """


@hookspec(firstresult=True)
def offramp_export_native(delegate: Delegate, stem: Path) -> list[Path] | None:
    """Optional. Write the partition as the vendor's own files, and return their paths.

    `stem` is a path in a directory that exists, such as "out/partition0-acme". Add a suffix to it.
    """


@hookspec(firstresult=True)
def offramp_pte_writer() -> type[PteWriter] | None:
    """Optional. The class that writes partitions as delegates for ExecuTorch's runtime."""


@hookspec(firstresult=True)
def offramp_describe_machine(options: Any, run_options: Any) -> Mapping[str, str] | None:
    """Optional. The chip, and the versions of the SDK, driver and libraries, each under a label.

    `offramp conform --report` shows them, and its users post that report in public: give no serial
    number or path. It is called in a worker process, also where the engine cannot start, so give
    "not found" for what is missing instead of raising.
    """


@hookspec(firstresult=True)
def offramp_probes(torch: Any) -> Mapping[str, tuple[Any, ...]] | None:
    """Optional. A few calls aimed at the engine's known faults, which the conformance kit adds.

    Each is `(function, *args)` under a name, with a PyTorch function or module. Tensors among the
    arguments are inputs, and `nn.Parameter`s constants. `torch` is the module, already seeded, so
    that the plugin need not import it.
    """
