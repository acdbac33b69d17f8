"""Op views as ONNX operators. Offramp decomposes the others, such as attention, into these."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from offramp.sdk import Builder, Dim, Sym, Value, broadcast_shapes, ops, register_node_visitor

UNARY = {
    "abs": "Abs",
    "ceil": "Ceil",
    "cos": "Cos",
    "erf": "Erf",
    "exp": "Exp",
    "floor": "Floor",
    "gelu": "Gelu",
    "hardswish": "HardSwish",
    "log": "Log",
    "neg": "Neg",
    "reciprocal": "Reciprocal",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "tanh": "Tanh",
}
BINARY = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "pow": "Pow"}
COMPARE = {
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
LOGICAL = {"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor"}
# These also have kernels for int32 and int64.
ON_INTEGERS = {"Add", "Sub", "Mul", "Neg", "Max", "Min", *COMPARE.values()}
REDUCE = {"sum": "ReduceSum", "mean": "ReduceSum", "max": "ReduceMax", "min": "ReduceMin"}


def compute(
    graph: Builder, type: str, inputs: Sequence[Value | None], output: Value, **attributes: Any
) -> None:
    """Record arithmetic. ONNX Runtime has kernels for all of it only in float32."""
    operands = [value for value in inputs if value is not None]
    dtype = operands[-1].dtype if type == "Where" else operands[0].dtype
    if type not in ON_INTEGERS or dtype not in ("int32", "int64"):
        graph.require(dtype == "float32", f"dtype={dtype}: {type} takes only float32")
    graph.add(type, operands, [output], **attributes)


def operator(graph: Builder, table: dict[str, str], function: str) -> str:
    graph.require(function in table, f"function={function!r}: this backend has no operator for it")
    return table[function]


def integers(graph: Builder, dims: Sequence[Dim]) -> Value:
    """An int64 vector, which is how ONNX takes shapes, axes and bounds."""
    if not any(isinstance(dim, Sym) for dim in dims):
        return graph.constant(np.array(dims), "int64")
    items = [graph.value([1], "int64") for _ in dims]
    for item, dim in zip(items, dims, strict=True):
        if isinstance(dim, Sym):
            graph.add("DynamicSize", [], [item], size=dim)  # The serializer makes it an input.
        else:
            graph.add("Constant", [], [item], value_ints=[dim])
    return graph.emit("Concat", items, [len(dims)], axis=0)


def apply(graph: Builder, type: str, *inputs: Value | float, dtype: str = "float32") -> Value:
    """The result of an elementwise operator."""
    operands = [x if isinstance(x, Value) else graph.constant(x) for x in inputs]
    result = graph.value(broadcast_shapes(*(x.shape for x in operands)), dtype)
    graph.add(type, operands, [result])
    return result


def as_bool(graph: Builder, x: Value) -> Value:
    return x if x.dtype == "bool" else apply(graph, "Cast", x, dtype="bool")


def scalar(graph: Builder, size: Dim) -> Value:
    return graph.reshape(integers(graph, [size]), ())


def extreme(
    graph: Builder, type: str, inputs: Sequence[Value], output: Value, **attributes: Any
) -> None:
    """A max pool, or a max or min reduction.

    These operators drop NaN, and a pool turns -inf into the lowest float. So they run again on
    flags: 2 for NaN, 1 for any other but -inf, and 0 for -inf.
    """
    x, *rest = inputs
    graph.require(x.dtype == "float32", f"dtype={x.dtype}: {type} takes only float32")
    flags = apply(graph, "Cast", apply(graph, "Greater", x, -np.inf, dtype="bool"))
    flags = apply(graph, "Where", apply(graph, "IsNaN", x, dtype="bool"), 2, flags)
    plain, flag = graph.value(output.shape), graph.value(output.shape)
    compute(graph, type, inputs, plain, **attributes)
    compute(graph, type.replace("Min", "Max"), [flags, *rest], flag, **attributes)
    plain = apply(graph, "Where", apply(graph, "Less", flag, 1, dtype="bool"), -np.inf, plain)
    has_nan = apply(graph, "Greater", flag, 1, dtype="bool")
    compute(graph, "Where", [has_nan, graph.constant(np.nan), plain], output)


@register_node_visitor
def conv(node: ops.Conv, graph: Builder) -> None:
    before, after = zip(*node.padding, strict=True)
    window = {"strides": node.stride, "pads": before + after, "dilations": node.dilation}
    inputs = node.input, node.weight, node.bias
    compute(graph, "Conv", inputs, node.output, group=node.groups, **window)


@register_node_visitor
def max_pool(node: ops.MaxPool, graph: Builder) -> None:
    fits = all(pad < size for pad, size in zip(node.padding, node.kernel, strict=True))
    graph.require(fits, f"padding={node.padding}: must be less than the kernel, {node.kernel}")
    window = {"strides": node.stride, "pads": node.padding * 2, "dilations": node.dilation}
    window["kernel_shape"] = node.kernel
    extreme(graph, "MaxPool", [node.input], node.output, ceil_mode=node.ceil_mode, **window)


@register_node_visitor
def avg_pool(node: ops.AvgPool, graph: Builder) -> None:
    window = {"kernel_shape": node.kernel, "strides": node.stride, "pads": node.padding * 2}
    counting = {"ceil_mode": node.ceil_mode, "count_include_pad": node.count_include_pad}
    compute(graph, "AveragePool", [node.input], node.output, **window, **counting)


@register_node_visitor
def linear(node: ops.Linear, graph: Builder) -> None:
    product = node.output if node.bias is None else graph.value(node.output.shape)
    compute(graph, "MatMul", [node.input, graph.permute(node.weight, [1, 0])], product)
    if node.bias is not None:
        compute(graph, "Add", [product, node.bias], node.output)


@register_node_visitor
def matmul(node: ops.MatMul, graph: Builder) -> None:
    compute(graph, "MatMul", [node.left, node.right], node.output)


@register_node_visitor
def layer_norm(node: ops.LayerNorm, graph: Builder) -> None:
    axis = node.axes[0]
    weight = node.weight or graph.constant(np.ones([int(n) for n in node.input.shape[axis:]]))
    graph.require(node.input.dtype == "float32", f"dtype={node.input.dtype}: takes only float32")
    inputs = [value for value in (node.input, weight, node.bias) if value is not None]
    per_row = [1 if i in node.axes else size for i, size in enumerate(node.input.shape)]
    normed, _, rstd = results = [graph.value(s) for s in (node.output.shape, per_row, per_row)]
    graph.add("LayerNormalization", inputs, results, axis=axis, epsilon=node.eps)
    # A variance that overflows gives NaN in PyTorch. Here it gives zeros, and an `rstd` of 0.
    compute(graph, "Add", [normed, apply(graph, "Div", 0, rstd)], node.output)


@register_node_visitor
def softmax(node: ops.Softmax, graph: Builder) -> None:
    type = "LogSoftmax" if node.log else "Softmax"
    compute(graph, type, [node.input], node.output, axis=node.axis)


@register_node_visitor
def reduce(node: ops.Reduce, graph: Builder) -> None:
    if node.function in ("any", "all"):
        flags = apply(graph, "Cast", node.input, dtype="int64")
        if node.function == "all":
            flags = apply(graph, "Sub", graph.constant(1, "int64"), flags, dtype="int64")
        inputs = [flags, integers(graph, node.axes)]
        count = graph.emit("ReduceSum", inputs, node.output.shape, keepdims=node.keepdim)
        test = "Greater" if node.function == "any" else "Equal"
        graph.add(test, [count, graph.constant(0, "int64")], [node.output])
        return
    type, axes = operator(graph, REDUCE, node.function), integers(graph, node.axes)
    if type != "ReduceSum":
        extreme(graph, type, [node.input, axes], node.output, keepdims=node.keepdim)
        return
    # ONNX Runtime may add one element at a time, and a float32 sum of ones stops at 2 ** 24.
    graph.require(node.input.dtype == "float32", f"dtype={node.input.dtype}: sums are of float32")
    wide = apply(graph, "Cast", node.input, dtype="float64")
    total = graph.emit(type, [wide, axes], node.output.shape, keepdims=node.keepdim)
    if node.function == "mean":  # ReduceMean of an empty tensor gives 0, not NaN.
        count = integers(graph, [math.prod(node.input.shape[axis] for axis in node.axes)])
        count = apply(graph, "Cast", graph.reshape(count, ()), dtype="float64")
        total = apply(graph, "Div", total, count, dtype="float64")
    graph.add("Cast", [total], [node.output])


def sigmoid(node: ops.Unary, graph: Builder) -> None:
    """ONNX Runtime's Sigmoid is inaccurate below 1e-7, which a later logarithm would magnify."""
    denominator = apply(graph, "Add", apply(graph, "Exp", apply(graph, "Neg", node.input)), 1)
    compute(graph, "Reciprocal", [denominator], node.output)


