"""A plan as plain data, with what this machine can say of its backends."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

from offramp._errors import OfframpError
from offramp._ir.summary import Summary
from offramp._plugin import discovery
from offramp._tools.report.placement import host_reasons


def compute_shares(summary: Summary) -> dict[str, float]:
    """Each backend's share of the estimated compute, largest first."""
    flops: Counter[str] = Counter()
    for partition in summary.partitions:
        flops[partition.backend] += sum(max(node.flops, 1) for node in partition.nodes)
    return {name: count / (flops.total() or 1) for name, count in flops.most_common()}


def engine_of(backend: str) -> str:
    """What the backend would run on here: "native", "simulator", "emulator" or "unavailable"."""
    try:
        here = discovery.plugin(backend).availability()
    except OfframpError:  # A saved plan can be explained without its plugins.
        return "unavailable"
    return "native" if here.native else here.stand_in or "unavailable"


def engines_here(summary: Summary) -> dict[str, str]:
    return {name: engine_of(name) for name in compute_shares(summary)}


def changed_options(backend: discovery.ConfiguredBackend) -> dict[str, Any]:
    """The options that differ from their defaults."""
    defaults = dataclasses.asdict(discovery.plugin(backend.name).options({}))
    return {k: v for k, v in dataclasses.asdict(backend.options).items() if v != defaults[k]}


def plan_data(summary: Summary) -> dict[str, Any]:
    engines = engines_here(summary)
    return {
        "backends": {
            name: {"share": share, "engine": engines[name]}
            for name, share in compute_shares(summary).items()
        },
        "variants": [
            {
                "method": variant.method,
                "sizes": dict(variant.sizes),
                "partitions": list(positions),
                "shares": compute_shares(variant),
                "quantization": plain(variant.quantization),
            }
            for positions, variant in summary.variants()
        ],
        "partitions": plain(summary.partitions),
        "refusals": plain(summary.refusals),
        "host": [
            {"partition": position, "node": plain(node), "reason": reason}
            for position, node, reason in host_reasons(summary)
        ],
        "flow": plain(summary.flow),
        "quantization": plain(summary.quantization),
        "tuning": plain(summary.tuning),
    }


def plain(item: Any) -> Any:
    if dataclasses.is_dataclass(item):
        return {name: plain(field) for name, field in vars(item).items() if name[0] != "_"}
    if isinstance(item, Mapping):
        return dict(item)
    return [plain(entry) for entry in item] if isinstance(item, tuple) else item
