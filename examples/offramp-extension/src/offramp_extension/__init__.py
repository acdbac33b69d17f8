"""Three more visitors for the XNNPACK backend.

That plugin's own operations are private, so these build on its visitors, through `graph.visit`.
"""

from offramp.sdk import (
    Builder,
    Chain,
    NodeVisitor,
    Value,
    hookimpl,
    ops,
    register_node_visitor,
    visitors_in,
)


def multiply(graph: Builder, left: Value, right: Value, output: Value | None = None) -> Value:
    """`left * right`, in `output` or in a new value of the shape of `left`."""
    output = output or graph.value(left.shape)
    graph.visit(ops.Binary(function="mul", left=left, right=right, output=output))
    return output


@register_node_visitor(target="mylib.swish.default")
def swish(node: ops.Call, graph: Builder) -> None:
    """The custom op `x * sigmoid(beta * x)`, which would otherwise run in PyTorch."""
    x, beta = node["x"], node["beta"]
    graph.require(x.dtype == "float32", f"dtype={x.dtype}: only float32")
    graph.require(isinstance(beta, int | float), "beta is computed at run time: only a fixed one")
    scaled, gate = multiply(graph, x, graph.constant(beta)), graph.value(x.shape)
    graph.visit(ops.Unary(function="sigmoid", input=scaled, output=gate))
    multiply(graph, x, gate, node.output)


@register_node_visitor
def whole_power(node: ops.Binary, graph: Builder) -> None:
    """`x ** 5` to `x ** 16` by repeated squaring, where the backend uses its scalar `pow` kernel.

    A node that this refuses goes to the backend's own visitors. The error grows with the exponent,
    to about 1e-6 of the result at 16.
    """
    graph.require(node.function == "pow", f"function={node.function!r}: only pow")
    graph.require(node.left.dtype == "float32", f"dtype={node.left.dtype}: only float32")
    graph.require(node.right.is_constant and node.right.rank == 0, "the exponent must be a number")
    exponent = float(node.right.data)
    graph.require(exponent in range(5, 17), f"exponent={exponent}: only whole numbers from 5 to 16")
    power(graph, node.left, int(exponent), node.output)


def power(graph: Builder, x: Value, exponent: int, output: Value | None = None) -> Value:
    if exponent == 1:
        return x
    if exponent % 2:
        return multiply(graph, power(graph, x, exponent - 1), x, output)
    root = power(graph, x, exponent // 2)
    return multiply(graph, root, root, output)


@register_node_visitor(pattern=[ops.Unary, ops.Unary])
def inverse_root(chain: Chain, graph: Builder) -> None:
    """`1 / x.sqrt()` in one pass over the data, where the backend makes two."""
    root, inverse = chain.nodes
    functions = root.function, inverse.function
    graph.require(functions == ("sqrt", "reciprocal"), "only a reciprocal after a square root")
    graph.visit(ops.Unary(function="rsqrt", input=root.input, output=inverse.output))


@hookimpl
def offramp_node_visitors() -> list[NodeVisitor]:
    return visitors_in(__name__)
