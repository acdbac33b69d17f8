"""The one import of the model, in each of the forms that the candidates need."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch

from offramp._compiler.importer.model import Model
from offramp._compiler.importer.substitute import resized
from offramp._compiler.options import Options
from offramp._compiler.passes.precision import compute_in_float32
from offramp._compiler.pipeline import computes_in_float32, optimize
from offramp._compiler.quantize.calibration import Call, Round
from offramp._errors import OfframpError
from offramp._ir.dims import evaluate
from offramp._ir.graph import Graph
from offramp._ir.half import HALF_DTYPES
from offramp._ir.values import Value
from offramp._tools.tune.timing import TimedCall


class Graphs:
    """Copies share their values and weights.

    Attributes:
        reference: The graphs as exported, but with half precision computed in float32.
        is_coarse: Whether the model itself rounds to 16 bits or to integers.
    """

    def __init__(self, models: Sequence[Model], options: Options) -> None:
        self._imported = models
        self._optimized: dict[Hashable, list[Model]] = {}
        nodes = [node for model in models for node in model.graph.walk()]
        dtypes = {value.dtype for node in nodes for value in (*node.values(), *node.results())}
        self._has_half = not dtypes.isdisjoint(HALF_DTYPES)
        self.is_coarse = self._has_half or "int8" in dtypes or any("quant" in n.op for n in nodes)
        self.reference = self._copies()
        widened: dict[Value, Value] = {}
        for model in self.reference:
            compute_in_float32(model.graph, options.excluded, widened)

    def optimized(self, options: Options) -> list[Model]:
        """The passes depend on the candidate only with half precision or `place`."""
        key = (
            self._has_half and (computes_in_float32(options), options.quantize is None),
            bool(options.place) and options.vendors[0].name,
        )
        if key not in self._optimized:
            models = self._copies()
            optimize(models, options)
            self._optimized[key] = models
        return self._optimized[key]

    def _copies(self) -> list[Model]:
        return [dataclasses.replace(model, graph=_copy(model.graph)) for model in self._imported]


def _copy(graph: Graph) -> Graph:
    nodes = [dataclasses.replace(n, bodies=tuple(map(_copy, n.bodies))) for n in graph.nodes]
    return Graph(list(graph.inputs), nodes, list(graph.outputs))


def calls_to_time(
    models: Sequence[Model], sizes: Mapping[str, Sequence[int]], rounds: Sequence[Round]
) -> Iterator[TimedCall]:
    """Each method's example call, or with `sizes`, that call at each of the listed sizes."""
    for method, variants in itertools.groupby(models, lambda model: model.method):
        model = next(variants)
        example = _example(
            model, [c for r in rounds for c in r if models[c.model].method == method]
        )
        names = [symbol.name for symbol in model.signature.symbols if symbol.name in sizes]
        for choice in itertools.product(*(sizes[name] for name in names)):
            leaves = example.arguments
            if wanted := dict(zip(names, choice, strict=True)):
                wanted = {**example.sizes, **wanted}
                leaves = [
                    resized(x, evaluate(value.shape, wanted)) if torch.is_tensor(x) else x
                    for x, value in zip(leaves, model.graph.inputs, strict=False)
                ]
            yield TimedCall(method, leaves, model.signature.mutated)


def _example(model: Model, given: Sequence[Call]) -> Call:
    if model.examples is not None:
        leaves = model.examples[: len(model.examples) - len(model.state)]
        return Call(0, [x.detach() if torch.is_tensor(x) else x for x in leaves], model.sizes)
    if not given:
        raise OfframpError(
            f"tune needs inputs to time {model.method!r} on, and the exported program has no "
            "example inputs. Give calibration data"
        )
    return given[0]
