"""Makes a lost NaN or infinity visible in a `.pte`, whose delegate can neither raise nor rerun.

A ReLU or a sigmoid would turn an fp16 overflow into a plausible number, and quantizing does that to
NaN. So those values are averaged, and unless that is finite, every float result becomes NaN.
"""

from dataclasses import replace

from offramp.sdk import Op, Subgraph, Value
from offramp_xnnpack.rewrites.fp16 import take_checks
from offramp_xnnpack.rewrites.writer import Writer
from offramp_xnnpack.runtime.hazards import quantizes_input


def nan_on_overflow(graph: Subgraph, fp16: bool) -> Subgraph:
    """With `fp16`, the graph is one from `to_fp16`."""
    watched = {op.inputs[0] for op in graph.ops if quantizes_input(op)}
    if fp16:
        graph, checks = take_checks(graph)
        watched.update(checks.overflow)
    unchecked = {v: Value("float32", v.shape) for v in graph.outputs if v.dtype == "float32"}
    if not watched or not unchecked:
        return graph
    ops: list[Op] = []
    total: list[Value] = []
    for op in graph.ops:
        inputs, outputs = (
            tuple(unchecked.get(v, v) for v in side) for side in (op.inputs, op.outputs)
        )
        ops.append(replace(op, inputs=inputs, outputs=outputs))
        for value in filter(watched.__contains__, (*op.inputs, *op.outputs)):
            watched.remove(value)
            writer = Writer(op)
            mean = _mean(writer, unchecked.get(value, value))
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
