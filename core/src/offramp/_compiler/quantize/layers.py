"""Finds the layers that a scheme can quantize, and which of them share a weight."""

import dataclasses
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np

from offramp._compiler.exclusions import Excluded
from offramp._compiler.importer.readers import view_of
from offramp._ir.graph import Graph, Node, Origin, replace_values
from offramp._ir.values import Array, Value
from offramp._ir.views.base import View
from offramp._ir.views.layers import Conv, Linear
from offramp._ir.views.movement import Gather
from offramp._plugin.backend import Scheme

Views = dict[Node, View | None]


@dataclass(eq=False)
class Weight:
    """One weight of a program, with its output channels first, and how it is to be quantized."""

    value: Value
    # The kinds of layer that read it.
    kinds: set[type] = field(default_factory=set)
    # It is an embedding and an output layer.
    is_tied: bool = False
    # Equalization has multiplied input channel `c` by `2 ** (exponents[c] / 4)`.
    exponents: Array | None = None
    # No earlier layer could take those scales. If it is quantized, its input is divided by them.
    divides_input: bool = False
    # The mean of each input channel, for bias correction.
    input_mean: Array | None = None
    # The smallest scale of each output channel at which its bias fits 32 bits.
    min_scale: Array | None = None
    integers: Value | None = None
    # If GPTQ chose 8-bit integers: how they differ from the nearest ones.
    corrections: Array | None = None
    # If it chose 4-bit integers: the checksum of the nearest ones, and theirs.
    checksums: Array | None = None


def is_static(scheme: Scheme) -> bool:
    return scheme.activations not in (None, "dynamic")


def views_of(graphs: Iterable[Graph], excluded: Excluded) -> Views:
    return {n: None if excluded(n) else view_of(n) for graph in graphs for n in graph.nodes}


def find_layers(views: Views, scheme: Scheme) -> dict[Node, Weight]:
    """Each layer's weight, in the order of the nodes."""
    layers = {}
    known: dict[Hashable, Weight] = {}
    for node, view in views.items():
        value = _weight_of(view, scheme)
        if value is None:
            continue
        # The view of a matmul has a new, transposed value each time.
        given = list(node.values())
        source = value if value in given else (given[-1], "transposed")
        weight = known.get(source)
        if weight is None:
            data = value.data
            total = data.sum()
            if not np.isfinite(total):
                continue
            # Each method has its own copy of a folded constant, and so has each exported file.
            twin = node.origin.module, value.shape, float(total)
            weight = known.get(twin)
            if weight is None or not np.array_equal(weight.value.data, data):
                weight = known[twin] = Weight(value)
            known[source] = weight
        weight.kinds.add(type(view))
        weight.is_tied = weight.kinds >= {Gather, Linear}
        layers[node] = weight
    return layers


def _weight_of(view: View | None, scheme: Scheme) -> Value | None:
    if isinstance(view, Gather) and view.axis == 0 and view.input.rank == 2:
        weight = view.input
    elif isinstance(view, Linear) or (
        isinstance(view, Conv) and view.input.rank < 5 and (is_static(scheme) or view.groups == 1)
    ):
        weight = view.weight
        if view.input.is_constant or not (view.bias is None or view.bias.is_constant):
            return None
    else:
        return None
    usable = weight.is_constant and weight.dtype == "float32" and weight.numel != 0
    return weight if usable else None


def channel_axis(view: Conv | Linear) -> int:
    return 1 if isinstance(view, Conv) else view.input.rank - 1


def by_group(data: Array, channels: int) -> Array:
    """A weight with so many input channels, as (groups, outputs, inputs, kernel taps)."""
    groups = channels // data.shape[1]
    return data.reshape(groups, len(data) // groups, data.shape[1], -1)


def with_parameters(node: Node, view: View | None, weight: Value, bias: Value | None) -> Node:
    """The layer with another weight, which has its output channels first, and another bias."""
    if isinstance(view, Gather):
        args = replace_values(node.args, {view.input: weight})
        return dataclasses.replace(node, args=args)
    if isinstance(view, Linear):
        args = {"input": view.input, "weight": weight, "bias": bias}
        return dataclasses.replace(node, op="aten.linear.default", args=args, defaults=frozenset())
    args = node.args | {"weight": weight, "bias": bias}
    defaults = node.defaults if bias is None else node.defaults - {"bias"}
    return dataclasses.replace(node, args=args, defaults=defaults)


def derived(origin: Origin, suffix: str) -> Origin:
    return dataclasses.replace(origin, name=f"{origin.name}.{suffix}", op="")
