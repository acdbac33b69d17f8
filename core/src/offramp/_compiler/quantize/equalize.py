"""Moves per-channel scales from activations into weights, without changing what a model computes.

    linear(norm(x) * gain, w)    becomes    linear(norm(x) * (gain / s), w * s)

SmoothQuant, AWQ and cross-layer equalization are all this, with different ways to choose `s`. A
scale starts at a norm's gain or a layer's output channels, passes through ops such as ReLU, pooling
and residual additions, and ends in the input channels of layers. Only a tied embedding gets a new
node here: its table is scaled for the output layer, so the rows that it looks up are scaled back.
Where a scale cannot be folded, as after a GELU, `Rewriter` divides a quantized layer's input by it.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from offramp._compiler.importer.readers import view_of
from offramp._compiler.quantize.layers import (
    Views,
    Weight,
    by_group,
    channel_axis,
    derived,
    with_parameters,
)
from offramp._ir.dims import Dim
from offramp._ir.graph import Graph, Node, Origin, replace_values
from offramp._ir.values import Array, Value
from offramp._ir.views.base import View
from offramp._ir.views.elementwise import Binary, Clamp, LeakyRelu
from offramp._ir.views.layers import AdaptiveAvgPool, Conv, LayerNorm, Linear, Pool, RmsNorm
from offramp._ir.views.movement import Gather, Pad, Permute, Reshape, Select, Slice
from offramp._ir.views.reduction import Reduce

# Something with channels: (activation, axis), (weight, "in"), (weight, "out") or (node, "gain").
Slot = tuple[Hashable, int | str]
STEPS_PER_OCTAVE = 4


@dataclass(eq=False)
class Group:
    """What must be scaled together."""

    # Divided by the scales: activations with their channel axis, and what produces them.
    activations: list[tuple[Value, int]] = field(default_factory=list)
    gains: list[Node] = field(default_factory=list)
    producers: list[Weight] = field(default_factory=list)
    # Multiplied by the scales.
    consumers: list[Weight] = field(default_factory=list)

    @property
    def channels(self) -> int:
        value, axis = self.activations[0]
        return int(value.shape[axis])


def gain_of(view: View | None) -> list[Value]:
    """The constant vectors that scale with the node's result: its gain, and perhaps a bias."""
    found: list[Value | None] = []
    if isinstance(view, LayerNorm | RmsNorm) and view.weight and len(view.axes) == 1:
        found = [view.weight, view.bias if isinstance(view, LayerNorm) else None]
    elif isinstance(view, Binary) and view.function == "mul" and view.output.rank:
        found = [side for side in (view.left, view.right) if side.is_constant]
    vectors = [value for value in found if value]
    fits = all(
        v.is_constant and v.dtype == "float32" and v.rank and v.numel == v.shape[-1] != 1
        for v in vectors
    )
    return vectors if fits else []


def find_groups(
    graphs: Sequence[Graph], views: Views, layers: Mapping[Node, Weight]
) -> list[Group]:
    """The groups that can be scaled in all the graphs at once."""
    links: dict[Slot, list[Slot]] = defaultdict(list)
    # For each activation, the axes that every node around it can have scaled.
    free: dict[Hashable, set[int | str]] = {}
    for graph in graphs:
        free |= {value: set() for value in (*graph.inputs, *graph.outputs)}
        for node in graph.nodes:
            pairs = list(_links(graph, node, views, layers))
            for a, b in pairs:
                links[a].append(b)
                links[b].append(a)
            for value in node.runtime_values():
                axes = {axis for pair in pairs for owner, axis in pair if owner is value}
                free[value] = free.get(value, axes) & axes
    groups = []
    for weight in dict.fromkeys(layers.values()):
        slots: list[Slot] = [(weight, "in")]
        seen, group, is_free = set(slots), Group(), True
        for slot in slots:
            fresh = [other for other in dict.fromkeys(links.pop(slot, ())) if other not in seen]
            slots += fresh
            seen.update(fresh)
            owner, role = slot
            if isinstance(owner, Value):
                is_free &= role in free.get(owner, ())
                group.activations.append((owner, int(role)))
            elif isinstance(owner, Node):
                group.gains.append(owner)
            elif isinstance(owner, Weight):
                is_free &= role == "in" or Gather not in owner.kinds
                (group.consumers if role == "in" else group.producers).append(owner)
        if is_free and len({value.shape[axis] for value, axis in group.activations}) == 1:
            groups.append(group)
    return groups


def unfolded_groups(
    inputs: Mapping[Weight, list[tuple[Value, int]]], folded: Sequence[Group]
) -> list[Group]:
    """The linear layers that are in none of `folded`, grouped by the inputs that they share."""
    taken = {weight for group in folded for weight in group.consumers}
    groups: dict[Hashable, Group] = {}
    for weight, own in inputs.items():
        if weight.kinds == {Linear} and weight not in taken:
            groups.setdefault(frozenset(own), Group(own)).consumers.append(weight)
    return list(groups.values())


