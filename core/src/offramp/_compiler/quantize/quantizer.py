"""`quantize=`: calibrates, and keeps the most sensitive layers in float until a budget holds."""

import copy
import dataclasses
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch

from offramp._backends.torch.interpreter import from_torch, run_node, to_torch
from offramp._compiler.importer.model import Model
from offramp._compiler.importer.readers import view_of
from offramp._compiler.options import Options
from offramp._compiler.passes.clamps import fold_clamps
from offramp._compiler.quantize.calibration import Batch, read_batches
from offramp._compiler.quantize.error import relative_l2
from offramp._compiler.quantize.ranges import Observer
from offramp._compiler.quantize.rewrite import Rewriter
from offramp._compiler.quantize.search import fewest_in_float
from offramp._compiler.reference import evaluate
from offramp._errors import OfframpError
from offramp._ir.executable import Executable
from offramp._ir.graph import Graph, Node
from offramp._ir.quantization import Quantization
from offramp._ir.quantized_nodes import DEQUANTIZE
from offramp._ir.summary import QuantizationReport
from offramp._ir.values import Value, is_float
from offramp._ir.views.layers import Conv, Linear
from offramp._progress import tracked
from offramp._runtime.session import Session

# An engine rounds a little differently from the simulation, so the search stays under the budget.
_MARGIN = 0.95


class NothingToQuantize(OfframpError):
    """`quantize=` found no layer to quantize, for a reason other than its dtype."""


def _nothing_to_quantize(graph: Graph, name: str) -> OfframpError:
    problem = f"quantize={name!r} finds no layer to quantize"
    views = map(view_of, graph.nodes)
    dtypes = {view.weight.dtype for view in views if isinstance(view, Conv | Linear)}
    if others := sorted(dtypes - {"float32"}):
        return OfframpError(
            f"{problem}: the weights are {' and '.join(others)}. Convert the model with .float()"
        )
    return NothingToQuantize(
        f"{problem}. It takes linear layers, 1-D and 2-D convolutions and embeddings with constant "
        "float32 weights, outside control flow and excluded modules. Leave quantize out"
    )


def value_names(graph: Graph) -> dict[Value, str]:
    """Names that are the same in every import of one model."""
    names = {value: f"input {position}" for position, value in enumerate(graph.inputs)}
    for node in graph.nodes:
        names |= {v: f"{node.origin.name} {i}" for i, v in enumerate(node.outputs) if v is not None}
    return names


def calibrate(model: Model, options: Options) -> "Quantizer":
    """Quantize every layer, or as many as `max_error` allows in PyTorch's simulation."""
    quantizer, budget = Quantizer(model, options), options.max_error
    if budget is not None and not any(is_float(value.dtype) for value in model.graph.outputs):
        raise OfframpError("max_error needs a float output; lower the model up to its scores")
    if quantizer.is_static or budget is not None or options.calibration is not None:
        needed_for = f"quantize={options.quantize!r}" if quantizer.is_static else "max_error"
        quantizer.calibrate(read_batches(model, options.calibration, needed_for))
    return quantizer


