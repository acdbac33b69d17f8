"""Translates `as_strided` and random ops, whose results depend on the layout in memory."""

import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import optimization_hint

from offramp._backends.torch.interpreter import DIM_ORDER, GAPS
from offramp._compiler.importer.calls import aten
from offramp._compiler.importer.fx_nodes import (
    arguments_of,
    returns_alias,
)
from offramp._compiler.importer.symbols import dim_of
from offramp._compiler.importer.translate.emitter import Emitter
from offramp._errors import OfframpError
from offramp._ir.graph import Origin
from offramp._torch_internals import schema_of

# These copy when they have to, and a copy is contiguous or of another dtype.
_MAY_COPY = ("aten::contiguous", "aten::reshape", "aten::flatten", "aten::to")


def import_strided(
    node: fx.Node,
    args: dict[str, Any],
    known: Mapping[fx.Node, Any],
    emitter: Emitter,
    origin: Origin,
) -> Any:
    """Give the op the tensor that owns the memory, with its axes permuted into memory order."""
    owner = node.all_input_nodes[0]
    source = owner.meta["val"]
    scatters = node.target is aten.as_strided_scatter.default
    while not scatters and (parent := _viewed(owner)) is not None:
        owner = parent
    base = owner.meta["val"]
    order = tuple(base.dim_order())
    laid_out = base.permute(order)
    if not laid_out.is_contiguous() or base.dtype != source.dtype:
        raise OfframpError("it addresses a tensor with gaps; call .contiguous() on that first")

    def permute(value: Any, dims: tuple[int, ...], example: Any) -> Any:
        return emitter.call(aten.permute.default, {"self": value, "dims": dims}, example, origin)

    start = args["storage_offset"]
    if start is None:
        start = dim_of(source.storage_offset())
    args["self"] = permute(known[owner], order, laid_out)
    args["storage_offset"] = start - dim_of(base.storage_offset())
    if not scatters:
        return emitter.call(node.target, args, node.meta["val"], origin)
    written = emitter.call(node.target, args, laid_out, origin)
    return permute(written, tuple(order.index(axis) for axis in range(len(order))), base)


def dim_orders(node: fx.Node) -> dict[str, Any]:
    """Extra arguments that give a random op's operands the layout that they have in eager mode."""
    orders: dict[str, Any] = {}
    for name, operand in arguments_of(node).items():
        example = operand.meta.get("val") if isinstance(operand, fx.Node) else None
        if isinstance(example, torch.Tensor):
            strides = [optimization_hint(stride) for stride in example.stride()]
            # An axis that is expanded or of size 1 keeps its place.
            free = [a for a, size in enumerate(example.shape) if strides[a] and dim_of(size) != 1]
            moved = dict(zip(free, sorted(free, key=lambda axis: -strides[axis]), strict=True))
            if list(moved.values()) != free:
                orders[DIM_ORDER + name] = tuple(moved.get(a, a) for a in range(example.ndim))
            if node.target is aten.normal_functional.default:
                sizes = [optimization_hint(size) for size in example.shape]
                span = 1 + sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))
                orders |= {GAPS: True} if span > math.prod(sizes) else {}
    return orders


def _viewed(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one is a view of."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    schema = schema_of(source.target)
    if not returns_alias(source) or schema.is_mutable:
        return None
    parent = source.all_input_nodes[0]
    before, after = parent.meta["val"], node.meta["val"]
    if schema.name not in _MAY_COPY or before.untyped_storage() is after.untyped_storage():
        return parent
    # A program that was loaded from a file no longer knows which tensors share memory.
    same_layout = before.stride() == after.stride() and before.shape == after.shape
    dense = before.is_contiguous() and after.is_contiguous()
    return parent if before.dtype == after.dtype and (dense or same_layout) else None