@register_node_visitor
def unary(node: ops.Unary, graph: Builder) -> None:
    if node.function == "sigmoid":
        sigmoid(node, graph)
    elif node.function == "logical_not":
        graph.add("Not", [as_bool(graph, node.input)], [node.output])
    else:
        compute(graph, operator(graph, UNARY, node.function), [node.input], node.output)


@register_node_visitor
def binary(node: ops.Binary | ops.Compare, graph: Builder) -> None:
    operands = [node.left, node.right]
    if node.function in LOGICAL:
        graph.add(LOGICAL[node.function], operands, [node.output])
    elif node.function in ("maximum", "minimum"):
        compute(graph, node.function[:3].title(), operands, node.output)
    elif node.function == "ne":
        equal = graph.value(node.output.shape, "bool")
        compute(graph, "Equal", operands, equal)
        graph.add("Not", [equal], [node.output])
    else:
        type = operator(graph, BINARY if isinstance(node, ops.Binary) else COMPARE, node.function)
        compute(graph, type, operands, node.output)


@register_node_visitor
def rotary(node: ops.Rotary, graph: Builder) -> None:
    """RotaryEmbedding takes (batch, heads, length, features), and an angle for each pair."""
    graph.require(node.input.rank == 4, f"rank {node.input.rank}: RotaryEmbedding takes rank 4")
    graph.require(node.shared_angles, "the two features of a pair may have different angles")
    batch, _, length, width = node.input.shape
    step = 2 if node.interleaved else 1
    tables = []
    for table in node.cos, node.sin:
        shape = (1,) * (4 - table.rank) + table.shape
        graph.require(shape[1] == 1, "the angles differ along the second axis, that of the heads")
        table = graph.reshape(table, (shape[0], *shape[2:]))
        if not node.half_tables:
            bounds = [integers(graph, [n]) for n in (0, width // 2 * step, 2, step)]
            table = graph.emit("Slice", [table, *bounds], (*table.shape[:2], width // 2))
        wanted = batch, length, width // 2
        tables.append(graph.emit("Expand", [table, integers(graph, wanted)], wanted))
    inputs = [node.input, *tables]
    compute(graph, "RotaryEmbedding", inputs, node.output, interleaved=int(node.interleaved))


@register_node_visitor
def arange(node: ops.Arange, graph: Builder) -> None:
    graph.require(node.output.dtype == "int64", f"dtype={node.output.dtype}: takes only int64")
    start = node.start if isinstance(node.start, Sym) else int(node.start)
    end = start + node.output.shape[0] * int(node.step)
    graph.add("Range", [scalar(graph, n) for n in (start, end, int(node.step))], [node.output])


@register_node_visitor
def full(node: ops.Full, graph: Builder) -> None:
    dtype, value = node.output.dtype, node.value
    if isinstance(value, Sym):
        fill = apply(graph, "Cast", scalar(graph, value), dtype=dtype)
    else:
        fill = graph.constant(value, dtype)
    graph.add("Expand", [fill, integers(graph, node.output.shape)], [node.output])


@register_node_visitor
def cumsum(node: ops.Cumsum, graph: Builder) -> None:
    """Positions from a mask. Floats would add up in another order and precision than PyTorch's."""
    is_integer = node.input.dtype == node.output.dtype == "int64"
    graph.require(is_integer, f"dtype={node.input.dtype}: takes only int64")
    graph.add("CumSum", [node.input, scalar(graph, node.axis)], [node.output])


@register_node_visitor
def clamp(node: ops.Clamp, graph: Builder) -> None:
    if (node.minimum, node.maximum) == (0, None):
        compute(graph, "Relu", [node.input], node.output)  # It fuses in more places than Clip.
    else:
        low = graph.constant(-np.inf if node.minimum is None else node.minimum)
        high = graph.constant(np.inf if node.maximum is None else node.maximum)
        compute(graph, "Clip", [node.input, low, high], node.output)


@register_node_visitor
def where(node: ops.Where, graph: Builder) -> None:
    """ONNX Runtime's Where turns -0.0 into 0.0 in its true branch, so use two false branches."""
    if node.output.dtype in ("int32", "int64"):
        graph.add("Where", [node.condition, node.if_true, node.if_false], [node.output])
        return
    graph.require(node.output.dtype == "float32", f"dtype={node.output.dtype}: takes no bools")
    otherwise = apply(graph, "Xor", node.condition, graph.constant(True, "bool"), dtype="bool")
    sides = (otherwise, node.if_true), (node.condition, node.if_false)
    compute(graph, "Mul", [apply(graph, "Where", skip, 1, x) for skip, x in sides], node.output)


@register_node_visitor(target="prims.offramp_causal_mask.default")
def causal_mask(node: ops.Call, graph: Builder) -> None:
    """Unlike an additive mask, Where keeps a NaN in a later key out of earlier queries."""
    hidden = apply(graph, "Less", node["mask"], 0, dtype="bool")
    compute(graph, "Where", [hidden, node["mask"], node["scores"]], node.output)


@register_node_visitor(target="prims.offramp_attention_softmax.default")
def attention_softmax(node: ops.Call, graph: Builder) -> None:
    """A score of -inf gets no weight, even if its whole row is -inf and Softmax gives NaN."""
    scores = node["self"]
    weights = graph.emit("Softmax", [scores], scores.shape, axis=-1)
    hidden = apply(graph, "Equal", scores, -math.inf, dtype="bool")
    compute(graph, "Where", [hidden, graph.constant(0.0), weights], node.output)


@register_node_visitor
def cast(node: ops.Cast, graph: Builder) -> None:
    graph.add("Cast", [node.input], [node.output])  # The serializer adds `to`.


@register_node_visitor
def permute(node: ops.Permute, graph: Builder) -> None:
    graph.add("Transpose", [node.input], [node.output], perm=node.axes)


@register_node_visitor
def reshape(node: ops.Reshape, graph: Builder) -> None:
    shape = integers(graph, node.output.shape)
    graph.add("Reshape", [node.input, shape], [node.output], allowzero=True)


@register_node_visitor
def expand(node: ops.Expand, graph: Builder) -> None:
    graph.add("Expand", [node.input, integers(graph, node.output.shape)], [node.output])


@register_node_visitor
def concat(node: ops.Concat, graph: Builder) -> None:
    graph.add("Concat", node.inputs, [node.output], axis=node.axis)


@register_node_visitor
def slice_(node: ops.Slice, graph: Builder) -> None:
    end = node.start + node.output.shape[node.axis] * node.step
    bounds = [integers(graph, [dim]) for dim in (node.start, end, node.axis, node.step)]
    graph.add("Slice", [node.input, *bounds], [node.output])


def without_wrapping(graph: Builder, indices: Value) -> Value:
    """ONNX counts a negative index from the end. Put it out of range, so that it is an error."""
    negative = apply(graph, "Less", indices, graph.constant(0, indices.dtype), dtype="bool")
    too_large = graph.constant(np.iinfo(indices.dtype).max, indices.dtype)
    return apply(graph, "Where", negative, too_large, indices, dtype=indices.dtype)


@register_node_visitor
def gather(node: ops.Gather, graph: Builder) -> None:
    indices = node.indices if node.wraps else without_wrapping(graph, node.indices)
    graph.add("Gather", [node.input, indices], [node.output], axis=node.axis)


@register_node_visitor
def gather_elements(node: ops.GatherElements, graph: Builder) -> None:
    graph.require(node.input.rank, "rank 0: GatherElements needs an axis")
    indices = without_wrapping(graph, node.indices)
    graph.add("GatherElements", [node.input, indices], [node.output], axis=node.axis)


@register_node_visitor
def index(node: ops.Index, graph: Builder) -> None:
    given = [value for value in node.indices if value is not None]
    graph.require(len(given) == len(node.indices), "indices: only for the leading axes")
    shape = (*broadcast_shapes(*(value.shape for value in given)), 1)
    columns = []
    for value in given:
        column = apply(graph, "Cast", graph.reshape(value, (*value.shape, 1)), dtype="int64")
        columns.append(graph.emit("Expand", [column, integers(graph, shape)], shape))
    positions = graph.emit("Concat", columns, (*shape[:-1], len(given)), axis=-1)
    graph.add("GatherND", [node.input, positions], [node.output])
