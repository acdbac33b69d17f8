"""Graph optimizations that every backend gets. Each keeps the graph valid PyTorch."""

from offramp._compiler.exclusions import Excluded
from offramp._compiler.passes.batch_norm import fold_batch_norms
from offramp._compiler.passes.clamps import fold_clamps
from offramp._compiler.passes.fusions import fuse_gelu, fuse_grouped_attention, fuse_norms
from offramp._compiler.passes.pt2e import adopt_pt2e
from offramp._ir.graph import Graph

PASSES = (adopt_pt2e, fold_clamps, fold_batch_norms, fuse_norms, fuse_gelu, fuse_grouped_attention)


def run_passes(graph: Graph, excluded: Excluded) -> None:
    """No pass fuses a node that the user has excluded."""
    for run in PASSES:
        run(graph, excluded)
