"""Node visitors, and how a plugin collects its own."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, get_args, get_type_hints, overload

from offramp._errors import PluginError

if TYPE_CHECKING:
    from offramp._ir.views.base import View
    from offramp._plugin.builder import Builder

VisitorTarget: TypeAlias = "type[View] | str"
_T = TypeVar("_T", bound=Callable[..., Any])


class NodeVisitor:
    """Expresses one kind of node in a vendor's operations, or refuses it.

    Attributes:
        target: One or several op views, or op names such as "mylib.swish.default".
        channels_last: Receive the view's `input` and `output` as (N, *spatial, C). The core adds
            the permutes, through the backend's own `Permute` visitor, and cancels those it can.
        quantized: Receive only the views in which some value has a `quantization`; others receive
            none of those. Any operand or result may be integer or float, but a bias is float.
            Refuse the mixes that the engine lacks: the node is then offered in float.
        pattern: In place of a target: two or more op views or op names, for nodes that each read a
            result of the one before. The visitor gets them as a `Chain`, and takes all or none.

    A visitor may run more than once for a node, and must change nothing outside its builder.
    Visitors with one target are tried in order until one accepts.
    """

    target: VisitorTarget | tuple[VisitorTarget, ...] = ()
    channels_last: bool = False
    quantized: bool = False
    pattern: Sequence[VisitorTarget] = ()

    def define_node(self, node: Any, graph: Builder) -> None:
        """Refuse through `graph.require`, or add operations that write all the node's results."""
        raise NotImplementedError


class _FunctionVisitor(NodeVisitor):
    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def define_node(self, node: Any, graph: Builder) -> None:
        self.function(node, graph)


@overload
def register_node_visitor(visitor: _T, /) -> _T: ...
@overload
def register_node_visitor(
    *,
    target: VisitorTarget | tuple[VisitorTarget, ...] = (),
    channels_last: bool = False,
    quantized: bool = False,
    pattern: Sequence[VisitorTarget] = (),
) -> Callable[[_T], _T]: ...
def register_node_visitor(
    visitor: Any = None,
    /,
    *,
    target: VisitorTarget | tuple[VisitorTarget, ...] = (),
    channels_last: bool = False,
    quantized: bool = False,
    pattern: Sequence[VisitorTarget] = (),
) -> Any:
    """Mark a `NodeVisitor` class, or a function `(node, graph)`, for `visitors_in` to find.

    A function's target defaults to the annotation of its first parameter, which may be a union.
    Mark a function twice, once with `quantized=True`, if it serves floats and integers.
    """

    def mark(marked: Any) -> Any:
        made: NodeVisitor = marked() if isinstance(marked, type) else _FunctionVisitor(marked)
        made.channels_last = channels_last or made.channels_last
        made.quantized = quantized or made.quantized
        made.target, made.pattern = target or made.target, pattern or made.pattern
        if made.pattern:
            made.target = pattern_target(made, marked.__qualname__)
        made.target = made.target or _annotated_target(marked)
        marked._offramp_visitors = [*vars(marked).get("_offramp_visitors", ()), made]
        return marked

    return mark if visitor is None else mark(visitor)


def pattern_target(visitor: NodeVisitor, name: str) -> type[View]:
    """The target of a visitor that has a pattern. Raises `PluginError` for a malformed one."""
    from offramp._ir.views.base import Call, View
    from offramp._ir.views.chain import Chain
    from offramp._ir.views.layers import Rotary

    def is_one_node(step: object) -> bool:
        is_view = isinstance(step, type) and issubclass(step, View)
        return isinstance(step, str) or (is_view and step not in (View, Call, Chain, Rotary))

    steps = visitor.pattern
    if not isinstance(steps, list | tuple) or len(steps) < 2 or not all(map(is_one_node, steps)):
        raise PluginError(
            f"the pattern of visitor {name} must list two or more op views or op names, each for "
            f"one node, such as [ops.Linear, ops.Unary]; it is {steps!r}"
        )
    if visitor.target not in ((), Chain) or visitor.channels_last:
        raise PluginError(f"visitor {name} has a pattern, so it cannot set target or channels_last")
    return Chain


def _annotated_target(function: Any) -> tuple[VisitorTarget, ...]:
    from offramp._ir.views.base import View
    from offramp._ir.views.chain import Chain

    hint = next(iter(get_type_hints(function).values()), None)
    views: tuple[Any, ...] = get_args(hint) or (hint,)
    if not all(isinstance(view, type) and issubclass(view, View) for view in views):
        raise PluginError(
            f"visitor {function.__qualname__} has no target: set `target`, or annotate its first "
            "parameter with an op view"
        )
    if Chain in views:
        raise PluginError(f"visitor {function.__qualname__} takes a Chain, so it needs a `pattern`")
    return views


def visitors_in(module: str) -> list[NodeVisitor]:
    """The visitors marked in the named module and, for a package, its submodules, in order."""
    loaded = importlib.import_module(module)
    found = [
        visitor
        for item in vars(loaded).values()
        for visitor in getattr(item, "__dict__", {}).get("_offramp_visitors", ())
        if item.__module__ == module
    ]
    for child in pkgutil.iter_modules(getattr(loaded, "__path__", ()), f"{module}."):
        found += visitors_in(child.name)
    return found
