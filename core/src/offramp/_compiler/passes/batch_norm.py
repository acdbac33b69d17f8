"""Folds each batch norm into the convolution before it.

    batch_norm(conv(x, w, b), mean, var, gamma, beta)
    becomes    conv(x, w * s, (b - mean) * s + beta)

with `s = gamma / sqrt(var + eps)`. A shared weight is copied.

Folded 16-bit weights no longer fit their dtype. Those of bfloat16 are rounded to float16, which is
eight times as precise as the model's own arithmetic. Those of float16 are not folded.
"""

import dataclasses

import numpy as np

from offramp._compiler.exclusions import Excluded
from offramp._compiler.importer.readers import view_of
from offramp._ir.dtypes import FLOAT16_MAX
from offramp._ir.graph import Graph, Node
from offramp._ir.half import Widened
from offramp._ir.values import Array, Value
from offramp._ir.views.layers import BatchNorm, Conv, ConvTranspose


def fold_batch_norms(graph: Graph, excluded: Excluded, keep_16_bits: bool = True) -> None:
    def fold(graph: Graph, node: Node) -> list[Node] | None:
        norm = view_of(node) if "batch_norm" in node.op else None
        if not isinstance(norm, BatchNorm) or graph.only_user(norm.input) is not node:
            return None
        producer = graph.producers.get(norm.input)
        if not producer or excluded(node) or excluded(producer):
            return None
        conv = view_of(producer)
        if not (
            isinstance(conv, Conv | ConvTranspose)
            and conv.weight.dtype in ("float32", "float64")
            and all(v.is_constant for v in (*conv._operands()[1:], *norm._operands()[1:]))
            and (parameters := _folded(conv, norm))
        ):
            return None
        if keep_16_bits and isinstance(conv.weight, Widened):
            if conv.weight.source.dtype == "float16" or not _fits_float16(parameters[0], conv):
                return None
            parameters = _as_float16(parameters[0]), parameters[1]
        args = producer.args | dict(zip(("weight", "bias"), parameters, strict=True))
        defaults = producer.defaults - {"bias"}
        return [dataclasses.replace(producer, args=args, defaults=defaults, outputs=(norm.output,))]

    graph.rewrite(fold)


def _fits_float16(weight: Value, conv: Conv | ConvTranspose) -> bool:
    """Whether no filter overflows, or is so small that it would lose precision."""
    sizes = np.abs(weight.data).swapaxes(0, int(isinstance(conv, ConvTranspose)))
    peaks = sizes.max(tuple(range(1, weight.rank)), initial=0)
    return bool(((peaks == 0) | ((peaks >= 2.0**-14) & (peaks <= FLOAT16_MAX))).all())


def _as_float16(weight: Value) -> Value:
    return Widened(Value("float16", weight.shape, lambda: weight.data.astype(np.float16)))


def _folded(conv: Conv | ConvTranspose, norm: BatchNorm) -> tuple[Value, Value] | None:
    """The new weight and bias, unless folding would overflow or give NaN."""
    dtype = conv.weight.dtype

    def float64(value: Value | None, missing: float) -> Array:
        return np.asarray(missing if value is None else value.data, np.float64)

    with np.errstate(all="ignore"):
        scale = float64(norm.weight, 1) / np.sqrt(float64(norm.variance, 1) + norm.eps)
        bias = (float64(conv.bias, 0) - float64(norm.mean, 0)) * scale + float64(norm.bias, 0)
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
