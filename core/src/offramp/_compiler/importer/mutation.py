"""Tells which in-place ops can simply be swapped for their out-of-place twins."""

import functools
import operator
from typing import Any

import torch
from torch import fx

from offramp._compiler.importer.calls import CHECKS, bind, is_identity
from offramp._torch_internals import OpOverload, schema_of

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
# Out of place, these give a dtype other than their operand's.
_CHANGE_DTYPE = ("eq_", "ne_", "lt_", "le_", "gt_", "ge_", "logical_", "cumsum_", "cumprod_")


@functools.cache
def out_of_place(op: Any) -> Any:
    """The twin of an op that writes only to `self`, with the same arguments and dtype, or None."""
    schema = schema_of(op)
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
    functional = (twin for twin in twins if not schema_of(twin).is_mutable)
    return next((twin for twin in functional if _signature(twin) == _signature(op)), None)


def _signature(op: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in schema_of(op).arguments]


def _reads_data(user: fx.Node) -> bool:
    name = getattr(schema_of(user.target), "name", "")
    return name not in CHECKS and name != "aten::sym_size"


def _allocates(op: Any) -> bool:
    """Whether the op's results never share memory with its operands."""
    name = schema_of(op).name
    if name == "aten::lift_fresh_copy" or name in _FRESH_COMPOSITES:
        return True
    return not (
        op.namespace != "aten"
        or "unsafe" in name
        or any(result.alias_info for result in schema_of(op).returns)
        or op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    )


def _is_private(node: fx.Node) -> bool:
    """Whether only one node reads this tensor's memory, and the model itself allocated it."""
    while sum(map(_reads_data, node.users)) == 1:
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        op = source.target
        if not isinstance(op, OpOverload):
            return False
        if _allocates(op):
            return True
        if not is_identity(op, bind(op, source.args, source.kwargs)):
            if schema_of(op).is_mutable:
                return True  # It has been checked in its own right.
            if source is not node or not any(r.alias_info for r in schema_of(op).returns):
                return False
        node = node.all_input_nodes[0]
    return False


def needs_retracing(node: fx.Node) -> bool:
    """Whether the node mutates what others can see, or works by a mode: autocast or vmap."""
    op = node.target
    if op is torch.ops.higher_order.wrap_with_autocast:
        return bool(node.args[2])
    if not isinstance(op, OpOverload):
        return str(getattr(op, "__module__", "")).startswith("torch._functorch")
    args = bind(op, node.args, node.kwargs)
    if is_identity(op, args):
        return False
    if not schema_of(op).is_mutable:
        return updates_statistics(op, args)
    if out_of_place(op) is None or not isinstance(args["self"], fx.Node):
        return True
    return not _is_private(args["self"]) or _promotes(node)


def _promotes(node: fx.Node) -> bool:
    """In place, the result keeps the dtype of `self`; out of place, it would be promoted."""
    examples = [operand.meta.get("val") for operand in node.all_input_nodes]
    dtypes = [example.dtype for example in examples if isinstance(example, torch.Tensor)]
    return bool(functools.reduce(torch.promote_types, dtypes) != dtypes[0])


def updates_statistics(op: Any, args: dict[str, Any]) -> bool:
    """Norms in training mode write to theirs, although their schemas do not say so."""
    training = args.get("training") or args.get("use_input_stats")
    return bool(training) and args.get("running_mean") is not None and "functional" not in op.name()
