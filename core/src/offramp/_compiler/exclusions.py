"""The user's `exclude_ops` and `exclude_modules`."""

import fnmatch
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch

from offramp._errors import OfframpError, Refused
from offramp._ir.graph import Graph, Node
from offramp._torch_internals import OpOverload, OpOverloadPacket
from offramp._warn import warn

Excluded: TypeAlias = Callable[[Node], Refused | None]
"""Says why a node must run in PyTorch, if it must."""


def nothing_excluded(node: Node) -> None:
    return None


def _as_list(given: Any) -> list[Any]:
    alone = isinstance(given, str | torch.nn.Module | OpOverloadPacket)
    return list(given) if isinstance(given, Iterable) and not alone else [given]


def _op_name(op: Any) -> str:
    if not isinstance(op, str | OpOverload | OpOverloadPacket):
        raise OfframpError(
            f'exclude_ops takes names such as "aten.relu", or torch.ops entries, not {op!r}'
        )
    name = str(op).replace("::", ".").removeprefix("torch.ops.")
    return name if "." in name else f"aten.{name}"


class Exclusions:
    """Ops go by name, with or without the overload. Modules go by path, glob, class or object."""

    def __init__(self, ops: Iterable[Any], modules: Iterable[Any], model: object) -> None:
        self._ops = [_op_name(op) for op in _as_list(ops)]
        self._paths: list[str] = []
        # Each class, and the names of those in the model that are it or derive from it.
        self._classes: dict[type, set[str]] = {}
        named = (
            list(model.named_modules(remove_duplicate=False))
            if isinstance(model, torch.nn.Module)
            else []
        )
        for module in _as_list(modules):
            if isinstance(module, str):
                self._paths.append(module)
            elif isinstance(module, type):
                kinds = {module, *(type(m) for _, m in named if isinstance(m, module))}
                self._classes[module] = {f"{k.__module__}.{k.__qualname__}" for k in kinds}
            elif paths := [path for path, m in named if m is module]:
                self._paths += paths
            else:
                raise OfframpError(
                    'exclude_modules takes paths such as "encoder.layer.0", classes, or '
                    f"submodules of the model, not this {type(module).__name__}"
                )

    def __call__(self, node: Node) -> Refused | None:
        """Why the node must run in PyTorch, if it must."""
        if any(_matches_op(name, node) for name in self._ops):
            return Refused("excluded by exclude_ops", kind="excluded")
        by_class = any(self._is_inside(kind, node) for kind in self._classes)
        if by_class or any(_matches_module(path, node) for path in self._paths):
            return Refused("excluded by exclude_modules", kind="excluded")
        return None

    def _is_inside(self, kind: type, node: Node) -> bool:
        return not self._classes[kind].isdisjoint(node.origin.classes)

    def warn_of_unused(self, graph: Graph) -> None:
        def check(argument: str, given: Iterable[Any], names: Callable[[Any, Node], bool]) -> None:
            for name in given:
                if not any(names(name, node) for node in graph.walk()):
                    warn(f"{argument}: {name!r} matches no node; the plan has each op and module")

        check("exclude_ops", self._ops, _matches_op)
        check("exclude_modules", self._paths, _matches_module)
        check("exclude_modules", self._classes, self._is_inside)


def _matches_op(name: str, node: Node) -> bool:
    return any(f"{op}.".startswith(f"{name}.") for op in (node.op, node.origin.op))


def _matches_module(path: str, node: Node) -> bool:
    module = node.origin.module
    return (
        not path
        or fnmatch.fnmatchcase(f"{module}.", f"{path}.*")
        or f"{module}.".startswith(f"{path}.")
    )
