"""Runs a program with some of its weights quantized, in PyTorch or on its engines."""

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from offramp._backends.torch.interpreter import from_torch, run_node, to_torch
from offramp._compiler.importer.model import Model
from offramp._compiler.quantize.calibration import Batch, Call, Round, play
from offramp._compiler.quantize.error import relative_l2
from offramp._compiler.quantize.layers import Weight
from offramp._compiler.quantize.quantizer import Quantizer
from offramp._compiler.reference import evaluate
from offramp._ir.executable import Executable
from offramp._ir.graph import Graph
from offramp._ir.quantized_nodes import DEQUANTIZE
from offramp._ir.values import Value, is_float
from offramp._progress import tracked
from offramp._runtime.session import Session

Runner = Callable[[Call, Batch], list[Any]]


def in_pytorch(quantizer: Quantizer, weights: Collection[Weight]) -> Runner:
    """Dequantizes each weight once, not for every call."""
    floats: dict[Value, Any] = {}

    @functools.cache
    def prepared(model: int) -> tuple[Graph, list[Any]]:
        graph = quantizer.graph(model, weights)
        nodes = {n: None for n in graph.nodes if n.op == DEQUANTIZE and n.args["input"].is_constant}
        for node in nodes:
            if node.args["input"] not in floats:
                floats[node.args["input"]] = run_node(node, {}, {})[0]
        inputs = [*graph.inputs, *(node.results()[0] for node in nodes)]
        rest = Graph(inputs, [node for node in graph.nodes if node not in nodes], graph.outputs)
        return rest, [floats[node.args["input"]] for node in nodes]

    def run(call: Call, batch: Batch) -> list[Any]:
        graph, constants = prepared(call.model)
        return evaluate(graph, batch.inputs + constants, batch.sizes)

    return run


def on_engines(
    models: Sequence[Model], executables: Sequence[Executable], session: Session, otherwise: Runner
) -> Runner:
    """A call whose sizes no executable was built for goes to `otherwise`."""

    def run(call: Call, batch: Batch) -> list[Any]:
        model = models[call.model]
        sizes = {**batch.sizes, **model.fixed_sizes}
        for each in executables:
            fits = model.fixed_sizes.items() <= each.sizes.items() <= sizes.items()
            if each.method == model.method and fits:
                # A cache is updated in place, and the batch may hold the model's own.
                arrays = list(map(copy.copy, map(from_torch, each.main.inputs, batch.inputs)))
                outputs = session.runner(each.main)(arrays, batch.sizes)
                return list(map(to_torch, each.main.outputs, map(copy.copy, outputs)))
        return otherwise(call, batch)

    return run


def sensitivities(
    quantizer: Quantizer,
    weights: Sequence[Weight],
    models: Sequence[Model],
    rounds: Sequence[Round],
) -> dict[Weight, float]:
    """The largest error that each weight causes alone, in the first call of each method."""
    errors = dict.fromkeys(weights, 0.0)
    waiting = {models[call.model].method for calls in rounds for call in calls}
    # Where one call follows another, the state that it leaves may be its only result.
    counts_state = len(waiting) > 1 or any(len(calls) > 1 for calls in rounds)

    def run(call: Call, batch: Batch) -> list[Any]:
        model, rewriter = models[call.model], quantizer.rewriters[call.model]
        floats: dict[Value, Any] = {}
        outputs = evaluate(rewriter.graph, batch.inputs, batch.sizes, floats.__setitem__)
        if model.method not in waiting or not rewriter.layers:
            waiting.discard(model.method)
            return outputs
        waiting.remove(model.method)
        count = len(outputs) - (0 if counts_state else len(model.state))
        # A model that returns only labels is judged by its last layer.
        has_floats = any(is_float(value.dtype) for value in rewriter.graph.outputs[:count])
        last = [] if has_floats else [*rewriter.layers][-1].results()
        expected = [*outputs[:count], *(floats[value] for value in last)]
        own = [weight for weight in dict.fromkeys(rewriter.layers.values()) if weight in errors]
        for weight in tracked(own, "Ranking layers"):
            graph = quantizer.graph(call.model, {weight})
            # Reuse the float run up to the layer.
            pairs = zip(graph.nodes, rewriter.graph.nodes, strict=False)
            start = next(i for i, (new, old) in enumerate(pairs) if new is not old)
            known = [*graph.inputs, *(v for node in graph.nodes[:start] for v in node.results())]
            rest = Graph(known, graph.nodes[start:], [*graph.outputs[:count], *last])
            actual = evaluate(rest, [floats[value] for value in known], batch.sizes)
            errors[weight] = max(errors[weight], relative_l2([actual], [expected]))
        return outputs

    for _ in play(models, rounds, run):
        if not waiting:
            break
    return errors
