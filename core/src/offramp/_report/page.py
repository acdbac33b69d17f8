"""A plan as one HTML page that needs no network.

The plan goes in as JSON, and the page's script makes text nodes of it. No name or source line is
ever part of the markup.
"""

from __future__ import annotations

import html
import json
from collections import defaultdict
from importlib import resources
from typing import TYPE_CHECKING, Any

from offramp._errors import OfframpError
from offramp._report.profile import Profile

if TYPE_CHECKING:
    from offramp._report.plan import Plan

_SCRIPTS = ("common", "overview", "partitions", "modules", "refusals")


def page(plan: Plan, profile: Profile | None) -> str:
    def asset(name: str) -> str:
        return resources.files(__package__).joinpath("assets", name).read_text(encoding="utf-8")

    data = json.dumps(_data(plan, profile), separators=(",", ":")).replace("<", r"\u003c")
    script = "\n".join(asset(f"{name}.js") for name in _SCRIPTS)
    return asset("page.html").format(style=asset("page.css"), data=data, script=script)


def framed(text: str) -> str:
    """The page for a notebook, where it can touch neither the notebook nor another plan."""
    return (
        f'<iframe title="Offramp plan" sandbox="allow-scripts" srcdoc="{html.escape(text)}" '
        'style="width:100%;height:720px;border:0;resize:vertical"></iframe>'
    )


def _data(plan: Plan, profile: Profile | None) -> dict[str, Any]:
    data = plan.to_dict()
    for refusal in data["refusals"]:
        refusal["node"] = refusal["node"]["name"]
    if quantization := data["quantization"]:
        # As text, since JSON has no infinity.
        for key in ("error", "max_error"):
            quantization[key] = None if quantization[key] is None else f"{quantization[key]:.3g}"
    if profile is not None:
        _check_belongs(profile, plan)
        _add_times(data, profile)
    return data


def _check_belongs(profile: Profile, plan: Plan) -> None:
    if not isinstance(profile, Profile):
        raise OfframpError(f"profile takes what program.profile(...) gives, not {profile!r:.40}")
    timed, planned = profile._summary.partitions, plan.partitions
    if [(p.backend, p.nodes) for p in timed] != [(p.backend, p.nodes) for p in planned]:
        raise OfframpError("the profile is of another plan; use the profiled program's own .plan")


def _add_times(data: dict[str, Any], profile: Profile) -> None:
    """Each partition's time is shared among its nodes by their operators' times, or by compute."""
    measured: defaultdict[tuple[int, str], float] = defaultdict(float)
    for op in profile.operators:
        measured[op.partition, op.node.name if op.node else ""] += op.seconds
    data["seconds"] = profile.seconds
    for part, timed in zip(data["partitions"], profile.partitions, strict=True):
        weights = [measured[timed.partition, node["name"]] for node in part["nodes"]]
        part |= {"seconds": timed.seconds, "calls": timed.calls, "estimated": not any(weights)}
        if part["estimated"]:
            weights = [max(node["flops"], 1) for node in part["nodes"]]
        total = sum(weights)
        for node, weight in zip(part["nodes"], weights, strict=True):
            node["seconds"] = timed.seconds * weight / total
