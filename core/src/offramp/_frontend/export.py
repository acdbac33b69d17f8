"""Exports a module, with errors that say what to do."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from offramp._errors import OfframpError


def export(
    model: torch.nn.Module,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    if not isinstance(model, torch.nn.Module):
        raise OfframpError(
            f"the model must be an nn.Module or an ExportedProgram, not {type(model).__name__}"
        )
    if args is None and kwargs is None:
        raise OfframpError("a module needs example inputs: pass them as in lower(model, (x,))")
    if not isinstance(args, tuple | list | None):
        raise OfframpError(
            f"args must be a tuple of example inputs, not {type(args).__name__}: write (x,)"
        )
    # `ExportedProgram.module()` gives a module that cannot be put in eval mode, and needs none.
    if not isinstance(model, torch.fx.GraphModule) and any(m.training for m in model.modules()):
        warnings.warn(
            "the module is in training mode, so dropout and batch norm will behave as in "
            "training; call model.eval() first",
            stacklevel=4,
        )
    examples = pytree.tree_map(own_tensor, (tuple(args or ()), dict(kwargs or {})))
    try:
        return torch.export.export(model, *examples, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        cause = "\n".join(str(error).strip().splitlines()[:6])
        raise OfframpError(
            f"the model does not export ({type(error).__name__}): {cause}\n"
            "Change the model until torch.export.export accepts it with these inputs; a branch on "
            "a tensor's value needs torch.cond"
        ) from error


def own_tensor(leaf: Any) -> Any:
    """A tensor of its own: given one tensor twice, export would read both from one input."""
    if isinstance(leaf, np.ndarray):
        return torch.from_numpy(np.array(leaf, leaf.dtype.newbyteorder("="), order="C"))
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def positional_names(model: torch.nn.Module) -> tuple[str, ...] | None:
    """The parameters of `forward` that can be given by position, unless it takes `*args`."""
    parameters = inspect.signature(model.forward).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return None
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
