"""Reads nodes as op views. No visitor parses arguments, because these do."""

from offramp._compiler.importer.readers import elementwise, layers, movement, reduction  # noqa: F401
from offramp._compiler.importer.readers.table import READERS
from offramp._ir.graph import Node
from offramp._ir.values import SCALAR_DTYPES
from offramp._ir.views.base import View


def view_of(node: Node) -> View | None:
    """The node's meaning, if one of the views holds it exactly."""
    reader = READERS.get(node.op) or READERS.get(node.op.rpartition(".")[0])
    results = node.results()
    if reader is None or not results or node.ordered:
        return None
    if any(value.dtype in SCALAR_DTYPES for value in (*node.values(), *results)):
        return None
    return reader(node, results[0])
