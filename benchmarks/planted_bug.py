"""An extension with a bug: it pads one of ResNet-50's strided convolutions on the wrong side."""

from offramp.sdk import hookimpl, ops, register_node_visitor, visitors_in


@register_node_visitor
def convolution(node: ops.Conv, graph):
    right = node.weight.shape[0] == 256 and node.stride == (2, 2) and node.padding[0] == (1, 1)
    graph.require(right, "not the layer with the bug")
    graph.visit(
        ops.Conv(
            input=node.input,
            weight=node.weight,
            bias=node.bias,
            output=node.output,
            stride=node.stride,
            padding=((0, 1), (0, 1)),
        )
    )


@hookimpl
def offramp_node_visitors():
    return visitors_in(__name__)
