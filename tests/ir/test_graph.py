"""The graph's index of producers and users, and its rewriter."""

from offramp._ir.graph import Graph, Node, Origin
from offramp._ir.values import Value


def node(name, *operands):
    return Node(name, {"operands": operands}, (Value("float32", (2,)),), Origin(name))


def chain(*names):
    x, nodes = Value("float32", (2,)), []
    for name in names:
        nodes.append(node(name, nodes[-1].outputs[0] if nodes else x))
    return Graph([x], nodes, nodes[-1].results())


def fuse_pairs(graph, last):
    first = graph.producers.get(last.operands()[0])
    if first and graph.only_user(first.outputs[0]) and last.op != "keep" != first.op:
        return [Node(first.op + last.op, first.args, last.outputs, last.origin)]
    return None


def test_a_rewrite_sees_earlier_ones_and_lists_what_it_absorbs():
    graph = chain("a", "b", "c", "keep")
    graph.rewrite(fuse_pairs)
    fused, kept = graph.nodes
    assert (fused.op, {origin.name for origin in fused.absorbed}) == ("abc", {"a", "b"})
    assert graph.users[graph.inputs[0]] == [fused]
    assert graph.producers == {fused.outputs[0]: fused, kept.outputs[0]: kept}


def test_an_output_has_the_caller_among_its_users():
    graph = chain("a", "b")
    graph.outputs += graph.nodes[0].results()
    graph.rewrite(fuse_pairs)
    assert [each.op for each in graph.nodes] == ["a", "b"]
    assert graph.users[graph.outputs[1]] == [graph.nodes[1], None]
