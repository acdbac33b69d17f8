"""A NumPy simulator of an NPU that has no float type: every tensor is int8, and biases int32."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from offramp.sdk import (
    Array,
    Availability,
    Backend,
    Builder,
    NodeVisitor,
    Op,
    RuntimeAdapter,
    Scheme,
    Value,
    hookimpl,
    kernels,
    ops,
    register_node_visitor,
    visitors_in,
)

INT8 = Scheme(
    activations="int8",
    per_tensor_weights=True,
    shared_scales=True,
    fixed_ranges=True,
    integer_only=True,
)
SCHEMES = {"int8": INT8, "int8-symmetric": replace(INT8, symmetric_activations=True)}


def convolve(x: Array, weight: Array, bias: Array, **window: Any) -> Array:
    """In float64, which holds every 32-bit sum exactly."""
    sums = kernels.conv(x.astype(np.float64), weight.astype(np.float64), **window)
    return sums + bias.reshape(-1, *[1] * (x.ndim - 2))


# These take integers less their zero points, and give sums that are still to be rescaled.
INTEGER_KERNELS: dict[str, Callable[..., Array]] = {
    "conv": convolve,
    "linear": lambda x, w, b: x @ w.T + b,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "concat": lambda *xs, axis: np.concatenate(xs, axis),
    "mean": lambda x, axes: x.mean(axes),
    "max_pool": lambda x, **window: kernels.max_pool(x * 1.0, **window),
    "pad": lambda x, padding: np.pad(x, padding),
    "permute": lambda x, axes: x.transpose(axes),
    "copy": lambda x: x,
}
# The hardware has lookup tables for these. The simulator computes their entries in float.
TABLES: dict[str, Callable[..., Array]] = {
    "sigmoid": kernels.sigmoid,
    "tanh": np.tanh,
    "hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "clamp": lambda x, low, high: np.clip(x, low, high),
    "softmax": lambda x, axis: kernels.softmax(x, axis),
}


def qparams(value: Value) -> tuple[float, int]:
    assert value.quantization is not None
    return value.quantization.scale.item(), value.quantization.zero_point.item()


def add(graph: Builder, kind: str, inputs: Sequence[Value], output: Value, **more: Any) -> None:
    """Record an op, if its tensors are within the NPU's limits."""
    for value in (*inputs, output):
        is_integer = value.dtype == "int8" or (value.dtype == "int32" and value.is_constant)
        graph.require(is_integer, f"dtype {value.dtype}: the NPU has only int8")
        graph.require(value.quantization and value.quantization.is_per_tensor, "one scale a tensor")
    if kind in ("add", "sub", "concat"):
        graph.require(len(set(map(qparams, (*inputs, output)))) == 1, f"{kind} cannot rescale")
    graph.add(kind, inputs, [output], **more)


@register_node_visitor(quantized=True)
def layer(node: ops.Conv | ops.Linear, graph: Builder) -> None:
    inputs = [node.input, node.weight, graph.integer_bias(node.bias, node.input, node.weight)]
    if isinstance(node, ops.Linear):
        return add(graph, "linear", inputs, node.output)
    window = {name: getattr(node, name) for name in ("stride", "padding", "dilation", "groups")}
    add(graph, "conv", inputs, node.output, **window)


@register_node_visitor(quantized=True)
def elementwise(node: ops.Unary | ops.Binary, graph: Builder) -> None:
    known = node.function in INTEGER_KERNELS or node.function in TABLES
    graph.require(known, f"function={node.function!r}: the NPU lacks it")
    inputs = [node.input] if isinstance(node, ops.Unary) else [node.left, node.right]
    add(graph, node.function, inputs, node.output)


@register_node_visitor(quantized=True)
def activation(node: ops.Clamp | ops.Softmax, graph: Builder) -> None:
    if isinstance(node, ops.Softmax):
        return add(graph, "softmax", [node.input], node.output, axis=node.axis)
    add(graph, "clamp", [node.input], node.output, low=node.minimum, high=node.maximum)


@register_node_visitor(quantized=True)
def mean(node: ops.Reduce | ops.AdaptiveAvgPool, graph: Builder) -> None:
    if isinstance(node, ops.Reduce):
        graph.require(node.function == "mean", f"function={node.function!r}: only the mean")
        axes, _ = node.axes, node.keepdim
    else:
        axes = tuple(i for i, n in enumerate(node.input.shape) if n != node.output.shape[i])
        graph.require(all(node.output.shape[i] == 1 for i in axes), "only global average pooling")
    add(graph, "mean", [node.input], node.output, axes=axes)


@register_node_visitor(quantized=True)
def max_pool(node: ops.MaxPool, graph: Builder) -> None:
    window = {
        "kernel": node.kernel,
        "stride": node.stride,
        "padding": [(n, n) for n in node.padding],
    }
    add(graph, "max_pool", [node.input], node.output, **window)


@register_node_visitor(quantized=True)
def move(node: ops.Reshape | ops.Permute | ops.Pad | ops.Concat, graph: Builder) -> None:
    if isinstance(node, ops.Concat):
        add(graph, "concat", node.inputs, node.output, axis=node.axis)
    elif isinstance(node, ops.Pad):
        add(graph, "pad", [node.input], node.output, padding=node.padding)
    elif isinstance(node, ops.Permute):
        add(graph, "permute", [node.input], node.output, axes=node.axes)
    else:
        add(graph, "copy", [node.input], node.output)


def compute(op: Op, operands: list[Array]) -> Array:
    (output,), (scales, zeros) = op.outputs, zip(*map(qparams, op.inputs), strict=True)
    integers = [x.astype(np.int64) - zero for x, zero in zip(operands, zeros, strict=True)]
    if op.type in TABLES:
        real = TABLES[op.type](integers[0] * scales[0], **op.attributes)
    else:
        scale = scales[0] * (scales[1] if op.type in ("conv", "linear", "mul") else 1)
        real = INTEGER_KERNELS[op.type](*integers, **op.attributes) * scale
    assert output.quantization is not None
    return output.quantization.quantize(np.reshape(real, output.fixed_shape), "int8")


class Simulator(RuntimeAdapter):
    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
        return self.delegate.graph().interpret(inputs, compute)


@hookimpl
def offramp_backend() -> Backend:
    return Backend(
        "int8",
        description="A simulator of an NPU that has only int8",
        dtypes=("int8",),
        schemes=SCHEMES,
        availability=lambda: Availability(
            native=False, stand_in="simulator", reason="this NPU exists only as a simulator"
        ),
    )


@hookimpl
def offramp_node_visitors() -> list[NodeVisitor]:
    return visitors_in(__name__)


@hookimpl
def offramp_runtime_adapter() -> type[RuntimeAdapter]:
    return Simulator
