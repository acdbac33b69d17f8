"""Selects nodes by op or by module, for `exclude_ops`, `exclude_modules` and the like."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from offramp._errors import OfframpError, Refused
from offramp._ir.graph import Node
from offramp._torch_internals import OpOverload, OpOverloadPacket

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


def _class_names(kind: type) -> set[str]:
    own = {f"{kind.__module__}.{kind.__qualname__}"}
    return own.union(*map(_class_names, type.__subclasses__(kind)))


class ModuleSelector:
    """Selects the nodes inside some modules, which are given by path, glob, class or object.

    `argument` is the option that they were given for.
    """

    def __init__(self, argument: str, modules: Any, model: object) -> None:
        if isinstance(modules, Mapping):
            raise OfframpError(
                f"{argument} takes a list of modules, not a dict. To send a module to a backend, "
                'write place={"encoder": "NAME"}'
            )
        self.argument = argument
        # The paths of each key. A module that is used twice has several, and export may name one.
        self._keys: list[list[str]] = []
        # Each class, with its own name and those of the classes that derive from it.
        self._classes: dict[type, set[str]] = {}
        named = (
            list(model.named_modules(remove_duplicate=False))
            if isinstance(model, torch.nn.Module)
            else []
        )
        for module in _as_list(modules):
            if isinstance(module, str):
                self._keys.append([module])
            elif isinstance(module, type):
                self._classes[module] = _class_names(module)
            elif paths := [path for path, m in named if m is module]:
                self._keys.append(paths)
            else:
                raise OfframpError(
                    f'{argument} takes paths such as "encoder.layer.0", classes, or '
                    f"submodules of the model, not this {type(module).__name__}"
                )
        self._paths = [path for paths in self._keys for path in paths]
        # A traced graph, such as one from `torch.compile`, may hold only a part of the model.
        self._known = [] if isinstance(model, torch.fx.GraphModule) else [p for p, _ in named]

    def __call__(self, node: Node) -> bool:
        by_class = any(self._is_inside(kind, node) for kind in self._classes)
        return by_class or any(_matches_module(path, node.origin.module) for path in self._paths)

    def _is_inside(self, kind: type, node: Node) -> bool:
        return not self._classes[kind].isdisjoint(node.origin.classes)

    def unmatched(self, nodes: Sequence[Node]) -> list[str]:
        """A message for each key that selects no node. Raises if a path names no module either."""
        paths = [
            own[0]
            for own in self._keys
            if not any(_matches_module(path, node.origin.module) for path in own for node in nodes)
        ]
        for path in paths if self._known else ():
            if not any(_matches_module(path, module) for module in self._known):
                raise OfframpError(
                    f"{self.argument}: {path!r} matches no node, and none of model.named_modules()"
                )
        kinds = [k for k in self._classes if not any(self._is_inside(k, node) for node in nodes)]
        return [_no_match(self.argument, key) for key in (*paths, *kinds)]


class Exclusions:
    """`exclude_ops` go by name, with or without the overload."""

    def __init__(self, ops: Iterable[Any], modules: Iterable[Any], model: object) -> None:
        self._ops = [_op_name(op) for op in _as_list(ops)]
        self._modules = ModuleSelector("exclude_modules", modules, model)

    def __call__(self, node: Node) -> Refused | None:
        """Why the node must run in PyTorch, if it must."""
        if any(_matches_op(name, node) for name in self._ops):
            return Refused("excluded by exclude_ops", kind="excluded")
        if self._modules(node):
            return Refused("excluded by exclude_modules", kind="excluded")
        return None

    def unmatched(self, nodes: Sequence[Node]) -> list[str]:
        ops = [op for op in self._ops if not any(_matches_op(op, node) for node in nodes)]
        return [*(_no_match("exclude_ops", op) for op in ops), *self._modules.unmatched(nodes)]


def _no_match(argument: str, key: object) -> str:
    return f"{argument}: {key!r} matches no node; the plan has each op and module"


def _matches_op(name: str, node: Node) -> bool:
    """Nodes that quantization added have an empty `origin.op`, and never match."""
    ops = (node.op, node.origin.op) if node.origin.op else ()
    return any(f"{op}.".startswith(f"{name}.") for op in ops)


def _matches_module(path: str, module: str) -> bool:
    return (
        not path
        or fnmatch.fnmatchcase(f"{module}.", f"{path}.*")
        or f"{module}.".startswith(f"{path}.")
    )
