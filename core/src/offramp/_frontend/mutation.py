"""Removes mutation from an exported program: for free where that is safe, else by retracing."""

import functools
import operator
import warnings
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from offramp._errors import OfframpError
from offramp._frontend.calls import CHECKS, bind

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
_GIVE_BOOL = ("eq_", "ne_", "lt_", "le_", "gt_", "ge_", "logical_")


@functools.cache
def out_of_place(op: Any) -> Any:
    """The twin of an op that writes only to `self`, with the same arguments and dtype, or None."""
    schema = op._schema
    name = schema.name.partition("::")[2]
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    if (
        op.namespace != "aten"
        or written != ["self"]
        or name.startswith(_GIVE_BOOL)
        or {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded} & set(op.tags)
    ):
        return None
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    twin = getattr(getattr(torch.ops.aten, name, None), op._overloadname, None)
    if twin is None or twin._schema.is_mutable:
        return None
    same = [a.name for a in twin._schema.arguments] == [a.name for a in schema.arguments]
    return twin if same else None


def _reads_data(user: fx.Node) -> bool:
    name = getattr(getattr(user.target, "_schema", None), "name", "")
    return name not in CHECKS and name != "aten::sym_size"


def _is_private(node: fx.Node) -> bool:
    """Whether only one node reads this tensor's memory, and the model itself allocated it."""
    while sum(map(_reads_data, node.users)) == 1:
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        op = source.target
        if not isinstance(op, torch._ops.OpOverload):
            return False
        if any(result.alias_info for result in op._schema.returns) or "dropout" in op.name():
            if op._schema.name == "aten::lift_fresh_copy" or op._schema.is_mutable:
                return True  # An in-place node has been checked in its own right.
            if source is not node:
                return False
            node = node.all_input_nodes[0]
        else:
            composite = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
            return op.namespace == "aten" and (
                not composite or op._schema.name in _FRESH_COMPOSITES
            )
    return False


def _needs_retracing(node: fx.Node) -> bool:
    op = node.target
    if op is torch.ops.higher_order.wrap_with_autocast:
        return bool(node.args[2])
    if not isinstance(op, torch._ops.OpOverload) or op._schema.name == "aten::detach_":
        return False
    args = bind(op, node.args, node.kwargs)
    if "dropout" in op.name() and args.get("train") is False:
        return False
    if not op._schema.is_mutable:
        updating = args.get("training") or args.get("use_input_stats")
        return (
            bool(updating)
            and args.get("running_mean") is not None
            and "functional" not in op.name()
        )
    if out_of_place(op) is None or not _is_private(args["self"]):
        return True
    # In place, the result keeps the dtype of `self`; out of place, it would be promoted.
    examples = [operand.meta.get("val") for operand in node.all_input_nodes]
    dtypes = [example.dtype for example in examples if isinstance(example, torch.Tensor)]
    return bool(functools.reduce(torch.promote_types, dtypes) != dtypes[0])


def without_mutation(exported: ExportedProgram) -> ExportedProgram:
    """A program whose in-place ops, if any are left, can each be swapped for `out_of_place`."""
    graphs = [m.graph for m in exported.graph_module.modules() if isinstance(m, fx.GraphModule)]
    if not any(_needs_retracing(node) for graph in graphs for node in graph.nodes):
        return exported
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return exported.run_decompositions({})
    except Exception as error:
        raise OfframpError(
            f"PyTorch cannot rewrite the model's in-place operations: {error}. "
            "Use their out-of-place forms in the model"
        ) from error
