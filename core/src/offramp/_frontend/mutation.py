"""Removes mutation from an exported program: for free where that is safe, else by retracing."""

import copy
import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from offramp._errors import OfframpError
from offramp._frontend.calls import CHECKS, bind, is_identity
from offramp._runtime.interpreter import flatten

# Composite ops may give an operand back without their schema saying so. These never do.
_FRESH_COMPOSITES = frozenset(
    f"aten::{name}"
    for name in (
        *("linear", "matmul", "batch_norm", "layer_norm", "group_norm", "instance_norm"),
        *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
        *("max_pool2d", "adaptive_avg_pool2d", "softmax", "scaled_dot_product_attention"),
        *("upsample_nearest2d", "upsample_bilinear2d", "relu6", "where"),
    )
)
# These often do. A program that was loaded from a file has no other way to tell.
_MAY_GIVE_VIEWS = frozenset(
    f"aten::{name}" for name in ("einsum", "type_as", "broadcast_tensors", "meshgrid")
)
# Out of place, these give a dtype other than their operand's.
_CHANGE_DTYPE = ("eq_", "ne_", "lt_", "le_", "gt_", "ge_", "logical_", "cumsum_", "cumprod_")


@functools.cache
def out_of_place(op: Any) -> Any:
    """The twin of an op that writes only to `self`, with the same arguments and dtype, or None."""
    schema = op._schema
    name = schema.name.partition("::")[2]
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    if (
        op.namespace != "aten"
        or written != ["self"]
        or name.startswith(_CHANGE_DTYPE)
        or {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded} & set(op.tags)
    ):
        return None
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, name, None)
    # Overloads do not pair up by name: `pow_.Scalar` is `pow.Tensor_Scalar`.
    twins = (getattr(packet, overload) for overload in packet.overloads()) if packet else ()
    functional = (twin for twin in twins if not twin._schema.is_mutable)
    return next((twin for twin in functional if _signature(twin) == _signature(op)), None)


def _signature(op: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments]


def _reads_data(user: fx.Node) -> bool:
    name = getattr(getattr(user.target, "_schema", None), "name", "")
    return name not in CHECKS and name != "aten::sym_size"


def _allocates(op: Any) -> bool:
    """Whether the op's results never share memory with its operands."""
    name = op._schema.name
    if name == "aten::lift_fresh_copy" or name in _FRESH_COMPOSITES:
        return True
    return not (
        op.namespace != "aten"
        or "unsafe" in name
        or any(result.alias_info for result in op._schema.returns)
        or op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    )


def _is_private(node: fx.Node) -> bool:
    """Whether only one node reads this tensor's memory, and the model itself allocated it."""
    while sum(map(_reads_data, node.users)) == 1:
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        op = source.target
        if not isinstance(op, torch._ops.OpOverload):
            return False
        if _allocates(op):
            return True
        if not is_identity(op, bind(op, source.args, source.kwargs)):
            if op._schema.is_mutable:
                return True  # It has been checked in its own right.
            if source is not node or not any(r.alias_info for r in op._schema.returns):
                return False
        node = node.all_input_nodes[0]
    return False


def _needs_retracing(node: fx.Node) -> bool:
    op = node.target
    if op is torch.ops.higher_order.wrap_with_autocast:
        return bool(node.args[2])
    if not isinstance(op, torch._ops.OpOverload):
        return False
    args = bind(op, node.args, node.kwargs)
    if is_identity(op, args):
        return False
    if not op._schema.is_mutable:
        return _updates_statistics(op, args)
    return out_of_place(op) is None or not _is_private(args["self"]) or _promotes(node)


def _promotes(node: fx.Node) -> bool:
    """In place, the result keeps the dtype of `self`; out of place, it would be promoted."""
    examples = [operand.meta.get("val") for operand in node.all_input_nodes]
    dtypes = [example.dtype for example in examples if isinstance(example, torch.Tensor)]
    return bool(functools.reduce(torch.promote_types, dtypes) != dtypes[0])


