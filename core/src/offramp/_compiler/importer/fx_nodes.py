"""Queries on the nodes of an exported fx graph."""

import operator
from typing import Any

from torch import fx

from offramp._backends.torch.interpreter import flatten
from offramp._compiler.importer.calls import CHECKS, bind
from offramp._torch_internals import OpOverload, schema_of
from offramp._torch_internals.importing import storage_of


def op_name(node: fx.Node) -> str:
    """A name such as "aten::add", or "" if the node calls no operator."""
    return schema_of(node.target).name if isinstance(node.target, OpOverload) else ""


def arguments_of(node: fx.Node) -> dict[str, Any]:
    return bind(node.target, node.args, node.kwargs)


def attribute_of(node: fx.Node, root: Any = None) -> Any:
    """What a `get_attr` node reads. A graph that is being traced needs its tracer's `root`."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module if root is None else root)


def graph_modules(module: fx.GraphModule) -> list[fx.GraphModule]:
    return [inner for inner in module.modules() if isinstance(inner, fx.GraphModule)]


def all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    """The module's nodes, and those of its branches and loop bodies."""
    return [node for inner in graph_modules(module) for node in inner.graph.nodes]


def reads_data(node: fx.Node) -> bool:
    return op_name(node) not in CHECKS and op_name(node) != "aten::sym_size"


def returns_alias(node: fx.Node) -> bool:
    """Whether the op's schema says that a result may be a view of an operand."""
    return bool(op_name(node)) and any(r.alias_info for r in schema_of(node.target).returns)


def written_by(node: fx.Node) -> list[fx.Node]:
    """The operands that the node changes in place."""
    written: list[fx.Node] = []
    if op_name(node) and schema_of(node.target).is_mutable:
        for argument in schema_of(node.target).arguments:
            if argument.alias_info and argument.alias_info.is_write:
                fx.map_arg(arguments_of(node)[argument.name], written.append)
    return written


def storages(node: fx.Node) -> set[int | None]:
    return set(map(storage_of, flatten(node.meta.get("val")))) - {None}
