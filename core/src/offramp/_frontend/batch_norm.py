"""Folds each batch norm into the convolution before it.

    batch_norm(conv(x, w, b), mean, var, gamma, beta)
    becomes    conv(x, w * s, (b - mean) * s + beta)

with `s = gamma / sqrt(var + eps)`. The new weights belong to that one use.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np

from offramp._frontend.readers import view_of
from offramp._ir.graph import Graph, Node
from offramp._ir.values import Array, Value
from offramp._ir.views.layers import BatchNorm, Conv, ConvTranspose


def fold_batch_norms(graph: Graph, excluded: Callable[[Node], bool]) -> None:
    uses = Counter(value for node in graph.nodes for value in node.values())
    uses.update(graph.outputs)
    producers = {value: node for node in graph.nodes for value in node.results()}
    folded = set()
    for node in graph.nodes:
        for body in node.bodies:
            fold_batch_norms(body, excluded)
        norm = view_of(node) if "batch_norm" in node.op else None
        if not isinstance(norm, BatchNorm) or uses[norm.input] != 1 or norm.input not in producers:
            continue
        producer = producers[norm.input]
        conv = view_of(producer)
        if (
            isinstance(conv, Conv | ConvTranspose)
            and conv.weight.dtype in ("float32", "float64")
            and all(v.is_constant for v in (*conv._operands()[1:], *norm._operands()[1:]))
            and not (excluded(node) or excluded(producer))
            and (parameters := _folded(conv, norm))
        ):
            producer.args["weight"], producer.args["bias"] = parameters
            producer.defaults -= {"bias"}
            producer.outputs = (norm.output,)
            producer.absorbed += (node.origin,)
            folded.add(node)
    graph.nodes = [node for node in graph.nodes if node not in folded]


def _folded(conv: Conv | ConvTranspose, norm: BatchNorm) -> tuple[Value, Value] | None:
    """The new weight and bias, unless they would hold an infinity or a NaN of their own."""
    dtype = conv.weight.dtype

    def wide(value: Value | None, missing: float) -> Array:
        return np.asarray(missing if value is None else value.data, np.float64)

    with np.errstate(all="ignore"):
        scale = wide(norm.weight, 1) / np.sqrt(wide(norm.variance, 1) + norm.eps)
        bias = (wide(conv.bias, 0) - wide(norm.mean, 0)) * scale + wide(norm.bias, 0)
        peak = np.abs(scale).max(initial=0)
        if peak > 1:
            data = conv.weight.data
            peak *= max(data.max(initial=1), -data.min(initial=0))
        if not np.isfinite(np.append(bias, peak).astype(dtype)).all():
            return None

    def weight() -> Array:
        data = conv.weight.data
        grouped: Array
        if isinstance(conv, Conv):
            grouped, factors = data.reshape(len(scale), -1), scale[:, None]
        else:
            grouped = data.reshape(conv.groups, len(data) // conv.groups, data.shape[1], -1)
            factors = scale.reshape(conv.groups, 1, -1, 1)
        scaled: Array = grouped * factors.astype(dtype)
        return scaled.reshape(data.shape)

    return Value(dtype, conv.weight.shape, weight), Value.of(bias.astype(dtype))
