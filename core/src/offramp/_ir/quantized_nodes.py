"""Offramp's quantize and dequantize nodes, which both PT2E graphs and `quantize=` produce."""

import dataclasses

import numpy as np

from offramp._ir.graph import Named, Node, Origin
from offramp._ir.quantization import Quantization
from offramp._ir.values import Value
from offramp._ir.views.base import View
from offramp._ir.views.quantized import Dequantize, Quantize

QUANTIZE = "quant.quantize.default"
DEQUANTIZE = "quant.dequantize.default"
DYNAMIC = "quant.dynamic.default"


def _parameters(value: Value) -> dict[str, Value]:
    assert value.quantization is not None
    return {name: Value.of(getattr(value.quantization, name)) for name in ("scale", "zero_point")}


def quantize_node(real: Value, integers: Value, origin: Origin) -> Node:
    qparams, limits = integers.quantization, np.iinfo(integers.dtype)
    assert qparams is not None
    args = {
        "input": real,
        **_parameters(integers),
        "minimum": limits.min if qparams.minimum is None else qparams.minimum,
        "maximum": limits.max if qparams.maximum is None else qparams.maximum,
        "dtype": Named("dtype", integers.dtype),
    }
    return Node(QUANTIZE, args, (integers,), origin)


def dequantize_node(integers: Value, real: Value, origin: Origin) -> Node:
    return Node(DEQUANTIZE, {"input": integers, **_parameters(integers)}, (real,), origin)


def dynamic_node(real: Value, rounded: Value, axes: int, origin: Origin) -> Node:
    return Node(DYNAMIC, {"input": real, "axes": axes}, (rounded,), origin)


def quantization_view(node: Node) -> View | None:
    if node.op not in (QUANTIZE, DEQUANTIZE):
        return None
    kind = Quantize if node.op == QUANTIZE else Dequantize
    return kind(input=node.args["input"], output=node.results()[0])


def within(qparams: Quantization, dtype: str, low: int, high: int) -> Quantization:
    """The same qparams, with the integers clamped to `[low, high]`."""
    limits = np.iinfo(dtype)
    return dataclasses.replace(
        qparams,
        minimum=low if low > limits.min else None,
        maximum=high if high < limits.max else None,
    )