class Quantizer:
    """Chooses which layers of a float model to quantize. `model` is the current choice."""

    def __init__(self, model: Model, options: Options) -> None:
        name = str(options.quantize)
        self._float, self._name, self.budget = model, name, options.max_error
        scheme = options.vendors[0].plugin.backend.schemes[name]
        self._rewriter = Rewriter(model.graph, scheme, options.excluded)
        self.is_static = self._rewriter.is_static
        if not self._rewriter.layers:
            raise _nothing_to_quantize(model.graph, name)
        self._ranges: dict[Value, Quantization] = {}
        self.batches: list[Batch] = []
        self._expected: list[list[Any]] = []
        # The layers that stay in float are the first `_kept` of these.
        self._ranked, self._kept = self._rewriter.layers, 0
        self._sensitivities: list[float] = []
        self.error: float | None = None

    def calibrate(self, batches: list[Batch]) -> None:
        self.batches = batches
        self._observe_ranges()
        self.error = self._simulated_error(0)
        if self.budget is not None and self.error > self.budget * _MARGIN:
            self._tighten(self.error, self.budget * _MARGIN)

    @property
    def model(self) -> Model:
        graph = self._graph(self._ranked[self._kept :])
        fold_clamps(graph, self._rewriter.excluded)
        return dataclasses.replace(self._float, graph=graph)

    def report(self) -> QuantizationReport:
        kept = tuple(node.origin.name for node in self._ranked[: self._kept])
        names = value_names(self._float.graph)
        ranges = tuple(
            (names[v], q.scale.item(), q.zero_point.item()) for v, q in self._ranges.items()
        )
        layers = len(self._ranked) - len(kept)
        return QuantizationReport(self._name, layers, kept, self.error, self.budget, ranges)

    def _graph(self, layers: Sequence[Node]) -> Graph:
        return self._rewriter.rewrite(set(layers), self._ranges)

    def _results(self, outputs: list[Any]) -> list[Any]:
        """The outputs without the updated state."""
        return outputs[: len(outputs) - len(self._float.state)]

    def _observe_ranges(self) -> None:
        rewriter, graph = self._rewriter, self._float.graph
        places = {v: n.origin.module or n.origin.name for n in graph.nodes for v in n.results()}
        wanted = rewriter.activations() if rewriter.is_static else []
        observers = {value: Observer(places.get(value, "an input")) for value in wanted}

        def observe(value: Value, tensor: Any) -> None:
            if value in observers:
                observers[value].observe(tensor)

        for batch in tracked(self.batches, "Calibrating"):
            self._expected.append(
                self._results(evaluate(graph, batch.inputs, batch.sizes, observe))
            )
        dtype = str(rewriter.scheme.activations)
        self._ranges = {
            v: observer.quantization(dtype, v.rank) for v, observer in observers.items()
        }

    def accepts(self, executable: Executable) -> bool:
        """Measure the lowered model on its engine. If it misses the budget, keep more in float."""
        if self.budget is None or self.error is None:
            return True
        outputs = executable.main.outputs
        session = Session(executable.weights, torch.get_num_threads(), False)

        def results(batch: Batch) -> list[Any]:
            # A cache is updated in place, and the batch holds the model's own.
            arrays = list(map(copy.copy, map(from_torch, executable.main.inputs, batch.inputs)))
            run = session.runner(executable.main)
            return list(map(to_torch, outputs, run(arrays, batch.sizes)))

        simulated = self.error
        with closing(session):
            self.error = relative_l2(map(results, self.batches), self._expected)
        if self.error <= self.budget:
            return True
        return not self._tighten(simulated, _MARGIN * simulated * self.budget / self.error)

    def _simulated_error(self, kept: int) -> float:
        graph = self._graph(self._ranked[kept:])
        # Dequantize the weights once, not for every batch.
        weights = [n for n in graph.nodes if n.op == DEQUANTIZE and n.args["input"].is_constant]
        floats = [run_node(node, {}, {})[0] for node in weights]
        graph = Graph(
            [*graph.inputs, *(node.results()[0] for node in weights)],
            [node for node in graph.nodes if node not in weights],
            graph.outputs,
        )
        results = (evaluate(graph, batch.inputs + floats, batch.sizes) for batch in self.batches)
        return relative_l2(results, self._expected)

    def _rank(self) -> None:
        """Most sensitive first, by the error that each layer causes alone on the first item."""
        batch, floats = self.batches[0], dict[Value, Any]()
        evaluate(self._float.graph, batch.inputs, batch.sizes, floats.__setitem__)

        def sensitivity(layer: Node) -> float:
            graph = self._graph([layer])
            # Reuse the float run up to the layer.
            pairs = zip(graph.nodes, self._float.graph.nodes, strict=False)
            start = next(i for i, (new, old) in enumerate(pairs) if new is not old)
            known = [*graph.inputs, *(v for node in graph.nodes[:start] for v in node.results())]
            rest = Graph(known, graph.nodes[start:], graph.outputs)
            return relative_l2(
                [evaluate(rest, [floats[v] for v in known], batch.sizes)], self._expected
            )

        errors = {layer: sensitivity(layer) for layer in tracked(self._ranked, "Ranking layers")}
        self._ranked = sorted(errors, key=lambda layer: -errors[layer])
        self._sensitivities = [errors[layer] for layer in self._ranked]

    def _tighten(self, error: float, goal: float) -> bool:
        """Keep more layers in float, if any are left, to bring the simulated `error` to `goal`."""
        if self._kept == len(self._ranked):
            return False
        if not self._sensitivities:
            self._rank()
        self._kept, self.error = fewest_in_float(
            self._sensitivities, self._simulated_error, self._kept, error, goal
        )
        return True
