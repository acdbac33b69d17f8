"""Converts nodes to op views, so that visitors need not parse ATen arguments."""

from offramp._compiler.importer.readers import elementwise, layers, movement, reduction  # noqa: F401
from offramp._compiler.importer.readers.table import READERS
from offramp._ir.graph import Node
from offramp._ir.values import SCALAR_DTYPES
from offramp._ir.views.base import View


def view_of(node: Node) -> View | None:
    """The view that means exactly what the node does, if there is one."""
    view = read(node)
    return view if isinstance(view, View) else None


def read(node: Node) -> View | str | None:
    """The node's view, or the reason why this call has none, or None if its op never has one."""
    reader = READERS.get(node.op) or READERS.get(node.op.rpartition(".")[0])
    results = node.results()
    if reader is None or not results:
        return None
    return why_untraceable(node) or reader(node, results[0])


def why_untraceable(node: Node) -> str:
    """Why an ATen call can have neither a view nor a decomposition, or the empty string."""
    if node.ordered:
        dropouts = [f"{k}={v}: " for k, v in node.args.items() if k.startswith("dropout")]
        return f"{''.join(dropouts)}it draws random numbers, which must come from PyTorch"
    if any(value.dtype in SCALAR_DTYPES for value in (*node.values(), *node.results())):
        return "it uses a Python number that is only known at run time"
    return ""
