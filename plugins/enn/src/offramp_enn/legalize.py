"""Turns a payload of any version into the graph that the compiler and the simulator get.

What follows from an operation's tensors is added here, and not stored. So a saved program reaches
the SDK in the form that Samsung's ExecuTorch backend uses now.
"""

from dataclasses import replace
from typing import Any

from offramp.sdk import Delegate, Op, Subgraph, Value
from offramp_enn.validation import payload
from offramp_enn.validation.dtypes import QUANT_DTYPE, TAKE_QUANT_DTYPE
from offramp_enn.validation.shapes import dims, expect, padding, pair


def engine_graph(delegate: Delegate) -> Subgraph:
    """The checked graph. Its inputs are the delegate's, except that indices are int32."""
    graph = _with_int32_indices(delegate.graph())
    used = {*graph.outputs, *(value for op in graph.ops for value in op.inputs)}
    ops: list[Op] = []
    for position, op in enumerate(graph.ops):
        with payload.reporting(position, op):
            for step in _depthwise_deconv(op) if op.type == "DWDECONV2D" else [op]:
                ops.append(_completed(step, used))
                payload.check(ops[-1])
    return replace(graph, ops=tuple(ops))


def _completed(op: Op, used: set[Value]) -> Op:
    """`op` with the parameters that follow from its tensors."""
    x, outputs = op.inputs[0], op.outputs
    derived: dict[str, Any] = {}
    if op.type in TAKE_QUANT_DTYPE and x.quantization:
        derived["quant_dtype"] = QUANT_DTYPE
    if op.type == "RMSNORM":
        derived["axis"] = (len(dims(x)) - 1,)
    elif op.type == "TopK":
        values, indices = outputs
        output = "value" if indices not in used else "both" if values in used else "index"
        outputs = {"value": (values,), "index": (indices,), "both": outputs}[output]
        derived |= {"axis": len(dims(x)) - 1, "output": output}
    return replace(op, outputs=outputs, attributes=derived | dict(op.attributes)) if derived else op


def _with_int32_indices(graph: Subgraph) -> Subgraph:
    """GATHER is known to take only int32 indices, and `IndexGuard` ensures that they fit."""
    wide = {
        indices: Value("int32", indices.shape)
        for op in graph.ops
        if op.type == "GATHER"
        for indices in op.inputs[1:]
        if indices.dtype == "int64" and not indices.is_constant
    }
    if not wide:
        return graph
    ops = []
    for op in graph.ops:
        ops.append(replace(op, inputs=tuple(wide.get(value, value) for value in op.inputs)))
        ops += [
            Op("CAST", (value,), (wide[value],), {"out_dtype": "INT32"}, op.origin)
            for value in op.outputs
            if value in wide
        ]
    return replace(graph, inputs=tuple(wide.get(x, x) for x in graph.inputs), ops=tuple(ops))


def _depthwise_deconv(op: Op) -> list[Op]:
    """Samsung's backend sends no transposed convolution with groups.

    So a depthwise one is a depthwise convolution, with the kernel flipped, of the input with
    `stride - 1` zeros after each row and column.
    """
    (x, weight, *bias), p = op.inputs, op.attributes
    geometry = [*pair(p, "kernel"), *pair(p, "stride"), *pair(p, "dilation")]
    expect(all(type(n) is int and n > 0 for n in geometry), "its window is not of positive sizes")
    batch, channels, height, width = dims(x)
    stride_h, stride_w = pair(p, "stride")

    steps = []

    def step(type: str, x: Value, shape: tuple[int, ...], **parameters: Any) -> Value:
        result = x.like(shape)
        steps.append(Op(type, (x,), (result,), parameters, op.origin))
        return result

    zeros = {"padding": "EXPLICIT", "padding_type": "CONSTANT"}
    front, wider = (batch, channels), width * stride_w
    # Each step pads every run of `length` elements, in rank 4.
    for count, length, stride, shape in (
        (height * width, 1, stride_w, (*front, height, wider)),
        (height, wider, stride_h, (*front, height * stride_h, wider)),
    ):
        if stride != 1:
            runs, pads = (*front, count, length), (0,) * 7 + (length * (stride - 1),)
            x = step("RESHAPE", x, runs, new_shape=runs)
            x = step("PAD", x, (*front, count, length * stride), explicit_padding=pads, **zeros)
            x = step("RESHAPE", x, shape, new_shape=shape)

    befores, afters = [], []
    for (before, after), kernel, stride, dilation in zip(
        padding(p), pair(p, "kernel"), pair(p, "stride"), pair(p, "dilation"), strict=True
    ):
        befores.append(dilation * (kernel - 1) - before)
        afters.append(dilation * (kernel - 1) - after - (stride - 1))
    if min(*befores, *afters) < 0:
        begin = (0, 0, *(max(-pad, 0) for pad in befores))
        end = tuple(n + min(pad, 0) for n, pad in zip(dims(x), (0, 0, *afters), strict=True))
        sizes = tuple(stop - start for start, stop in zip(begin, end, strict=True))
        x = step("STRIDEDSLICE", x, sizes, begin=begin, end=end, strides=(1,) * 4)

    flipped = weight.data.transpose(1, 0, 2, 3)[:, :, ::-1, ::-1]
    weight = Value(weight.dtype, flipped.shape, flipped, quantization=weight.quantization)
    explicit = tuple(max(pad, 0) for pad in (*befores, *afters))
    parameters = {**p, "stride_h": 1, "stride_w": 1, "explicit_padding": explicit}
    return [*steps, Op("DWCONV2D", (x, weight, *bias), op.outputs, parameters, op.origin)]
