"""Graph optimizations that every backend gets. Each keeps the graph valid PyTorch."""

import functools
from collections.abc import Callable, Sequence

from offramp._compiler.exclusions import Excluded
from offramp._compiler.passes.batch_norm import fold_batch_norms
from offramp._compiler.passes.clamps import fold_clamps
from offramp._compiler.passes.fusions import fuse_gelu, fuse_grouped_attention, fuse_norms
from offramp._compiler.passes.precision import compute_in_float32
from offramp._compiler.passes.pt2e import adopt_pt2e
from offramp._errors import Refused
from offramp._ir.graph import Graph, Node
from offramp._ir.values import Value


def run_passes(
    graph: Graph,
    excluded: Excluded,
    *,
    widen: bool = True,
    widened: dict[Value, Value] | None = None,
    quantizing: bool = False,
    groups: Sequence[Callable[[Node], bool]] = (),
) -> None:
    """No pass fuses a node that the user has excluded, or nodes that are not in one of `groups`.

    With `widen`, half precision is computed in float32. `widened` collects the float32 forms of
    the constants, for the other methods of the program.
    """
    if widen:
        compute_in_float32(graph, excluded, {} if widened is None else widened)
    fold_norms = functools.partial(fold_batch_norms, keep_16_bits=not quantizing)
    adopt_pt2e(graph, excluded)
    for left_alone in [_outside(group, excluded) for group in groups] or [excluded]:
        for run in (fold_clamps, fold_norms, fuse_norms, fuse_gelu, fuse_grouped_attention):
            run(graph, left_alone)


def _outside(group: Callable[[Node], bool], excluded: Excluded) -> Excluded:
    elsewhere = Refused("placed on another backend", kind="placed")
    return lambda node: excluded(node) if group(node) else elsewhere
