"""Prepares all the graphs of a program for a scheme: equalizes them, and calibrates them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from offramp._compiler.importer.model import Model
from offramp._compiler.options import Options
from offramp._compiler.quantize import gptq
from offramp._compiler.quantize.calibration import Batch, Call, Round, for_every_variant, play
from offramp._compiler.quantize.equalize import (
    Group,
    equalize,
    find_groups,
    scales_of,
    unfolded_groups,
)
from offramp._compiler.quantize.integer_ops import constrained
from offramp._compiler.quantize.layers import (
    Views,
    Weight,
    channel_axis,
    find_layers,
    is_static,
    views_of,
)
from offramp._compiler.quantize.ranges import Observer
from offramp._compiler.quantize.rewrite import Rewriter
from offramp._compiler.quantize.scales import (
    SAMPLED_ROWS,
    ChannelStatistics,
    from_gains,
    from_statistics,
    lowers_error,
)
from offramp._compiler.quantize.weights import integers_of
from offramp._compiler.reference import Observe, evaluate
from offramp._errors import OfframpError
from offramp._ir.graph import Graph, Node
from offramp._ir.quantization import Quantization
from offramp._ir.values import Array, Value
from offramp._ir.views.layers import Conv, Linear
from offramp._progress import tracked

# The first convolutions get GPTQ, up to this share of all the weights. Neighbouring pixels are
# alike, so they gain the most, and the report holds about 1.5 bits for each corrected weight.
_CORRECTED_SHARE = 0.05
# With fewer rows than this, GPTQ fits the calibration data so closely that a `max_error` that holds
# on them says little about other inputs.
_ROWS_PER_COLUMN = 4


class NothingToQuantize(OfframpError):
    """`quantize=` found no layer to quantize, for a reason other than its dtype."""


def _nothing_to_quantize(views: Views, name: str) -> OfframpError:
    problem = f"quantize={name!r} finds no layer to quantize"
    dtypes = {view.weight.dtype for view in views.values() if isinstance(view, Conv | Linear)}
    if others := sorted(dtypes - {"float32"}):
        return OfframpError(
            f"{problem}: the weights are {' and '.join(others)}. Convert the model with .float()"
        )
    return NothingToQuantize(
        f"{problem}. It takes linear layers, 1-D and 2-D convolutions and embeddings with constant "
        "float weights, outside control flow and excluded modules. Leave quantize out"
    )


class Quantizer:
    """After `prepare`, `graph` gives any model's graph with any of the weights quantized.

    Attributes:
        weights: Those that may be quantized.
        kept: Those that `keep_float` or `place` keeps in float.
        rewriters: One for each model.
        ranges: Each calibrated activation's qparams.
    """

    def __init__(self, models: Sequence[Model], options: Options) -> None:
        self._models, name = models, str(options.quantize)
        self._scheme = scheme = options.vendors[0].plugin.backend.schemes[name]
        self.is_static, self._has_budget = is_static(scheme), options.max_error is not None
        graphs = [model.graph for model in models]
        self._views = views_of(graphs, options.excluded)
        self._layers = find_layers(self._views, scheme)
        if not self._layers:
            raise _nothing_to_quantize(self._views, name)

        def stays_float(node: Node) -> bool:
            target = options.placed_on(node)
            if target and target.plugin.backend.schemes.get(name) != scheme:
                return True
            return bool(options.keep_float and options.keep_float(node))

        self.kept = list(dict.fromkeys(w for node, w in self._layers.items() if stays_float(node)))
        self.weights = [w for w in dict.fromkeys(self._layers.values()) if w not in self.kept]
        self.ranges: dict[Value, Quantization] = {}
        self._stays_float = stays_float if options.keep_float or options.place else None
        self._use(graphs, self._layers)

    def _use(self, graphs: Sequence[Graph], layers: dict[Node, Weight]) -> None:
        self._layers = layers
        self.rewriters = [Rewriter(graph, self._scheme, self._views, layers) for graph in graphs]
        for rewriter in self.rewriters if self._stays_float else ():
            nodes = filter(self._stays_float, rewriter.integer_nodes(self._quantized_layers()))
            rewriter.float_ops = [node.origin.name for node in nodes]

    def graph(self, model: int, weights: Collection[Weight]) -> Graph:
        rewriter = self.rewriters[model]
        return rewriter.rewrite(
            {n for n, w in rewriter.layers.items() if w in weights}, self.ranges
        )

    def prepare(self, rounds: list[Round]) -> list[list[Any]]:
        """Calibrate on the rounds, if there are any. Gives the float results of their calls."""
        groups = find_groups([r.graph for r in self.rewriters], self._views, self._layers)
        groups = [group for group in groups if not set(group.consumers).issubset(self.kept)]
        if not rounds:
            self._equalize({group: from_gains(group, self._views) for group in groups})
            return []
        count, rounds = sum(map(len, rounds)), for_every_variant(self._models, rounds)
        inputs: dict[Weight, list[tuple[Value, int]]] = defaultdict(list)
        for node, weight in self._layers.items():
            if isinstance(view := self._views[node], Conv | Linear) and weight not in self.kept:
                inputs[weight].append((view.input, channel_axis(view)))
        is_dynamic_int8 = self._scheme.activations == "dynamic" and self._scheme.weight_bits != 4
        # Dividing an input takes time in each call, which pays if it keeps a layer out of float.
        unfolded = unfolded_groups(inputs, groups) if is_dynamic_int8 and self._has_budget else []
        groups += unfolded
        sampled = {slot for group in unfolded for slot in group.activations}
        rows = -(-SAMPLED_ROWS // len(rounds))
        # A row's largest entries set its dynamic range, and a 4-norm gives them more weight.
        power = 4 if is_dynamic_int8 else 2
        seen = {
            slot: ChannelStatistics(slot[1], power, rows if slot in sampled else 0)
            for slots in inputs.values()
            for slot in slots
        }
        # An activation that has one range must not be stretched, even if no layer reads it.
        ranged = set(self._activations())
        slots = (slot for group in groups for slot in group.activations if slot[0] in ranged)
        seen |= {slot: ChannelStatistics(slot[1]) for slot in slots}
        watchers: dict[Value, list[Callable[[Any], None]]] = defaultdict(list)
        for (value, _), statistics in seen.items():
            watchers[value].append(statistics.observe)
        samples = self._samples(len(rounds))
        for value, sample in dict.fromkeys(pair for own in samples.values() for pair in own):
            watchers[value].append(sample.observe)

        def observe(value: Value, x: Any) -> None:
            for watch in watchers.get(value, ()):
                watch(x)

        expected = self._run(rounds, observe, "Calibrating")[:count]
        found = {group: [seen[s] for s in group.activations if s in seen] for group in groups}
        per_tensor = self._scheme.per_tensor_weights
        exponents = {g: from_statistics(g, found[g], per_tensor) for g in groups}
        for group in unfolded:
            if lowers_error(group, found[group], exponents[group]):
                for weight in group.consumers:
                    weight.divides_input = True
            else:
                del exponents[group]
        self._equalize(exponents)
        if self.is_static:
            self._observe_ranges(rounds)
            for weight, own in inputs.items():
                _set_input_mean(weight, [seen[slot] for slot in own])
            self._make_room_for_biases()
        for weight in tracked(list(samples), "Correcting rounding errors"):
            self._correct(weight, [rows for _, sample in samples[weight] for rows in sample.rows])
        return expected

    def _run(self, rounds: list[Round], observe: Observe, doing: str) -> list[list[Any]]:
        def run(call: Call, batch: Batch) -> list[Any]:
            return evaluate(self.rewriters[call.model].graph, batch.inputs, batch.sizes, observe)

        return list(play(self._models, tracked(rounds, doing), run))

    def _equalize(self, exponents: dict[Group, Array | None]) -> None:
        if chosen := {group: own for group, own in exponents.items() if own is not None}:
            graphs = [rewriter.graph for rewriter in self.rewriters]
            self._use(*equalize(graphs, self._views, self._layers, chosen))

    def _quantized_layers(self) -> set[Node]:
        return {node for node, weight in self._layers.items() if weight not in self.kept}

    def _activations(self) -> list[Value]:
        if not self.is_static:
            return []
        layers = self._quantized_layers()
        return [value for rewriter in self.rewriters for value in rewriter.activations(layers)]

    def _observe_ranges(self, rounds: list[Round]) -> None:
        places = {v: n.origin.module or n.origin.name for n in self._views for v in n.results()}
        scheme, layers = self._scheme, self._quantized_layers()
        required = {value for each in self.rewriters for value in each.required(layers)}
        observers = {
            v: Observer(places.get(v, "an input"), v not in required) for v in self._activations()
        }

        def observe(value: Value, x: Any) -> None:
            if value in observers:
                observers[value].observe(x)

        self._run(rounds, observe, "Finding ranges")
        self.ranges = {
            v: each.quantization(scheme, v.rank)
            for v, each in observers.items()
            if not each.stays_float
        }
        if scheme.shared_scales or scheme.fixed_ranges:
            ends = {
                node: each.end(node)
                for each in self.rewriters
                for node in each.integer_nodes(layers, self.ranges)
            }
            self.ranges = constrained(self.ranges, self._views, ends, scheme)

    def _make_room_for_biases(self) -> None:
        """Engines hold a bias in 32 bits at the input's scale times the weight's.

        A channel that training has switched off has a bias but almost no weights, so its scale is
        raised until the bias fits, with room to spare for the sum.
        """
        for node, weight in self._layers.items():
            view = self._views[node]
            if isinstance(view, Conv | Linear) and view.bias and weight not in self.kept:
                needed = np.abs(view.bias.data) / (self.ranges[view.input].scale.item() * 2**29)
                qparams = integers_of(weight, self._scheme).quantization
                if qparams and not np.all(needed <= qparams.scale.T):
                    earlier = 0 if weight.min_scale is None else weight.min_scale
                    weight.min_scale, weight.integers = np.maximum(needed, earlier), None

    def _samples(self, rounds: int) -> dict[Weight, list[tuple[Value, gptq.Sample]]]:
        """The weights that get GPTQ, each with the inputs to sample for it."""
        samples: dict[Weight, list[tuple[Value, gptq.Sample]]] = defaultdict(list)
        shared: dict[Value, gptq.Sample] = {}
        room = _CORRECTED_SHARE * sum(int(weight.value.numel) for weight in self.weights)
        for node, weight in self._layers.items():
            view, size = self._views[node], int(weight.value.numel)
            if weight in self.kept or weight.is_tied:
                continue
            if isinstance(view, Linear) and self._scheme.weight_bits == 4:
                sample = shared.setdefault(view.input, gptq.Sample(view, rounds))
                samples[weight].append((view.input, sample))
            elif (
                isinstance(view, Conv) and view.groups == 1 and (weight in samples or size <= room)
            ):
                room -= 0 if weight in samples else size
                samples[weight].append((view.input, gptq.Sample(view, rounds)))
        return samples

    def _correct(self, weight: Weight, rows: list[torch.Tensor]) -> None:
        nearest = integers_of(weight, self._scheme)
        is_packed = nearest.quantization is not None and nearest.quantization.bits == 4
        if not rows or not (is_packed or nearest.rank > 2):
            return
        inputs = torch.cat(rows).float()
        if self._has_budget and len(inputs) < _ROWS_PER_COLUMN * inputs.shape[1]:
            return
        if weight.exponents is not None:
            scales = scales_of(weight.exponents)
            inputs /= torch.from_numpy(scales.repeat(inputs.shape[1] // len(scales)))
        weight.integers = gptq.corrected(weight.value, nearest, inputs)
        if is_packed:
            weight.checksums = np.array([gptq.checksum(v.data) for v in (nearest, weight.integers)])
        else:
            weight.corrections = weight.integers.data - nearest.data


def _set_input_mean(weight: Weight, seen: list[ChannelStatistics]) -> None:
    seen = [each for each in seen if each.count]
    if len({each.total.shape for each in seen}) == 1:
        total = torch.stack([each.total for each in seen]).sum(0).numpy()
        scales = 1 if weight.exponents is None else scales_of(weight.exponents)
        weight.input_mean = total / sum(each.count for each in seen) / scales