def _updates_statistics(op: Any, args: dict[str, Any]) -> bool:
    """Norms in training mode write to theirs, although their schemas do not say so."""
    training = args.get("training") or args.get("use_input_stats")
    return bool(training) and args.get("running_mean") is not None and "functional" not in op.name()


def _hides_effects(node: fx.Node) -> bool:
    """Whether a composite op gives a view, or writes, and its schema says neither."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        return False
    if not op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return False
    if op._schema.is_mutable or any(result.alias_info for result in op._schema.returns):
        return False
    if "dropout" in op.name():
        return False
    if op._schema.name in _MAY_GIVE_VIEWS:
        return True
    operands = {storage for operand in node.all_input_nodes for storage in _storages(operand)}
    writes = _updates_statistics(op, bind(op, node.args, node.kwargs))
    return writes or not operands.isdisjoint(_storages(node))


def _storages(node: fx.Node) -> list[int]:
    examples = flatten(node.meta.get("val"))
    return [x.untyped_storage()._cdata for x in examples if isinstance(x, torch.Tensor)]


def _as_in_eager(op: Any) -> Callable[..., Any]:
    """The op's C++ kernel, which makes the same views as it does in eager mode."""
    return functools.partial(op._op_dk, torch.DispatchKey.CompositeImplicitAutograd)


def _nodes(module: fx.GraphModule) -> list[fx.Node]:
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule)]
    return [node for graph in graphs for node in graph.nodes]


def _is_idle_dropout(node: fx.Node) -> bool:
    op = node.target
    is_dropout = isinstance(op, torch._ops.OpOverload) and "dropout" in op.name()
    return is_dropout and is_identity(op, bind(op, node.args, node.kwargs))


def _with_dropout_as_alias(module: fx.GraphModule) -> fx.GraphModule:
    """A dropout that is off gives its operand back, but is retraced as a copy."""
    if not any(map(_is_idle_dropout, _nodes(module))):
        return module
    module = copy.deepcopy(module)
    for node in _nodes(module):
        if _is_idle_dropout(node):
            node.target, node.args, node.kwargs = torch.ops.aten.alias.default, node.args[:1], {}
            # The signature knows outputs by name, so those keep the node.
            node.replace_all_uses_with(node.all_input_nodes[0], lambda user: user.op != "output")
    for inner in module.modules():
        if isinstance(inner, fx.GraphModule):
            inner.recompile()
    return module


def _ready_to_retrace(exported: ExportedProgram) -> ExportedProgram:
    # A module that is used twice has its buffers under two names, and export reads only one.
    placeholders = exported.graph.find_nodes(op="placeholder")
    unused = {
        spec.target
        for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True)
        if spec.kind is InputKind.BUFFER and not node.users
    }

    def separated(tensors: dict[str, Any]) -> dict[str, Any]:
        return {name: x.clone() if name in unused else x for name, x in tensors.items()}

    result = copy.copy(exported)
    result._state_dict = separated(exported.state_dict)
    result._constants = separated(exported.constants)
    result._graph_module = _with_dropout_as_alias(exported.graph_module)
    return result


def without_mutation(exported: ExportedProgram) -> ExportedProgram:
    """A program whose in-place ops, if any are left, can each be swapped for `out_of_place`."""
    nodes = _nodes(exported.graph_module)
    if not any(map(_needs_retracing, nodes)):
        return exported
    # Retracing trusts the schema of each op that it keeps whole.
    opened = {node.target: _as_in_eager(node.target) for node in nodes if _hides_effects(node)}
    try:
        with torch.autocast("cpu", enabled=False), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return _ready_to_retrace(exported).run_decompositions(opened)
    except Exception as error:
        raise OfframpError(
            f"PyTorch cannot rewrite the model's in-place operations ({error}). Use their "
            "out-of-place forms, and write to no buffer or input that shares memory with another"
        ) from error
