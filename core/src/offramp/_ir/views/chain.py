"""The view of several nodes that a visitor claims together."""

from __future__ import annotations

from typing import Any, Self

from offramp._ir.values import Value
from offramp._ir.views.base import Call, View


class Chain(View):
    """The nodes that match a visitor's `pattern`.

    Each reads a result of the one before it. Only the last one's results are read outside the
    chain, so the visitor must write those, and may write the others. A field that it leaves unread
    in any of the nodes refuses the whole chain.

    Attributes:
        nodes: One for each entry of the pattern: an op view, or a `Call` for an op name.
    """

    nodes: tuple[Any, ...]

    def _pattern(self) -> tuple[type[View] | str, ...]:
        nodes = self.__dict__["nodes"]
        return tuple(node.op if isinstance(node, Call) else type(node) for node in nodes)

    def _replace(self, **changes: Any) -> Self:
        nodes = changes.get("nodes", self.__dict__["nodes"])
        return type(self)(nodes=tuple(node._replace() for node in nodes))

    def _unread(self) -> dict[str, Any]:
        return {k: v for node in self.__dict__["nodes"] for k, v in node._unread().items()}

    def _operands(self) -> list[Value]:
        nodes = self.__dict__["nodes"]
        written = {value for node in nodes for value in node._results()}
        return [value for node in nodes for value in node._operands() if value not in written]

    def _results(self) -> list[Value]:
        last: View = self.__dict__["nodes"][-1]
        return last._results()
