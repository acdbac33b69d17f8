"""Rejects a visitor's target that no node can match, and suggests the right one."""

import difflib
import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from offramp._backends.torch.interpreter import WRAPPERS
from offramp._compiler.importer.calls import imported_as
from offramp._compiler.importer.mutation import out_of_place
from offramp._errors import PluginError
from offramp._ir.views import elementwise, layers, movement, quantized, reduction
from offramp._ir.views.base import Call, View, Window
from offramp._ir.views.chain import Chain
from offramp._plugin.discovery import Plugin
from offramp._torch_internals import OpOverload, OpOverloadPacket, schema_of
from offramp._torch_internals.dispatcher import has_kernel
from offramp._torch_internals.op_names import registered_ops
from offramp._warn import warn

# Every op of these is registered once torch is imported. Any other may be imported later.
_BUILT_IN = ("aten", "prims")
# Nodes that are not calls of an operator, such as "python.mul".
_NOT_OPERATORS = ("python.", "control.", "higher_order.")
# The only ones of those that a backend is asked to run.
_OFFERED = ("python.value", *WRAPPERS)
_BASES = (View, Window, layers.Pool, Call)
_FORM = 'an op\'s name has the form "namespace.op.overload"'


def check_visitor_targets(plugin: Plugin) -> None:
    """Raises `PluginError` for the mistakes in the targets of the backend and its extensions."""
    mistakes = []
    for package, targets in _alternatives(plugin):
        found = [(target, why) for target in targets if (why := _mistake(target))]
        # A visitor may list other spellings of its op, provided that one of them arrives.
        if not found and all(reasons := [_never_arrives(target) for target in targets]):
            found = list(zip(targets, reasons, strict=True))
        who = f"{package}: a visitor for {plugin.name} has the target"
        mistakes += [f"{who} {target!r}, {why}" for target, why in found]
        for target in () if found else targets:
            if close := [name for name in _similar_custom(target) if name not in plugin.visitors]:
                warn(f"{who} {target!r}, which is not registered{_suggest(close)}")
    if mistakes:
        raise PluginError("\n".join(dict.fromkeys(mistakes)))


def _alternatives(plugin: Plugin) -> list[tuple[str, list[Any]]]:
    """The targets of each visitor, and each step of a pattern alone, with their package."""
    groups: dict[tuple[str, int, int], list[Any]] = defaultdict(list)
    for target, visitors in plugin.visitors.items():
        for visitor, package in visitors:
            for position, step in enumerate(visitor.pattern or [target]):
                groups[package, id(visitor), position].append(step)
    return [(package, targets) for (package, *_), targets in groups.items()]


def _mistake(target: Any) -> str:
    if isinstance(target, str):
        return _mistake_in_name(target)
    if isinstance(target, OpOverload | OpOverloadPacket):
        return f"but an op is targeted by its name{_suggest(_spellings(str(target)))}"
    if target in _BASES:
        return 'which is a base class. Give an op view, or a name: target="mylib.swish.default"'
    if target is Chain:
        return "but no pattern. List its nodes: pattern=[ops.Linear, ops.Unary]"
    if isinstance(target, type) and issubclass(target, View):
        return ""
    name = getattr(target, "__name__", type(target).__name__)
    is_function = name.islower() and registered_ops(f"aten.{name}.")
    close = _spellings(name) if is_function else _close_views(name)
    return f"which is neither a class of offramp.sdk.ops nor an op's name{_suggest(close)}"


def _mistake_in_name(name: str) -> str:
    if _find(name) or name.startswith(_NOT_OPERATORS):
        return ""
    view = name.removeprefix("offramp.sdk.").removeprefix("ops.")
    if view in _views():
        return f"which is a string. Give the class itself: target=ops.{view}"
    parts = name.split(".")
    if len(parts) == 3 and all(map(str.isidentifier, parts)) and _may_be_imported_later(*parts):
        return ""
    close = (_close_views(view) if view[:1].isupper() else []) or _spellings(name)
    return f"which names no op of PyTorch {torch.__version__}{_suggest(close) or f'; {_FORM}'}"


