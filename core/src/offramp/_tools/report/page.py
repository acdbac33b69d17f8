"""A plan as one HTML page that needs no network.

The plan goes in as JSON, and the page's script makes text nodes of it. No name from the model is
ever part of the markup.
"""

import html
import json
from importlib import resources
from typing import Any

from offramp._errors import OfframpError
from offramp._ir.summary import Summary
from offramp._tools.report.data import plan_data
from offramp._tools.report.placement import BODIES, BUILT_IN
from offramp._tools.report.profile import Profile

_SCRIPTS = ("common", "focus", "overview", "flow", "diagram", "partitions", "modules", "refusals")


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
    data.update(bodies=BODIES, builtIn=BUILT_IN)
    for refusal in (*data["refusals"], *data["host"]):
        refusal["node"] = refusal["node"]["name"]
    if quantization := data["quantization"]:
        # As text, since JSON has no infinity.
        for key in ("error", "max_error"):
            quantization[key] = None if quantization[key] is None else f"{quantization[key]:.3g}"
    if profile is not None:
        _check_belongs(profile, summary)
        _add_times(data, profile)
    return data


def _check_belongs(profile: Profile, summary: Summary) -> None:
    if not isinstance(profile, Profile):
        raise OfframpError(f"profile takes what program.profile(...) gives, not {profile!r:.40}")
    timed, planned = profile._summary.partitions, summary.partitions
    if [(p.backend, p.nodes) for p in timed] != [(p.backend, p.nodes) for p in planned]:
        raise OfframpError("the profile is of another plan; use the profiled program's own .plan")


def _add_times(data: dict[str, Any], profile: Profile) -> None:
    """The profile's own figures. The page only sums them."""
    data["seconds"], data["modules"] = profile.seconds, list(profile.modules.items())
    data["times"] = [
        (time.partition, time.type, time.node and time.node.name, time.seconds)
        for time in profile._times
    ]
    for part, timed in zip(data["partitions"], profile.partitions, strict=True):
        part |= {"seconds": timed.seconds, "calls": timed.calls}
