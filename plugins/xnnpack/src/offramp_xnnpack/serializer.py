"""Rewrites a partition for speed, and writes it as the core's op list."""

from offramp.sdk import Serializer, Subgraph, Weights
from offramp_xnnpack.rewrites.attention import split_attention
from offramp_xnnpack.rewrites.depthwise import split_depthwise
from offramp_xnnpack.rewrites.fp16 import to_fp16
from offramp_xnnpack.rewrites.fusion import simplify
from offramp_xnnpack.rewrites.grouped import as_grouped_convolution
from offramp_xnnpack.rewrites.winograd import winograd
from offramp_xnnpack.rewrites.writer import replace_ops


class XnnpackSerializer(Serializer):
    def serialize(self, graph: Subgraph, weights: Weights) -> bytes:
        return super().serialize(optimize(graph, self.for_pte, self.options.fp16), weights)


def optimize(graph: Subgraph, for_pte: bool = False, fp16: bool = False) -> Subgraph:
    graph = _with_faster_kernels(simplify(graph), for_pte, fp16)
    # A `.pte` reports an overflow with NaN, which integer results cannot hold.
    if fp16 and not (for_pte and any(value.dtype != "float32" for value in graph.outputs)):
        return to_fp16(graph)
    return graph


def _with_faster_kernels(graph: Subgraph, for_pte: bool, fp16: bool) -> Subgraph:
    if for_pte and any(value.is_dynamic for value in graph.inputs):
        return graph  # ExecuTorch cannot slice as the rewrites do.
    rewrites = [split_depthwise]
    if not for_pte:  # ExecuTorch could not run a call again when Winograd's method overflows.
        if not fp16:  # It magnifies rounding errors.
            rewrites.append(winograd)
        if fp16 or any(op.is_dynamic for op in graph.ops):
            rewrites.append(as_grouped_convolution)
    graph = replace_ops(graph, lambda op: next(filter(None, (f(op) for f in rewrites)), None))
    return split_attention(graph)
