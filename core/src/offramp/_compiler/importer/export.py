"""Exports a module, with errors that say what to do."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram, ShapesCollection

from offramp._compiler.importer.state.tracing import export_with_state
from offramp._compiler.importer.trees import hide_enums
from offramp._compiler.importer.weights import require_dense
from offramp._errors import OfframpError
from offramp._torch_internals import pytree
from offramp._torch_internals.importing import DATA_DEPENDENT_ERRORS
from offramp._warn import warn

_MAX_LINES = 12


def export(
    model: torch.nn.Module,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    _check_request(model, args, kwargs)
    if isinstance(dynamic_shapes, bool | str):
        raise OfframpError(
            f"dynamic_shapes={dynamic_shapes!r} does not say which sizes vary. Give a dict of axes "
            'for each input, as in dynamic_shapes=({0: torch.export.Dim("batch")},)'
        )
    # `ExportedProgram.module()` gives a module that cannot be put in eval mode, and needs none.
    if not isinstance(model, torch.fx.GraphModule) and any(m.training for m in model.modules()):
        warn(
            "the module is in training mode, so dropout and batch norm will behave as in "
            "training; call model.eval() first"
        )
    given = tuple(args or ()), dict(kwargs or {})
    examples = hide_enums(pytree.tree_map(own_tensor, given))
    try:
        if isinstance(dynamic_shapes, ShapesCollection):
            # It knows tensors by identity, and the examples are copies.
            dynamic_shapes = dynamic_shapes.dynamic_shapes(model, *given)
        # Under the caller's autocast, export would record its dtypes but not its casts.
        with torch.autocast("cpu", enabled=False), warnings.catch_warnings():
            # `export_with_state` finds out whether such an assignment matters.
            warnings.filterwarnings("ignore", r"The tensor attributes? .* assigned during export")
            return export_with_state(
                model, lambda: torch.export.export(model, *examples, dynamic_shapes=dynamic_shapes)
            )
    except OfframpError:
        raise
    except Exception as error:
        raise OfframpError(_explanation(error, dynamic_shapes is not None)) from error


def require_no_lost_data(exported: ExportedProgram) -> None:
    """Refuse a user's own export if it dropped an assignment to `.data`."""
    # This is all that `tensor.data = ...` leaves in the graph.
    trace = torch.ops.aten._has_compatible_shallow_copy_type.default
    for node in exported.graph.find_nodes(op="call_function", target=trace):
        if node.args[0] is not node.args[1]:
            raise OfframpError(
                f"the model assigns to the .data of {node.args[0].name!r}, and torch.export "
                "dropped that. Lower the module itself, or write to the tensor with copy_()"
            )


def _check_request(model: object, args: object, kwargs: object) -> None:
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
    if not isinstance(kwargs, Mapping | None):
        raise OfframpError(f"kwargs must be a dict of example inputs, not {type(kwargs).__name__}")


def own_tensor(leaf: Any) -> Any:
    """A copy of an example input. Export would merge two inputs that are the same tensor."""
    if isinstance(leaf, np.ndarray):
        try:
            return torch.from_numpy(np.array(leaf, leaf.dtype.newbyteorder("="), order="C"))
        except TypeError:
            raise OfframpError(
                f"an example input has the dtype {leaf.dtype}, which PyTorch lacks; convert it"
            ) from None
    if not isinstance(leaf, torch.Tensor):
        return leaf
    require_dense(leaf, "an example input")
    return leaf.detach().clone()


def _explanation(error: Exception, dynamic: bool) -> str:
    cause = "\n".join(str(error).strip().splitlines()[:_MAX_LINES])
    advice = "Change the model until torch.export.export accepts it with these inputs"
    if "transformers.cache_utils." in str(error):
        advice = (
            "The model takes or returns a transformers cache. Lower it with "
            "offramp.transformers.lower(model), or pass use_cache=False"
        )
    elif isinstance(error, DATA_DEPENDENT_ERRORS):
        advice += "; a branch on a tensor's value needs torch.cond"
    elif dynamic:
        advice += (
            ". Change dynamic_shapes to fit the inputs and the sizes that the model allows; "
            "a dynamic size must be at least 2 in the example inputs"
        )
    return f"the model does not export ({type(error).__name__}): {cause}\n{advice}"


def positional_names(model: torch.nn.Module) -> tuple[str, ...] | None:
    """The parameters of `forward` that can be given by position, unless it takes `*args`."""
    parameters = inspect.signature(model.forward).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return None
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
