"""Casts from and to bfloat16, which NumPy holds as bits. They go by way of float32."""

from offramp.sdk import Builder, ops, register_node_visitor


@register_node_visitor
def cast(node: ops.Cast, graph: Builder) -> None:
    x, result = node.input, node.output
    if "bfloat16" not in (x.dtype, result.dtype):
        graph.refuse("neither side is bfloat16")
    is_last = result.dtype == "float32"
    wide = x if x.dtype == "float32" else result if is_last else graph.value(x.shape, "float32")
    if x.dtype == "bfloat16":
        graph.add("unary", [x], [wide], function="from_bfloat16")
    elif wide is not x:
        graph.add("cast", [x], [wide])
    if result.dtype == "bfloat16":
        graph.add("unary", [wide], [result], function="to_bfloat16")
    elif not is_last:
        graph.add("cast", [wide], [result])
