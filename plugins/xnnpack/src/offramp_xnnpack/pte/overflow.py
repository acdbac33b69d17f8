"""Makes an fp16 overflow visible in a `.pte`, whose runtime can neither raise nor run a call again.

A ReLU or a sigmoid would turn the infinity into a plausible number. So the values that may overflow
are averaged, and unless that is finite, every result of the partition becomes NaN.
"""

from dataclasses import replace

from offramp.sdk import Op, Subgraph, Value
from offramp_xnnpack.rewrites.fp16 import take_checks
from offramp_xnnpack.rewrites.writer import Writer


def nan_on_overflow(graph: Subgraph) -> Subgraph:
    """For a graph from `to_fp16`, whose outputs are all float32."""
    graph, checks = take_checks(graph)
    if not checks.overflow:
        return graph
    unchecked = {output: Value("float32", output.shape) for output in graph.outputs}
    ops: list[Op] = []
    total: list[Value] = []
    for op in graph.ops:
        inputs, outputs = (
            tuple(unchecked.get(v, v) for v in side) for side in (op.inputs, op.outputs)
        )
        ops.append(replace(op, inputs=inputs, outputs=outputs))
        if op.outputs[0] in checks.overflow:
            writer = Writer(op)
            mean = _mean(writer, outputs[0])
            total = [writer.emit("add", [*total, mean]) if total else mean]
            ops += writer.ops
    writer = Writer(graph.ops[-1])
    zero = writer.emit("multiply", [*total, writer.number(0)])
    one = writer.reshape(writer.emit("add", [zero, writer.number(1)]), (1,))
    ops += writer.ops
    for output, x in unchecked.items():
        product = output if output.rank else Value("float32", (1,))
        ops.append(Op("multiply", (x, one), (product,), {}, writer.op.origin))
        if not output.rank:
            ops.append(Op("static_reshape", (product,), (output,), {"shape": ()}, writer.op.origin))
    return replace(graph, ops=tuple(ops))


def _mean(writer: Writer, x: Value) -> Value:
    """Of all elements, in float32. XNNPACK's fp16 mean accumulates in float32."""

    def emit(name: str, x: Value, result: Value, **attributes: object) -> Value:
        writer.ops.append(Op(name, (x,), (result,), attributes, writer.op.origin))
        return result

    def pooled(x: Value) -> Value:
        shape = *x.shape[:-3], 1, 1, x.shape[-1]
        return emit("global_average_pooling_2d", x, Value(x.dtype, shape))

    if x.rank >= 3:  # The reshape is a copy, so shrink the tensor first.
        x = pooled(x)
    column = Value(x.dtype, (1, x.numel, 1, 1))
    x = pooled(emit("static_reshape", x, column, shape=column.shape))
    return x if x.dtype == "float32" else emit("convert", x, Value("float32", x.shape))
