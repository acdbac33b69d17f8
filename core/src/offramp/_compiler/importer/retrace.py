"""Functionalizes a program and unwraps its tensor subclasses, with `run_decompositions`.

It also works around the faults of that.
"""

import copy
import dataclasses
import warnings
from collections.abc import Container
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from offramp._compiler.importer.calls import aten, is_identity
from offramp._compiler.importer.final_writes import with_final_writes_as_outputs
from offramp._compiler.importer.fx_nodes import (
    all_nodes,
    arguments_of,
    graph_modules,
    op_name,
    returns_alias,
    storages,
)
from offramp._compiler.importer.mutation import is_composite, needs_retracing, updates_statistics
from offramp._errors import OfframpError
from offramp._torch_internals import schema_of
from offramp._torch_internals.importing import (
    composite_kernel,
    in_pieces,
    is_wrapper,
    replace_in_program,
)

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
# These often give views. A program that was loaded from a file has no other way to tell.
_MAY_GIVE_VIEWS = ("aten::einsum", "aten::type_as", "aten::broadcast_tensors", "aten::meshgrid")


def without_mutation(exported: ExportedProgram) -> ExportedProgram:
    """A program whose in-place ops, if any are left, can each be swapped for `out_of_place`.

    Each weight of a wrapper subclass is replaced by its inner tensors, and the ops on those.
    """
    nodes, wrappers = all_nodes(exported.graph_module), _wrapper_weights(exported)
    if not wrappers and not any(map(needs_retracing, nodes)):
        return exported
    if not wrappers and (rewritten := with_final_writes_as_outputs(exported)):
        return rewritten
    # Retracing trusts the schema of each op that it keeps whole, so these run their C++ kernels.
    decompositions: Any = {n.target: composite_kernel(n.target) for n in nodes if _hides_effects(n)}
    prepared = _constants_as_buffers(exported)
    if wrappers or any(_is_noop_dropout(node) or _scalar_in(node) is not None for node in nodes):
        module = _retraceable(exported.graph_module, {node.name for node in wrappers})
        prepared = replace_in_program(prepared, graph_module=module)
    try:
        with torch.autocast("cpu", enabled=False), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            retraced: ExportedProgram = prepared.run_decompositions(decompositions)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if any(getattr(node.target, "__name__", "") == "_unwrap_for_grad" for node in nodes):
            raise OfframpError(
                "PyTorch cannot export the derivative that the model takes with torch.func "
                f"({cause}). Write the derivative out"
            ) from error
        if wrappers:
            kinds = ", ".join(sorted({type(tensor).__name__ for tensor in wrappers.values()}))
            raise OfframpError(
                f"PyTorch cannot trace through the model's tensor subclasses, {kinds} ({cause}). "
                "Replace those weights with plain tensors"
            ) from error
        raise OfframpError(
            f"PyTorch cannot rewrite the model's in-place operations ({cause}). Use their "
            "out-of-place forms, and write to no buffer or input that shares memory with another"
        ) from error
    return retraced


def _wrapper_weights(exported: ExportedProgram) -> dict[fx.Node, Any]:
    """The weights of a wrapper subclass that the graph reads, by placeholder."""
    tensors = {**exported.constants, **exported.state_dict}
    placeholders = exported.graph.find_nodes(op="placeholder")
    return {
        node: tensors[spec.target]
        for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True)
        if spec.target and node.users and is_wrapper(tensors.get(spec.target))
    }


def _hides_effects(node: fx.Node) -> bool:
    """Whether a composite op gives a view, or writes, and its schema says neither."""
    op, name = node.target, op_name(node)
    if not name.startswith("aten::") or "dropout" in name or not is_composite(op):
        return False
    if schema_of(op).is_mutable or returns_alias(node):
        return False
    return (
        name in _MAY_GIVE_VIEWS
        or updates_statistics(op, arguments_of(node))
        or any(storages(node) & storages(operand) for operand in node.all_input_nodes)
    )


def _constants_as_buffers(exported: ExportedProgram) -> ExportedProgram:
    """Only buffers may be written to, and no two of them may share memory.

    A tensor that the model reaches through a plain attribute is exported as a constant, even if
    it is also a buffer, as in transformers' caches. A module that is used twice has its buffers
    under two names. Either way, export reads one placeholder and leaves the other unused.
    """
    state_dict, constants = dict(exported.state_dict), dict(exported.constants)
    placeholders = exported.graph.find_nodes(op="placeholder")
    specs: list[InputSpec] = []
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.CONSTANT_TENSOR:
            spec = dataclasses.replace(spec, kind=InputKind.BUFFER, persistent=False)
        if spec.kind is InputKind.BUFFER and not node.users:
            tensors: Any = state_dict if spec.persistent else constants
            tensors[spec.target] = tensors[spec.target].clone()
        specs.append(spec)
    signature = dataclasses.replace(exported.graph_signature, input_specs=specs)
    return replace_in_program(
        exported, state_dict=state_dict, constants=constants, graph_signature=signature
    )


def _is_noop_dropout(node: fx.Node) -> bool:
    return "dropout" in op_name(node) and is_identity(node.target, arguments_of(node))


def _scalar_in(node: fx.Node) -> torch.Tensor | None:
    """The number that a node in a branch or a loop's body takes from its module."""
    if node.target is not aten.lift_fresh_copy.default or node.all_input_nodes[0].op != "get_attr":
        return None
    held = getattr(node.graph.owning_module, str(node.all_input_nodes[0].target), None)
    return held if isinstance(held, torch.Tensor) and not held.dim() else None


def _is_composite_on_wrapper(node: fx.Node, weights: Container[str]) -> bool:
    return (
        op_name(node).startswith("aten::")
        and any(x.name in weights or is_wrapper(x.meta.get("val")) for x in node.all_input_nodes)
        and is_composite(node.target)
    )


def _retraceable(original: fx.GraphModule, wrappers: Container[str]) -> fx.GraphModule:
    result = copy.deepcopy(original)
    for module in graph_modules(result):
        for node in module.graph.nodes:
            if _is_noop_dropout(node):
                # It returns its operand, but would be retraced as a copy. The signature knows
                # outputs by name, so those keep the node.
                node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
                node.replace_all_uses_with(node.all_input_nodes[0], lambda u: u.op != "output")
            elif (scalar := _scalar_in(node)) is not None:
                # A body that holds a tensor cannot be retraced, and `y[0] = 1` makes one.
                (holder,) = node.all_input_nodes
                node.target, node.args = aten.full.default, ([], scalar.item())
                node.kwargs = {"dtype": scalar.dtype}
                if not holder.users:
                    module.graph.erase_node(holder)
                    delattr(module, str(holder.target))
            elif _is_composite_on_wrapper(node, wrappers):
                # In eager, a subclass gets `t` and `addmm`, but retracing keeps `linear`.
                node.target = in_pieces(node.target)
        module.recompile()
    return result
