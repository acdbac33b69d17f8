"""Serializes and compiles partitions."""

import dataclasses
from collections.abc import Mapping, Sequence

from offramp._compiler.link.in_place import update_in_place
from offramp._compiler.link.linker import link
from offramp._compiler.partition.claims import Claim
from offramp._errors import PluginError
from offramp._ir.executable import Compiled, Step
from offramp._ir.values import Value
from offramp._ir.weights import Weights
from offramp._plugin.delegate import Delegate
from offramp._plugin.discovery import MASKS, blame


def build_step(
    claims: Sequence[Claim],
    outputs: Sequence[Value],
    weights: Weights,
    index: int = 0,
    states: Mapping[Value, Value] | None = None,
) -> tuple[Step, list[str]]:
    """The claims as one step, and what the plan should say of it. May raise `EngineError`.

    `states` are those that may be overwritten with their next values.
    """
    target = claims[0].target
    plugin = target.plugin
    graph = link(claims, outputs, target)
    if states and target.is_host:
        graph = update_in_place(graph, states)
    with blame(plugin.package, "serializing a partition"):
        serializer = plugin.serializer(target.options)
        serializer.for_pte = target.pte is not None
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
    )
    with blame(plugin.package, "compiling a partition"):
        compiled = plugin.hook.offramp_compile(delegate=delegate)
    options = dataclasses.asdict(target.options)
    if target.max_magnitude is not None:
        masks = {value for claim in claims for value in claim.masks}
        options[MASKS] = tuple(i for i, v in enumerate((*graph.inputs, *outputs)) if v in masks)
    step = Step(
        backend=plugin.name,
        package=plugin.package,
        options=options,
        inputs=graph.inputs,
        outputs=tuple(outputs),
        payload=payload,
        payload_version=delegate.payload_version,
        partition=index,
        compiled=compiled if isinstance(compiled, Compiled) else None,
    )
    return step, [compiled] if isinstance(compiled, str) else []
