"""Imports `as_strided`, which reads memory, into a graph whose values have no strides."""

import operator
from collections.abc import Mapping
from typing import Any

from torch import fx

from offramp._errors import OfframpError
from offramp._frontend.calls import aten
from offramp._frontend.emitter import Emitter
from offramp._frontend.symbols import dim_of
from offramp._ir.graph import Origin

# These copy when they have to, and a copy is contiguous or of another dtype.
_MAY_COPY = ("aten::contiguous", "aten::reshape", "aten::flatten", "aten::to")


def import_strided(
    node: fx.Node,
    args: dict[str, Any],
    known: Mapping[fx.Node, Any],
    emitter: Emitter,
    origin: Origin,
) -> Any:
    """Give the op the tensor that owns the memory, with its axes in the order that they lie in."""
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


def _viewed(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one is a view of."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    schema = getattr(source.target, "_schema", None)
    if schema is None or schema.is_mutable or not any(r.alias_info for r in schema.returns):
        return None
    parent = source.all_input_nodes[0]
    before, after = parent.meta["val"], node.meta["val"]
    if schema.name not in _MAY_COPY or before.untyped_storage() is after.untyped_storage():
        return parent
    # A program that was loaded from a file no longer knows which tensors share memory.
    same_layout = before.stride() == after.stride() and before.shape == after.shape
    dense = before.is_contiguous() and after.is_contiguous()
    return parent if before.dtype == after.dtype and (dense or same_layout) else None
