"""Quantizes a graph again as a program's plan records, and measures each layer."""

import base64
import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from offramp._compiler.exclusions import Excluded
from offramp._compiler.quantize.calibration import Batch
from offramp._compiler.quantize.equalize import Group, equalize, find_groups
from offramp._compiler.quantize.error import relative_l2
from offramp._compiler.quantize.gptq import checksum
from offramp._compiler.quantize.layers import Weight, find_layers, views_of
from offramp._compiler.quantize.ranges import per_tensor
from offramp._compiler.quantize.rewrite import Rewriter
from offramp._compiler.quantize.weights import integers_of
from offramp._compiler.reference import evaluate
from offramp._compiler.targets import Target
from offramp._errors import FormatError, OfframpError
from offramp._ir.graph import Graph, Node
from offramp._ir.quantization import Quantization
from offramp._ir.summary import QuantizationReport
from offramp._ir.values import Value
from offramp._ir.views.base import View
from offramp._ir.views.layers import Conv
from offramp._ir.views.movement import Gather
from offramp._ir.weights import Weights
from offramp._plugin.backend import Scheme

# The attributes of a `Weight` that the report holds.
_RECORDED = (
    "exponents",
    "divides_input",
    "input_mean",
    "min_scale",
    "corrections",
    "checksums",
    "is_tied",
)


class QuantizedLayers:
    """The layers that `quantize=` quantized, with their calibrated ranges."""

    def __init__(
        self,
        rewriter: Rewriter,
        layers: Sequence[Node],
        ranges: Mapping[Value, Quantization],
        excluded: Excluded,
    ) -> None:
        self._rewriter, self._layers, self._ranges = rewriter, layers, ranges
        self._excluded = excluded

    def graph(self) -> Graph:
        graph = self._rewriter.rewrite(set(self._layers), self._ranges)
        self._rewriter.fold_clamps(graph, self._excluded)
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


def value_names(graph: Graph) -> dict[Value, str]:
    """Names that are the same in every import of one model."""
    names = {value: f"input {position}" for position, value in enumerate(graph.inputs)}
    for node in graph.nodes:
        names |= {v: f"{node.origin.name} {i}" for i, v in enumerate(node.outputs) if v is not None}
    return names


def record_adjustments(layers: Mapping[Node, Weight]) -> str:
    """What was decided about each layer's weight, as text for the report."""
    arrays = {
        f"{node.origin.name} {name}": array
        for node, weight in layers.items()
        for name in _RECORDED
        if (array := getattr(weight, name)) is not None and array is not False
    }
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return base64.b85encode(file.getvalue()).decode() if arrays else ""


def _restore_adjustments(text: str, layers: Mapping[Node, Weight]) -> None:
    try:
        arrays = dict(np.load(io.BytesIO(base64.b85decode(text)))) if text else {}
    except (ValueError, TypeError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise FormatError(f"its quantization report is damaged: {error}") from None
    for node, weight in layers.items():
        for name in _RECORDED:
            setattr(weight, name, arrays.get(f"{node.origin.name} {name}", getattr(weight, name)))


def _fits(weight: Weight, view: View | None) -> bool:
    """Whether what was recorded has this layer's sizes, as it may not in another model."""
    rows, columns = weight.value.shape[:2]
    columns *= view.groups if isinstance(view, Conv) else 1
    sizes = (weight.exponents, columns), (weight.input_mean, columns), (weight.min_scale, rows)
    return all(array is None or array.shape == (size,) for array, size in sizes)


def _restore_integers(weight: Weight, scheme: Scheme, stored: Weights | None) -> None:
    """GPTQ's integers depend on the calibration data, so they are read from the program."""
    nearest = integers_of(weight, scheme)
    if weight.corrections is not None and weight.corrections.shape == nearest.shape:
        data = nearest.data + weight.corrections.astype(np.int8)
        weight.integers = Value("int8", nearest.shape, data, quantization=nearest.quantization)
    if weight.checksums is None or weight.checksums[0] != checksum(nearest.data):
        return  # If the checksums differ, the model's weight has changed since.
    if stored is None or (index := stored._known.get(int(weight.checksums[1]))) is None:
        raise OfframpError("its backend stores the calibrated 4-bit weights in a form of its own")
    rows, columns = nearest.fixed_shape
    packed = stored.get(index, "uint8", (rows, columns // 2))
    data = np.stack([packed & 15, packed >> 4], -1).reshape(rows, columns).astype(np.int8) - 8
    weight.integers = Value("int8", nearest.shape, data, quantization=nearest.quantization)


def quantized_layers(
    graph: Graph,
    report: QuantizationReport,
    targets: Sequence[Target],
    excluded: Excluded,
    stored: Weights | None = None,
) -> QuantizedLayers | None:
    """None if the report is not about this graph, or no backend that is left has its scheme.

    `stored` are the program's weights.
    """
    schemes = (target.plugin.backend.schemes.get(report.scheme) for target in targets)
    scheme = next(filter(None, schemes), None)
    if scheme is None:
        return None
    views = views_of([graph], excluded)
    layers = find_layers(views, scheme)
    _restore_adjustments(report._adjustments, layers)
    if not all(_fits(weight, views[node]) for node, weight in layers.items()):
        return None
    exponents = {
        group: own
        for group in find_groups([graph], views, layers)
        if (own := group.consumers[0].exponents) is not None
        and not group.consumers[0].divides_input
    }
    for weight in layers.values():
        if weight.exponents is not None and not any(weight in g.consumers for g in exponents):
            # An embedding with scales is tied to the output layer of another method.
            if weight.kinds != {Gather} and not weight.divides_input:
                return None
            exponents[Group(consumers=[weight])] = weight.exponents
    (graph,), layers = equalize([graph], views, layers, exponents)
    rewriter = Rewriter(graph, scheme, views, layers)
    rewriter.float_ops = report.float_layers
    values = {name: value for value, name in value_names(graph).items()}
    ranges = {
        values[name]: per_tensor(scale, zero_point, str(scheme.activations), values[name].rank)
        for name, scale, zero_point in report._ranges
        if name in values
    }
    chosen = [node for node in layers if node.origin.name not in report.float_layers]
    if rewriter.is_static and not ranges.keys() >= set(rewriter.required(set(chosen))):
        return None
    for weight in {layers[node] for node in chosen}:
        _restore_integers(weight, scheme, stored)
    return QuantizedLayers(rewriter, chosen, ranges, excluded)
