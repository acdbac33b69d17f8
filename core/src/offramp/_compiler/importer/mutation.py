"""Decides whether an in-place op can become its out-of-place variant, or needs a retrace."""

import functools
import operator
from typing import Any

import torch
from torch import fx

from offramp._compiler.importer.calls import is_identity
from offramp._compiler.importer.fx_nodes import (
    arguments_of,
    op_name,
    reads_data,
    returns_alias,
)
from offramp._torch_internals import OpOverload, schema_of

# Composite ops may return an operand without their schema saying so. These never do.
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
    """The functional variant of an op that writes only to `self`, with the same dtype, or None."""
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
    variants = (getattr(packet, overload) for overload in packet.overloads()) if packet else ()
    functional = (variant for variant in variants if not schema_of(variant).is_mutable)
    return next((variant for variant in functional if _signature(variant) == _signature(op)), None)


def _signature(op: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in schema_of(op).arguments]


def _allocates(node: fx.Node) -> bool:
    """Whether the node's results never share memory with its operands."""
    op: Any = node.target
    name = op_name(node)
    if name == "aten::lift_fresh_copy" or name in _FRESH_COMPOSITES:
        return True
    return not (
        op.namespace != "aten" or "unsafe" in name or returns_alias(node) or is_composite(op)
    )


def is_composite(op: Any) -> bool:
    return bool(op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd))


def _is_unshared(node: fx.Node) -> bool:
    """Whether only one node reads this tensor's memory, and the model itself allocated it."""
    while sum(map(reads_data, node.users)) == 1:
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        op = source.target
        if not isinstance(op, OpOverload):
            return False
        if _allocates(source):
            return True
        if not is_identity(op, arguments_of(source)):
            if schema_of(op).is_mutable:
                return True  # `needs_retracing` checks that op too.
            if source is not node or not returns_alias(source):
                return False
        node = node.all_input_nodes[0]
    return False


def needs_retracing(node: fx.Node) -> bool:
    """Whether the node writes to shared memory, or depends on a mode: autocast or vmap."""
    op = node.target
    if op is torch.ops.higher_order.wrap_with_autocast:
        return bool(node.args[2])
    if not isinstance(op, OpOverload):
        return str(getattr(op, "__module__", "")).startswith("torch._functorch")
    args = arguments_of(node)
    if is_identity(op, args):
        return False
    if not schema_of(op).is_mutable:
        return updates_statistics(op, args)
    if out_of_place(op) is None or not isinstance(args["self"], fx.Node):
        return True
    return not _is_unshared(args["self"]) or _promotes(node)


def _promotes(node: fx.Node) -> bool:
    """In place, the result keeps the dtype of `self`; out of place, it would be promoted."""
    examples = [operand.meta.get("val") for operand in node.all_input_nodes]
    dtypes = [example.dtype for example in examples if isinstance(example, torch.Tensor)]
    return bool(functools.reduce(torch.promote_types, dtypes) != dtypes[0])


def updates_statistics(op: Any, args: dict[str, Any]) -> bool:
    """Norms in training mode update their statistics, although their schemas do not say so."""
    training = args.get("training") or args.get("use_input_stats")
    return bool(training) and args.get("running_mean") is not None and "functional" not in op.name()
