"""A plan as one HTML page that needs no network.

The plan goes in as JSON, and the page's script makes text nodes of it. No name from the model is
ever part of the markup.
"""

import dataclasses
import html
import json
from importlib import resources
from typing import Any

from offramp._errors import OfframpError
from offramp._ir.summary import Summary
from offramp._tools.report.data import plain, plan_data
from offramp._tools.report.placement import BODIES, BUILT_IN
from offramp._tools.report.profile import Profile
from offramp._tools.report.tuning import page_data

_SCRIPTS = (
    "common",
    "focus",
    "overview",
    "tuning",
    "flow",
    "diagram",
    "partitions",
    "methods",
    "modules",
    "refusals",
)


def page(summary: Summary, profile: Profile | None) -> str:
    def asset(name: str) -> str:
        return resources.files(__package__).joinpath("assets", name).read_text(encoding="utf-8")

    data = json.dumps(_data(summary, profile), separators=(",", ":")).replace("<", r"\u003c")
    script = "\n".join(asset(f"{name}.js") for name in _SCRIPTS)
    return asset("page.html").format(style=asset("page.css"), data=data, script=script)


def framed(text: str) -> str:
    """The page for a notebook, where it can touch neither the notebook nor another plan."""
    return (
        f'<iframe title="Offramp plan" sandbox="allow-scripts" srcdoc="{html.escape(text)}" '
        'style="width:100%;height:720px;border:0;resize:vertical"></iframe>'
    )


def _data(summary: Summary, profile: Profile | None) -> dict[str, Any]:
    data = plan_data(summary)
    data.update(
        bodies=BODIES, builtIn=BUILT_IN, tuning=summary.tuning and page_data(summary.tuning)
    )
    for refusal in (*data["refusals"], *data["host"]):
        refusal["node"] = refusal["node"]["name"]
    for entry, (_, variant) in zip(data["variants"], summary.variants(), strict=True):
        entry |= {"label": variant.label, "flow": plain(variant.flow) if summary.parts else None}
        del entry["quantization"]
    if quantization := data["quantization"]:
        # As text, since JSON has no infinity.
        for key in ("error", "max_error", "score", "float_score", "max_drop"):
            quantization[key] = None if quantization[key] is None else f"{quantization[key]:.3g}"
    if profile is not None:
        _add_times(data, profile, *_profiled(profile, summary))
    return data


def _profiled(profile: Profile, summary: Summary) -> tuple[int, dict[str, str]]:
    """The first partition of the profiled variant, and the plan's name for each of its nodes."""
    if not isinstance(profile, Profile):
        raise OfframpError(f"profile takes what program.profile(...) gives, not {profile!r:.40}")
    timed = profile._summary
    prefix = f"{timed.label}/" if summary.parts else ""
    names = {n.name: prefix + n.name for part in timed.partitions for n in part.nodes}
    wanted = [
        (part.backend, tuple(dataclasses.replace(n, name=names[n.name]) for n in part.nodes))
        for part in timed.partitions
    ]
    for positions, variant in summary.variants():
        own = [(part.backend, part.nodes) for part in variant.partitions]
        if (variant.label, own) == (timed.label, wanted):
            return positions.start, names
    raise OfframpError("the profile is of another plan; use the profiled program's own .plan")


def _add_times(data: dict[str, Any], profile: Profile, start: int, names: dict[str, str]) -> None:
    """The profile's own figures. The page only sums them."""
    data["seconds"], data["modules"] = profile.seconds, list(profile.modules.items())
    data["times"] = [
        (start + time.partition, time.type, time.node and names[time.node.name], time.seconds)
        for time in profile._times
    ]
    for part in data["partitions"]:
        part |= {"seconds": 0, "calls": 0}
    for part, timed in zip(data["partitions"][start:], profile.partitions, strict=False):
        part |= {"seconds": timed.seconds, "calls": timed.calls}
