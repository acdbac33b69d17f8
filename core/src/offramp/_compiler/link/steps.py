"""Serializes and compiles partitions."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar

from offramp._compiler.link.in_place import update_in_place
from offramp._compiler.link.linker import link
from offramp._compiler.partition.claims import Claim
from offramp._errors import PluginError
from offramp._ir.executable import Compiled, Step
from offramp._ir.values import Value
from offramp._ir.weights import Weights
from offramp._plugin.delegate import Delegate
from offramp._plugin.discovery import Plugin, blame


def compile_here(plugin: Plugin, delegate: Delegate) -> object:
    with blame(plugin.package, "compiling a partition"):
        return plugin.hook.offramp_compile(delegate=delegate)


# `tune` replaces this, to run compilers in a child process.
compiler: ContextVar[Callable[[Plugin, Delegate], object]] = ContextVar(
    "compiler", default=compile_here
)


def build_step(
    claims: Sequence[Claim],
    outputs: Sequence[Value],
    weights: Weights,
    index: int = 0,
    states: Mapping[Value, Value] | None = None,
) -> tuple[Step, list[str]]:
    """Build one step from the claims, with its notes for the plan. May raise `EngineError`.

    `states` maps each buffer that may be updated in place to its next value.
    """
    target = claims[0].target
    plugin = target.plugin
    graph = link(claims, outputs, target)
    if states and target.is_host:
        graph = update_in_place(graph, states)
    with blame(plugin.package, "serializing a partition"):
        serializer = plugin.serializer(
            target.options, for_pte=target.pte is not None, symbols=target.symbols
        )
        payload = serializer.serialize(graph, weights)
    if not isinstance(payload, bytes):
        raise PluginError(f"{plugin.package}: its serializer must return bytes")
    delegate = Delegate(
        payload=payload,
        payload_version=plugin.backend.payload_version,
        weights=weights,
        options=target.options,
        inputs=graph.inputs,
        outputs=tuple(outputs),
        symbols=target.symbols,
    )
    compiled = compiler.get()(plugin, delegate)
    masks = {value for claim in claims for value in claim.masks}
    step = Step(
        backend=plugin.name,
        package=plugin.package,
        options=dataclasses.asdict(target.options),
        inputs=graph.inputs,
        outputs=tuple(outputs),
        payload=payload,
        payload_version=delegate.payload_version,
        partition=index,
        compiled=compiled if isinstance(compiled, Compiled) else None,
        masks=tuple(i for i, value in enumerate((*graph.inputs, *outputs)) if value in masks),
        symbols=tuple(target.symbols.values()),
    )
    return step, [compiled] if isinstance(compiled, str) else []