def _links(
    graph: Graph, node: Node, views: Views, layers: Mapping[Node, Weight]
) -> Iterator[tuple[Slot, Slot]]:
    """The pairs of slots that the node needs to have equal scales."""
    view = views[node]
    if view is None or len(node.results()) != 1:
        return
    (result,) = node.results()
    if isinstance(view, Conv | Linear):
        if node in layers:
            yield (view.input, channel_axis(view)), (layers[node], "in")
            yield (result, channel_axis(view)), (layers[node], "out")
    elif (gain := gain_of(view)) and set(gain).issubset(node.values()):
        yield (result, result.rank - 1), (node, "gain")
    elif isinstance(view, Binary):
        sides = [side for side in (view.left, view.right) if side.shape == result.shape]
        if view.function == "mul" and view.left is not view.right:
            # In a gated MLP, the projection without the activation function takes the scale.
            sides = [side for side in sides if graph.producers.get(side) in layers][-1:]
        elif view.function not in ("add", "sub") or len(sides) != 2:
            return
        yield from (((side, i), (result, i)) for side in sides for i in range(result.rank))
    else:
        for before, after in _kept_axes(view):
            yield (node.operands()[0], before), (result, after)


def _kept_axes(view: View) -> list[tuple[int, int]]:
    """Each input axis that a positive scale passes along, and which axis of the result it is."""
    if len([value for value in view._operands() if not value.is_constant]) != 1:
        return []
    if isinstance(view, LeakyRelu) or (
        isinstance(view, Clamp) and not view.minimum and not view.maximum
    ):
        return [(i, i) for i in range(view.input.rank)]
    if isinstance(view, Pool):
        return [(i, i) for i in range(view.input.rank - len(view.kernel))]
    if isinstance(view, AdaptiveAvgPool):
        return [(i, i) for i, size in enumerate(view.input.shape) if size == view.output.shape[i]]
    if isinstance(view, Permute):
        return [(before, after) for after, before in enumerate(view.axes)]
    if isinstance(view, Pad) and not view.value:
        return [(i, i) for i, sides in enumerate(view.padding) if sides == (0, 0)]
    if isinstance(view, Slice):
        return [(i, i) for i in range(view.input.rank) if i != view.axis]
    if isinstance(view, Select):
        return [(i, i - (i > view.axis)) for i in range(view.input.rank) if i != view.axis]
    if isinstance(view, Reduce) and view.function in ("sum", "mean", "max", "min"):
        kept = [i for i in range(view.input.rank) if i not in view.axes]
        return [(i, i if view.keepdim else position) for position, i in enumerate(kept)]
    if isinstance(view, Reshape):
        after = {key: i for i, key in enumerate(_sizes_and_strides(view.output))}
        before = enumerate(_sizes_and_strides(view.input))
        return [(i, after[key]) for i, key in before if key in after and key[0] != 1]
    return []


def _sizes_and_strides(value: Value) -> list[tuple[Dim, Dim]]:
    return [(size, math.prod(value.shape[i + 1 :])) for i, size in enumerate(value.shape)]


def scales_of(exponents: Array) -> Array:
    return np.exp2(exponents / STEPS_PER_OCTAVE).astype(np.float32)


def equalize(
    graphs: Sequence[Graph],
    views: Views,
    layers: Mapping[Node, Weight],
    exponents: Mapping[Group, Array],
) -> tuple[list[Graph], dict[Node, Weight]]:
    """New graphs, and their layers. Each `Weight` is updated, and `views` gets the new nodes."""
    gains = {node: scales_of(e) for group, e in exponents.items() for node in group.gains}
    rows = {weight: scales_of(e) for group, e in exponents.items() for weight in group.producers}
    columns = {}
    for group, own in exponents.items():
        for weight in group.consumers:
            weight.exponents, columns[weight] = own, scales_of(own)
    # Only the quantized layer divides its input, so the float one must not get the column scales.
    in_float = {w: _scaled(w.value, rows[w], None) for w in rows if w.divides_input}
    changed = {*rows, *(weight for weight in columns if not weight.divides_input)}
    for weight in {*rows, *columns}:
        weight.value = _scaled(weight.value, rows.get(weight), columns.get(weight))

    def scaled_nodes(node: Node) -> list[Node]:
        view, weight = views[node], layers.get(node)
        if node in gains:
            new = {value: Value.of(value.data / gains[node]) for value in gain_of(view)}
            return [dataclasses.replace(node, args=replace_values(node.args, new))]
        if weight is None or weight not in changed:
            return [node]
        if isinstance(view, Conv | Linear):
            bias = view.bias
            if bias and weight in rows:
                bias = Value.of(bias.data / rows[weight])
            return [with_parameters(node, view, in_float.get(weight, weight.value), bias)]
        lookup = with_parameters(node, view, weight.value, None)
        (result,) = node.results()
        lookup.outputs = (Value("float32", result.shape),)
        return [lookup, unscale(lookup.results()[0], columns[weight], result, node.origin)]

    new_graphs, new_layers = [], {}
    for graph in graphs:
        nodes = []
        for node in graph.nodes:
            new = scaled_nodes(node)
            nodes += new
            views.update({each: view_of(each) for each in new if each is not node})
            if node in layers:
                new_layers[new[0]] = layers[node]
        new_graphs.append(Graph(graph.inputs, nodes, graph.outputs))
    return new_graphs, new_layers


def unscale(x: Value, scales: Array, result: Value, layer: Origin) -> Node:
    """Divides the last axis of `x` by the scales."""
    args = {"self": x, "other": Value.of(1 / scales)}
    return Node("aten.mul.Tensor", args, (result,), derived(layer, "unscale"))


def _scaled(weight: Value, rows: Array | None, columns: Array | None) -> Value:
    """Computed at each use, so that no second copy of the model is held."""

    def data() -> Array:
        result = weight.data
        if columns is not None:
            grouped = by_group(result, len(columns))
            result = (grouped * columns.reshape(len(grouped), 1, -1, 1)).reshape(result.shape)
        return result if rows is None else result / rows.reshape(-1, *[1] * (weight.rank - 1))

    return Value("float32", weight.shape, data)
