"""Turns calibration data, which are calls of the compiled function, into its graph's inputs."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch

from offramp._errors import OfframpError
from offramp._torch_internals import pytree
from offramp._torch_internals.dynamo import current_frame, is_fullgraph


def graph_inputs(calibration: object, examples: Sequence[Any]) -> list[dict[int, Any]]:
    """For each call, its tensors by their position in the graph that Dynamo is compiling now."""
    if not is_fullgraph():
        raise OfframpError(
            "calibration holds inputs of the whole model, so that must be one graph: pass "
            'fullgraph=True to torch.compile, or use a scheme such as "int8-dynamic"'
        )
    code, variables = current_frame()
    spec = inspect.getargs(code)
    names = [name for name in (*spec.args, spec.varargs, spec.varkw) if name in variables]
    leaves, _ = pytree.tree_flatten_with_path({name: variables[name] for name in names})
    found = {id(leaf): path for path, leaf in leaves if isinstance(leaf, torch.Tensor)}
    paths = {position: found[id(x)] for position, x in enumerate(examples) if id(x) in found}

    inputs = []
    for number, item in enumerate(calibration if isinstance(calibration, Iterable) else [None]):
        given = dict(pytree.tree_flatten_with_path(_bound(code, item))[0])
        if missing := [path for path in paths.values() if path not in given]:
            raise OfframpError(
                f"calibration item {number} lacks the argument {pytree.keystr(missing[0])}; give "
                "each by position or by keyword as in the call"
            )
        # A data loader may fill the same tensors again.
        own = {position: given[path] for position, path in paths.items()}
        inputs.append(pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), own))
    return inputs


def _bound(code: CodeType, item: object) -> dict[str | None, Any]:
    """The local variables that a call starts with."""
    if not isinstance(item, tuple | list | Mapping):
        raise OfframpError("calibration takes argument tuples, such as [(x1,), (x2,)]")
    args, kwargs = ((), item) if isinstance(item, Mapping) else (item, {})
    named, varargs, varkw = inspect.getargs(code)
    positional = [name for name in named[: code.co_argcount] if name != "self"]
    bound: dict[str | None, Any] = dict(zip(positional, args, strict=False))
    return {**bound, **kwargs, varargs: tuple(args[len(positional) :]), varkw: dict(kwargs)}
