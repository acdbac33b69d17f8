"""Quantizes a graph again as a program's plan records, and measures each layer."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from offramp._compiler.exclusions import Excluded
from offramp._compiler.passes.clamps import fold_clamps
from offramp._compiler.quantize.calibration import Batch
from offramp._compiler.quantize.error import relative_l2
from offramp._compiler.quantize.quantizer import value_names
from offramp._compiler.quantize.ranges import per_tensor
from offramp._compiler.quantize.rewrite import Rewriter
from offramp._compiler.reference import evaluate
from offramp._compiler.targets import Target
from offramp._ir.graph import Graph, Node
from offramp._ir.quantization import Quantization
from offramp._ir.summary import QuantizationReport
from offramp._ir.values import Value


class QuantizedLayers:
    """The layers that `quantize=` quantized, with their calibrated ranges."""

    def __init__(
        self, rewriter: Rewriter, layers: Sequence[Node], ranges: Mapping[Value, Quantization]
    ) -> None:
        self._rewriter, self._layers, self._ranges = rewriter, layers, ranges

    def graph(self) -> Graph:
        graph = self._rewriter.rewrite(set(self._layers), self._ranges)
        fold_clamps(graph, self._rewriter.excluded)
        return graph

    def errors(self, batch: Batch) -> Iterator[tuple[str, float, float]]:
        """Each layer's name, its error on float inputs, and its error in the quantized model."""
        quantized = self._rewriter.rewrite(set(self._layers), self._ranges)
        in_float, in_quantized = dict[Value, Any](), dict[Value, Any]()
        evaluate(self._rewriter.graph, batch.inputs, batch.sizes, in_float.__setitem__)
        evaluate(quantized, batch.inputs, batch.sizes, in_quantized.__setitem__)
        producers = quantized.producers

        def with_quantize_nodes(node: Node) -> list[Node]:
            sources = (producers[value] for value in node.operands() if value not in in_float)
            return [*(earlier for s in sources for earlier in with_quantize_nodes(s)), node]

        for layer in self._layers:
            (result,) = layer.results()
            nodes = with_quantize_nodes(producers[result])
            inputs = list(
                dict.fromkeys(v for node in nodes for v in node.operands() if v in in_float)
            )
            alone = evaluate(
                Graph(inputs, nodes, [result]), [in_float[v] for v in inputs], batch.sizes
            )
            yield (
                layer.origin.name,
                relative_l2([alone], [[in_float[result]]]),
                relative_l2([[in_quantized[result]]], [[in_float[result]]]),
            )


def quantized_layers(
    graph: Graph,
    report: QuantizationReport,
    targets: Sequence[Target],
    excluded: Excluded,
) -> QuantizedLayers | None:
    """None if the report is not about this graph, or no backend that is left has its scheme."""
    schemes = (target.plugin.backend.schemes.get(report.scheme) for target in targets)
    scheme = next(filter(None, schemes), None)
    if scheme is None:
        return None
    rewriter = Rewriter(graph, scheme, excluded)
    values = {name: value for value, name in value_names(graph).items()}
    ranges = {
        values[name]: per_tensor(scale, zero_point, str(scheme.activations), values[name].rank)
        for name, scale, zero_point in report._ranges
        if name in values
    }
    if rewriter.is_static and not ranges.keys() >= set(rewriter.activations()):
        return None
    layers = [node for node in rewriter.layers if node.origin.name not in report.float_layers]
    return QuantizedLayers(rewriter, layers, ranges)
