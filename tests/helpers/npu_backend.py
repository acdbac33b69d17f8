"""A NumPy backend with an NPU's limits: fused ops, a size limit, and a compiler that says no."""

from dataclasses import dataclass

import numpy as np
import pytest
from importlib_metadata import EntryPoint

from offramp._plugin import discovery
from offramp.sdk import (
    Backend,
    EngineError,
    Review,
    RuntimeAdapter,
    Scheme,
    hookimpl,
    ops,
    register_node_visitor,
    visitors_in,
)

# The operations of each partition that the compiler was given.
COMPILED = []


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def normalized(x, eps):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def softmax(x):
    x = np.exp(x - x.max(-1, keepdims=True))
    return x / x.sum(-1, keepdims=True)


def rotated(x, cos, sin, interleaved, half_tables):
    half = x.shape[-1] // 2
    a, b = np.s_[::2, 1::2] if interleaved else np.s_[:half, half:]
    result = np.empty_like(x)
    for own, other, sign in (a, b, -1), (b, a, 1):
        c, s = (cos, sin) if half_tables else (cos[..., own], sin[..., own])
        result[..., own] = x[..., own] * c + sign * x[..., other] * s
    return result


KERNELS = {
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "mul": np.multiply,
    "eq": np.equal,
    "cast": lambda x: x.astype(np.float32),
    "dense": lambda x, weight, bias: x @ weight.T + bias,
    "dense_gelu": lambda x, weight, bias: gelu(x @ weight.T + bias),
    "dense_gelu_mul": lambda x, weight, bias, y: gelu(x @ weight.T + bias) * y,
    "add_norm": lambda x, y, eps: normalized(x + y, eps),
    "add_softmax": lambda x, y: softmax(x + y),
    "rotary": rotated,
}


@dataclass(frozen=True)
class Options:
    most_ops: int = 1000  # The compiler rejects more.
    fusing: bool = False  # It rejects a tanh that follows no dense, and a cos that no sin follows.
    names_nodes: bool = False  # Its error has `origins`.
    blames_ops: bool = False  # By mistake, those are operations and not their names.
    review_ops: int = 1000  # The review splits after this many.
    least_ops: int = 0  # It refuses a partition with fewer.
    review_bug: str = ""
    wrong: str = ""  # This op is 1% too large.
    whole_graph: bool = False
    largest: float | None = None


@register_node_visitor
def elementwise(node: ops.Unary | ops.Binary | ops.Compare, graph):
    graph.require(node.function in KERNELS, f"function={node.function!r}: the NPU lacks it")
    operands = [node.input] if isinstance(node, ops.Unary) else [node.left, node.right]
    graph.add(node.function, operands, [node.output])


@register_node_visitor
def cast(node: ops.Cast, graph):
    graph.require(node.output.dtype == "float32", "casts only to float32")
    graph.add("cast", [node.input], [node.output])


@register_node_visitor(quantized=True)
def convert(node: ops.Quantize | ops.Dequantize, graph):
    graph.add("cast", [node.input], [node.output])


def dense_operands(node, graph):
    return [node.input, node.weight, node.bias or graph.constant(0)]


@register_node_visitor(quantized=True)
@register_node_visitor
def dense(node: ops.Linear, graph):
    graph.add("dense", dense_operands(node, graph), [node.output])


@register_node_visitor(pattern=[ops.Linear, ops.Unary], quantized=True)
@register_node_visitor(pattern=[ops.Linear, ops.Unary])
@register_node_visitor(pattern=[ops.Linear, ops.Unary, ops.Binary])
def dense_gelu(chain, graph):
    layer, activation, *gate = chain.nodes
    graph.require(activation.function == "gelu_tanh", "only GELU is fused")
    operands = dense_operands(layer, graph)
    for node in gate:
        graph.require(node.function == "mul" and node.left is not node.right, "only a gate")
        other = node.right if node.left is activation.output else node.left
        graph.require(other is not layer.output, "the gate must be another tensor")
        operands.append(other)
    graph.add("dense_gelu" + "_mul" * len(gate), operands, [chain.nodes[-1].output])


