"""Targets: the backends that a model is lowered for, each with its options."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from offramp._compiler.visitor_targets import check_visitor_targets
from offramp._errors import OfframpError
from offramp._ir.executable import Symbol
from offramp._plugin import discovery
from offramp._plugin.discovery import HOST, TORCH, ConfiguredBackend, Plugin
from offramp._plugin.pte import PteWriter
from offramp._warn import warn

Backends: TypeAlias = Sequence[str | ConfiguredBackend] | None


@dataclass(frozen=True, eq=False)
class Target:
    """A backend with the options that the user gave it."""

    plugin: Plugin
    options: Any
    # Set if its partitions are to run in ExecuTorch's runtime.
    pte: PteWriter | None = None
    # It is also offered what would go to `host`: masks, integer arithmetic and lone shape ops.
    whole_graph: bool = False
    # The dynamic sizes of the graph that it is being asked about.
    symbols: Mapping[str, Symbol] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.plugin.name

    @property
    def is_vendor(self) -> bool:
        return self.plugin.is_vendor

    @property
    def is_host(self) -> bool:
        return self.name == HOST

    @property
    def tolerance(self) -> float:
        declared = self.plugin.backend.tolerance
        return float(declared(self.options) if callable(declared) else declared)

    @property
    def max_magnitude(self) -> float | None:
        declared = self.plugin.backend.max_magnitude
        return declared(self.options) if callable(declared) else declared

    @property
    def saturates(self) -> bool:
        """Whether the engine clamps what its floats cannot hold, infinities included."""
        return self.max_magnitude is not None and not self.plugin.backend.propagates_nan


def target_of(backend: str | ConfiguredBackend) -> Target:
    configured = discovery.backend(backend) if isinstance(backend, str) else backend
    if not isinstance(configured, ConfiguredBackend):
        raise OfframpError(f"backends takes names or results of offramp.backend(), not {backend!r}")
    plugin = discovery.plugin(configured.name)
    if plugin.is_vendor:
        check_visitor_targets(plugin)
    return Target(plugin, configured.options)


def vendor_targets(backends: Backends) -> list[Target]:
    """The vendors' backends among the user's, in order. None means those that run natively."""
    if backends is None:
        backends = native_vendors(standby=False) or native_vendors(standby=True)
    chosen: dict[str, Target] = {}
    listed: Sequence[Any] = backends if isinstance(backends, list | tuple) else [backends]
    for target in map(target_of, listed):
        if target.name in chosen:
            raise OfframpError(f"backend {target.name!r} is listed twice; keep one")
        if target.is_vendor and chosen.keys() & {HOST, TORCH}:
            raise OfframpError(
                f"host and torch always come last, so list {target.name!r} before them; "
                "exclude_ops and exclude_modules send nodes to PyTorch"
            )
        chosen[target.name] = target
    return [target for target in chosen.values() if target.is_vendor]


def names_a_builtin(backends: Backends) -> bool:
    listed: Sequence[Any] = backends if isinstance(backends, list | tuple) else [backends]
    return backends is not None and not all(target_of(item).is_vendor for item in listed)


def with_whole_graph(backend: str | ConfiguredBackend) -> list[Target]:
    """The one backend, offered every node. Its tests reach its shape and integer ops this way."""
    return [dataclasses.replace(target_of(backend), whole_graph=True)]


def native_vendors(standby: bool | None = None) -> list[str]:
    """By priority and then by name. A broken plugin is left out with a warning.

    With `standby`, only the backends that have that value of `Backend.standby`.
    """
    priorities = {}
    for name in discovery.names():
        try:
            plugin = discovery.plugin(name)
            wanted = plugin.is_vendor and standby in (None, plugin.backend.standby)
            if wanted and plugin.availability().native and plugin.visitors:
                target_of(name)
                priorities[name] = plugin.backend.priority
        except OfframpError as error:
            if not standby:  # The pass before this one has warned.
                warn(f"leaving out the backend {name!r}: {error}")
    return sorted(priorities, key=lambda name: -priorities[name])


HOST_TARGET, TORCH_TARGET = target_of(HOST), target_of(TORCH)
