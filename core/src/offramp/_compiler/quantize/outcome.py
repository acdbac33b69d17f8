"""The quantized models and their report, for a choice of weights to keep in float."""

import dataclasses
from collections.abc import Sequence

from offramp._compiler.importer.model import Model
from offramp._compiler.options import Options
from offramp._compiler.quantize.layers import Weight
from offramp._compiler.quantize.quantizer import Quantizer
from offramp._compiler.quantize.replay import record_adjustments, value_names
from offramp._ir.summary import QuantizationReport


class Outcome:
    """In each method, `kept` are the weights that a budget keeps in float, most sensitive first."""

    def __init__(self, quantizer: Quantizer, models: Sequence[Model], options: Options) -> None:
        self._quantizer, self._float, self._options = quantizer, models, options
        self._adjustments: dict[int, str] = {}

    def models(self, kept: Sequence[Weight]) -> list[Model]:
        weights, models = set(self._quantizer.weights).difference(kept), []
        for position, model in enumerate(self._float):
            graph = self._quantizer.graph(position, weights)
            self._quantizer.rewriters[position].fold_clamps(graph, self._options.excluded)
            models.append(dataclasses.replace(model, graph=graph))
        return models

    def report(
        self,
        method: str,
        kept: Sequence[Weight],
        error: float | None,
        score: float | None,
        float_score: float | None,
    ) -> QuantizationReport | None:
        """None for a method that has no layer."""
        position = [model.method for model in self._float].index(method)
        rewriter, options = self._quantizer.rewriters[position], self._options
        if not rewriter.layers:
            return None
        order = {weight: i for i, weight in enumerate([*kept, *self._quantizer.kept])}
        in_float = sorted(
            (node for node, weight in rewriter.layers.items() if weight in order),
            key=lambda node: order[rewriter.layers[node]],
        )
        names = value_names(rewriter.graph)
        if position not in self._adjustments:
            self._adjustments[position] = record_adjustments(rewriter.layers)
        return QuantizationReport(
            scheme=str(options.quantize),
            layers=len(rewriter.layers) - len(in_float),
            float_layers=(*(node.origin.name for node in in_float), *rewriter.float_ops),
            error=error,
            max_error=options.max_error,
            score=score,
            float_score=float_score,
            max_drop=options.max_drop,
            _ranges=tuple(
                (names[value], q.scale.item(), q.zero_point.item())
                for value, q in self._quantizer.ranges.items()
                if value in names
            ),
            _adjustments=self._adjustments[position],
        )
