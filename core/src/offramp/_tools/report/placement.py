"""What a plan's data implies: why a node runs on `host`, and which branch or loop it is in."""

from collections.abc import Iterator

from offramp._ir.summary import Body, ControlFlow, PlanNode, Summary
from offramp._plugin.discovery import HOST, TORCH

# The name of each body of each kind of control flow.
BODIES = {
    "cond": ("if true", "if false"),
    "while_loop": ("condition", "body"),
    "map": ("body",),
    "scan": ("body",),
}
BUILT_IN = {
    HOST: "Offramp's NumPy kernels for look-ups, masks, casts and integer arithmetic",
    TORCH: "the fallback, which runs in PyTorch",
}
_MASK = "masks, indices and sizes are computed outside the engine, where they split no partition"
_PIECE = "it prepares a mask or an index for a node that runs on {}"
_NO_ENGINE = "no engine is in this plan, and host has a kernel for it"


def host_reasons(summary: Summary) -> Iterator[tuple[int, PlanNode, str]]:
    """Each `host` node that no refusal explains, with its partition's position and the reason."""
    refused = {refusal.node.name for refusal in summary.refusals}
    refused_by = {(refusal.node.name, refusal.backend) for refusal in summary.refusals}
    engines = {
        node.name: part.backend
        for part in summary.partitions
        if part.backend not in BUILT_IN
        for node in part.nodes
    }
    has_engine = engines or any(refusal.backend != HOST for refusal in summary.refusals)
    for position, part in enumerate(summary.partitions):
        for node in part.nodes if part.backend == HOST else ():
            if node.name in engines and (node.name, engines[node.name]) not in refused_by:
                yield position, node, _PIECE.format(engines[node.name])
            elif node.name not in refused:
                yield position, node, _MASK if has_engine else _NO_ENGINE


def nesting(body: Body | None, outer: tuple[str, ...] = ()) -> dict[int, tuple[str, ...]]:
    """The bodies around each partition, outermost first, such as ("map body", "cond if true")."""
    found: dict[int, tuple[str, ...]] = {}
    for step in body.steps if body else ():
        if isinstance(step, ControlFlow):
            for name, inner in zip(BODIES[step.kind], step.bodies, strict=True):
                found |= nesting(inner, (*outer, f"{step.kind} {name}"))
        else:
            found[step] = outer
    return found
