"""One scheme's calibration and ranking, which all the candidates with that scheme share."""

import functools
import math
from collections import Counter
from collections.abc import Hashable, Sequence

from offramp._compiler.importer.model import Model
from offramp._compiler.options import Options
from offramp._compiler.quantize.layers import Weight
from offramp._compiler.quantize.outcome import Outcome
from offramp._compiler.quantize.quantizer import Quantizer
from offramp._compiler.quantize.simulation import sensitivities
from offramp._compiler.quantize.weights import gets_4_bits, integers_of
from offramp._errors import OfframpError
from offramp._ir.dims import evaluate, symbols
from offramp._ir.views.movement import Gather
from offramp._tools.tune.budget import Budget
from offramp._tools.tune.entries import Skipped


class Calibrated:
    """Any number of the weights can be kept in float. They are taken in the order of `ranking`.

    `known` collects the errors of single weights, which similar schemes share.
    """

    def __init__(
        self,
        models: Sequence[Model],
        options: Options,
        budget: Budget,
        known: dict[Hashable, float],
    ) -> None:
        self._models, self._rounds, self._known = models, budget.calibration, known
        try:
            self._quantizer = quantizer = Quantizer(models, options)
        except OfframpError:
            raise Skipped("the model has no layer that this scheme quantizes") from None
        self.count = len(quantizer.weights)
        if not self.count:
            raise Skipped("keep_float and place leave no layer to quantize")
        self.require_4_bits(0)
        called = {models[call.model].method for calls in self._rounds for call in calls}
        for model, rewriter in zip(models, quantizer.rewriters, strict=True):
            if quantizer.is_static and rewriter.layers and model.method not in called:
                raise OfframpError(f"it needs calibration data for method {model.method!r}")
        quantizer.prepare(self._rounds)

    def require_4_bits(self, kept: int) -> None:
        """A 4-bit scheme that gives no weight 4 bits only repeats an 8-bit one."""
        scheme = self._quantizer.rewriters[0].scheme
        quantized = set(self._quantizer.weights).difference(self.kept(kept))
        if scheme.weight_bits == 4 and not any(gets_4_bits(w, scheme) for w in quantized):
            raise Skipped("no weight gets 4 bits" + " within the budget" * bool(kept))

    def outcome(self, options: Options) -> Outcome:
        return Outcome(self._quantizer, self._models, options)

    def kept(self, count: int) -> list[Weight]:
        """The first `count` of the ranking, the most sensitive first."""
        if not count:
            return []
        return sorted([*self.ranking][:count], key=lambda weight: -self.ranking[weight])

    @functools.cached_property
    def ranking(self) -> dict[Weight, float]:
        """The error that each weight causes alone.

        Squared errors add up, and so does the time that float layers cost. So those that remove
        the most squared error for their work come first.
        """
        keys, work = self._keys(), self._work()
        if new := [weight for weight, key in keys.items() if key not in self._known]:
            found = sensitivities(self._quantizer, new, self._models, self._rounds)
            self._known.update((keys[weight], error) for weight, error in found.items())
        errors = {weight: self._known[key] for weight, key in keys.items()}
        order = sorted(errors, key=lambda weight: -errors[weight] / math.sqrt(work[weight] + 1))
        return {weight: errors[weight] for weight in order}

    def _keys(self) -> dict[Weight, Hashable]:
        """Equal where two schemes quantize a layer alike. The ranking need not be precise."""
        keys: dict[Weight, Hashable] = {}
        for position, rewriter in enumerate(self._quantizer.rewriters):
            scheme = rewriter.scheme
            activations = (scheme.activations or "").removeprefix("u")
            for node, weight in rewriter.layers.items():
                qparams = integers_of(weight, scheme).quantization
                layout = qparams and (qparams.bits == 4, qparams.scale.shape)
                keys.setdefault(weight, (position, node.origin.name, activations, layout))
        return {weight: keys[weight] for weight in self._quantizer.weights}

    def _work(self) -> Counter[Weight]:
        """The multiplications with each weight, at the example sizes."""
        work: Counter[Weight] = Counter()
        for model, rewriter in zip(self._models, self._quantizer.rewriters, strict=True):
            for node, weight in rewriter.layers.items():
                shape = node.results()[0].shape
                sizes = {name: model.sizes.get(name, 1) for name in symbols(shape)}
                outputs = math.prod(evaluate(shape, sizes))
                terms = 1 if weight.kinds == {Gather} else math.prod(weight.value.fixed_shape[1:])
                work[weight] += outputs * terms
        return work
