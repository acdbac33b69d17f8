"""Has PyTorch rewrite a program without mutation, and steers it round what it gets wrong."""

import copy
import dataclasses
import functools
import warnings
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from offramp._backends.torch.interpreter import flatten
from offramp._compiler.importer.calls import aten, bind, is_identity
from offramp._compiler.importer.mutation import needs_retracing, updates_statistics
from offramp._errors import OfframpError
from offramp._torch_internals import OpOverload, schema_of

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
# These often give views. A program that was loaded from a file has no other way to tell.
_MAY_GIVE_VIEWS = ("aten::einsum", "aten::type_as", "aten::broadcast_tensors", "aten::meshgrid")


def without_mutation(exported: ExportedProgram) -> ExportedProgram:
    """A program whose in-place ops, if any are left, can each be swapped for `out_of_place`."""
    nodes = [node for module in _modules(exported.graph_module) for node in module.graph.nodes]
    if not any(map(needs_retracing, nodes)):
        return exported
    # Retracing trusts the schema of each op that it keeps whole, so these run their C++ kernels.
    hiding: list[Any] = [node.target for node in nodes if _hides_effects(node)]
    opened = {op: functools.partial(op._op_dk, _COMPOSITE) for op in hiding}
    prepared = copy.copy(exported)
    _make_constants_buffers(prepared)
    if any(_is_idle_dropout(node) or _scalar_in(node) is not None for node in nodes):
        prepared._graph_module = _respelled(exported.graph_module)
    try:
        with torch.autocast("cpu", enabled=False), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            retraced: ExportedProgram = prepared.run_decompositions(opened)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if any(getattr(node.target, "__name__", "") == "_unwrap_for_grad" for node in nodes):
            raise OfframpError(
                "PyTorch cannot export the derivative that the model takes with torch.func "
                f"({cause}). Write the derivative out"
            ) from error
        raise OfframpError(
            f"PyTorch cannot rewrite the model's in-place operations ({cause}). Use their "
            "out-of-place forms, and write to no buffer or input that shares memory with another"
        ) from error
    return retraced


def _modules(module: fx.GraphModule) -> list[fx.GraphModule]:
    return [inner for inner in module.modules() if isinstance(inner, fx.GraphModule)]


def _hides_effects(node: fx.Node) -> bool:
    """Whether a composite op gives a view, or writes, and its schema says neither."""
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return False
    declared = schema_of(op).is_mutable or any(
        result.alias_info for result in schema_of(op).returns
    )
    if declared or "dropout" in op.name() or not op.has_kernel_for_dispatch_key(_COMPOSITE):
        return False
    operands = {storage for operand in node.all_input_nodes for storage in storages(operand)}
    return (
        schema_of(op).name in _MAY_GIVE_VIEWS
        or updates_statistics(op, bind(op, node.args, node.kwargs))
        or not operands.isdisjoint(storages(node))
    )


def storages(node: fx.Node) -> list[int]:
    tensors = [x for x in flatten(node.meta.get("val")) if isinstance(x, torch.Tensor)]
    return [x.untyped_storage()._cdata for x in tensors if torch._C._has_storage(x)]


def _make_constants_buffers(exported: ExportedProgram) -> None:
    """Only buffers may be written to, and no two of them may share memory.

    A tensor that the model reaches through a plain attribute is exported as a constant, even if
    it is also a buffer, as in transformers' caches. A module that is used twice has its buffers
    under two names. Either way, export reads one placeholder and leaves the other unused.
    """
    exported._state_dict, exported._constants = dict(exported.state_dict), dict(exported.constants)
    placeholders = exported.graph.find_nodes(op="placeholder")
    specs: list[InputSpec] = []
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.CONSTANT_TENSOR:
            spec = dataclasses.replace(spec, kind=InputKind.BUFFER, persistent=False)
        if spec.kind is InputKind.BUFFER and not node.users:
            tensors: Any = exported._state_dict if spec.persistent else exported._constants
            tensors[spec.target] = tensors[spec.target].clone()
        specs.append(spec)
    exported._graph_signature = dataclasses.replace(exported.graph_signature, input_specs=specs)


def _is_idle_dropout(node: fx.Node) -> bool:
    op = node.target
    is_dropout = isinstance(op, OpOverload) and "dropout" in op.name()
    return is_dropout and is_identity(op, bind(op, node.args, node.kwargs))


def _scalar_in(node: fx.Node) -> torch.Tensor | None:
    """The number that a node in a branch or a loop's body takes from its module."""
    if node.target is not aten.lift_fresh_copy.default or node.all_input_nodes[0].op != "get_attr":
        return None
    held = getattr(node.graph.owning_module, str(node.all_input_nodes[0].target), None)
    return held if isinstance(held, torch.Tensor) and not held.dim() else None


def _respelled(original: fx.GraphModule) -> fx.GraphModule:
    result = copy.deepcopy(original)
    for module in _modules(result):
        for node in module.graph.nodes:
            if _is_idle_dropout(node):
                # It gives its operand back, but would be retraced as a copy. The signature knows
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
        module.recompile()
    return result