@register_node_visitor(pattern=[ops.Binary, ops.LayerNorm])
def add_norm(chain, graph):
    add, norm = chain.nodes  # It never reads the norm's weight and bias.
    graph.require(add.function == "add" and norm.input is add.output, "only after an add")
    graph.require(len(norm.axes) == 1, "only over the last axis")
    graph.add("add_norm", [add.left, add.right], [norm.output], eps=norm.eps)


@register_node_visitor(pattern=["aten.add.Tensor", ops.Softmax])
def masked_softmax(chain, graph):
    add, last = chain.nodes
    graph.require(last.axis == last.input.rank - 1, "only over the last axis")
    graph.add("add_softmax", [add["self"], add["other"]], [last.output])


@register_node_visitor(pattern=["aten.rand_like.default", ops.Unary])
def noise(chain, graph):
    raise AssertionError("random numbers must come from PyTorch")


@register_node_visitor
def rotary(node: ops.Rotary, graph):
    layout = {"interleaved": node.interleaved, "half_tables": node.half_tables}
    operands = [node.input, node.cos, node.sin]
    graph.add("rotary", operands, [node.output], shared_angles=node.shared_angles, **layout)


class Runtime(RuntimeAdapter):
    def run(self, inputs, sizes):
        def compute(op, operands):
            attributes = {k: v for k, v in op.attributes.items() if k != "shared_angles"}
            pairs = zip(op.inputs, operands, strict=True)
            operands = [v.quantization.dequantize(x) if v.quantization else x for v, x in pairs]
            result = KERNELS[op.type](*operands, **attributes)
            if qparams := op.outputs[0].quantization:
                limits = np.iinfo(op.outputs[0].dtype)
                result = np.rint(result / qparams.scale.item()) + qparams.zero_point.item()
                return result.clip(limits.min, limits.max)
            return result * 1.01 if op.type == self.delegate.options.wrong else result

        return self.delegate.graph().interpret(inputs, compute)


@hookimpl
def offramp_backend():
    return Backend(
        "npu",
        options=Options,
        dtypes=("float32", "int64", "bool"),
        dynamic_shapes=True,
        schemes={"weights": Scheme(), "int8": Scheme(activations="int8")},
        max_magnitude=lambda options: options.largest,
        whole_graph=lambda options: options.whole_graph,
    )


@hookimpl
def offramp_node_visitors():
    return visitors_in(__name__)


@hookimpl
def offramp_runtime_adapter():
    return Runtime


@hookimpl
def offramp_review_partition(graph, options):
    origins = [op.origin for op in graph.ops]
    if options.review_bug == "raises":
        raise EngineError("not this one", origins=origins[:1])
    if options.review_bug:
        return {
            "name": Review("", refuse=["nothing"]),
            "type": origins,
            "reason": Review(ValueError("too large"), split_before=origins),
            "no nodes": Review("too large"),
            "ops": Review("too large", refuse=graph.ops),
        }[options.review_bug]
    if len(origins) < options.least_ops:
        return Review("too little work", refuse=origins)
    if len(origins) > options.review_ops:
        return Review("too many ops", split_before=[origins[options.review_ops]])
    return None


@hookimpl
def offramp_compile(delegate):
    graph, options = delegate.graph(), delegate.options
    COMPILED.append(graph.ops)
    if options.blames_ops:
        raise EngineError("cannot fuse", origins=graph.ops)
    if len(graph.ops) > options.most_ops:
        raise EngineError(f"more than {options.most_ops} ops")
    writers, readers = {op.outputs[0]: op.type for op in graph.ops}, graph.readers()
    unfused = [
        op.origin
        for op in graph.ops
        if (op.type == "tanh" and writers.get(op.inputs[0]) != "dense")
        or (op.type == "cos" and [each.type for each in readers[op.outputs[0]]] != ["sin"])
    ]
    if options.fusing and unfused:
        raise EngineError("cannot fuse", origins=unfused if options.names_nodes else [])


def rejects(origins):
    raise EngineError("no", origins=origins)


@pytest.fixture(autouse=True)
def npu_installed(monkeypatch):
    entries = [*discovery._entry_points(), EntryPoint("npu", __name__, discovery.BACKENDS)]
    monkeypatch.setattr(discovery, "_entry_points", lambda: entries)
    COMPILED.clear()
    yield
    discovery.plugin.cache_clear()