def _may_be_imported_later(namespace: str, op: str, overload: str) -> bool:
    if namespace in _BUILT_IN:
        # The decomposition rules register Offramp's own ops.
        ours = "prims.offramp_"
        return f"{namespace}.{op}".startswith(ours) and not registered_ops(ours)
    if namespace in ("torch", "ops"):
        return False
    if not registered_ops(f"{namespace}."):
        close = difflib.get_close_matches(namespace.lower(), _BUILT_IN, cutoff=0.75)
        return not any(_find(f"{meant}.{op}.{overload}") for meant in close)
    overloads = [name.rpartition(".")[2] for name in registered_ops(f"{namespace}.{op}.")]
    return not difflib.get_close_matches(overload, overloads, cutoff=0.8)


def _similar_custom(target: Any) -> list[str]:
    """The registered ops that an unregistered custom op's name may be a typo for."""
    if not isinstance(target, str) or target.startswith(_NOT_OPERATORS) or _find(target):
        return []
    namespace, op, _ = target.split(".")
    known = registered_ops(f"{namespace}.")
    close = difflib.get_close_matches(op, {name.split(".")[1] for name in known}, 1, 0.8)
    return [name for name in known if name.split(".")[1] in close]


def _never_arrives(target: Any) -> str:
    """Why the importer never presents this op under its own name, if it does not."""
    if isinstance(target, str) and target.startswith(_NOT_OPERATORS) and target not in _OFFERED:
        return "but no backend is offered control flow, or arithmetic on Python numbers"
    op = _find(target) if isinstance(target, str) else None
    if op is None or op.namespace not in _BUILT_IN:
        return ""
    arrives_as = imported_as(op)
    if arrives_as is None:
        return "but that op changes no value, so the importer removes it. Delete the visitor"
    if arrives_as is not op:
        return f"but the importer rewrites that op{_suggest([str(arrives_as)])}"
    if not schema_of(op).is_mutable:
        return ""
    functional = out_of_place(op)
    packet = target.rpartition(".")[0].removesuffix("_")
    close = [str(functional)] if functional else _functional(registered_ops(f"{packet}."))
    return f"but in-place and out= ops arrive in their functional form{_suggest(close)}"


def _spellings(name: str) -> list[str]:
    """The full names that a wrong one probably stands for."""
    parts = name.strip().replace("::", ".").removeprefix("torch.").removeprefix("ops.").split(".")
    if parts[:2] == ["nn", "functional"]:
        parts = parts[2:]
    if len(parts) == 1 or (len(parts) == 2 and registered_ops(f"aten.{parts[0]}.")):
        parts.insert(0, "aten")
    if len(parts) < 2:
        return []
    namespace, op, *rest = parts
    if not registered_ops(f"{namespace}."):
        close = difflib.get_close_matches(namespace.lower(), _BUILT_IN, cutoff=0.75)
        if not close:
            return [f"{namespace}.{op}.{rest[0] if rest and rest[0] else 'default'}"]
        namespace = close[0]
    ops = {known.split(".")[1] for known in registered_ops(f"{namespace}.")}
    meant = [op] if op in ops else difflib.get_close_matches(op.lower(), ops, 1)
    overloads = [known for each in meant for known in registered_ops(f"{namespace}.{each}.")]
    same = [known for known in overloads if known.split(".")[2:] == rest]
    return same or _functional(overloads) or overloads


def _functional(names: Iterable[str]) -> list[str]:
    return [name for name in names if (op := _find(name)) and not schema_of(op).is_mutable]


def _find(name: str) -> Any:
    try:
        op = functools.reduce(getattr, name.split("."), torch.ops)
    except (AttributeError, RuntimeError):
        return None
    # TorchScript's builtins, such as "aten.add.default" on numbers, have no kernel.
    return op if isinstance(op, OpOverload) and str(op) == name and has_kernel(op) else None


def _views() -> list[str]:
    modules = (elementwise, layers, movement, quantized, reduction)
    classes = (item for module in modules for item in vars(module).values())
    views = (item for item in classes if isinstance(item, type) and issubclass(item, View))
    return [view.__name__ for view in views if view not in _BASES]


def _close_views(name: str) -> list[str]:
    return [f"ops.{view}" for view in difflib.get_close_matches(name, _views(), 1)]


def _suggest(names: Sequence[str]) -> str:
    shown = [name if name.startswith("ops.") else f'"{name}"' for name in names[:6]]
    return f"; did you mean {' or '.join(shown)}?" if shown else ""
