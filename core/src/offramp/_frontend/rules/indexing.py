"""Rules for look-ups, and for writes to a part of a tensor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from offramp._frontend.rules.movement import MOST_PIECES, join
from offramp._frontend.rules.table import expands, is_fixed, piece, rewrites
from offramp._ir.graph import Node
from offramp._ir.views import movement as views

_MOST_CLASSES = 256


@expands(views.Gather)
def gather_runs(node: Any) -> Tensor | None:
    """Constant indices that make up a few runs."""
    wanted = getattr(node.indices, "known_integers", None)
    size = node.input.shape[node.axis]
    if not wanted or not is_fixed(size) or not all(-size * node.wraps <= i < size for i in wanted):
        return None
    runs: list[list[int]] = []
    for index in (index % size for index in wanted):
        if runs and runs[-1][1] == index:
            runs[-1][1] += 1
        else:
            runs.append([index, index + 1])
    if len(runs) > MOST_PIECES:
        return None
    parts = [piece(node.input, node.axis, start, end) for start, end in runs]
    return join(parts, node.axis).reshape(node.output.shape)


@expands(views.SliceScatter)
def slice_scatter(node: Any) -> Tensor | None:
    if node.step != 1:
        return None
    x, axis = node.input, node.axis
    rest = piece(x, axis, node.start + node.source.shape[axis], None)
    return join([piece(x, axis, 0, node.start), node.source, rest], axis)


@rewrites("select_scatter")
def select_scatter(node: Node, args: dict[str, Any], out: Tensor) -> Tensor:
    x, axis = args["self"], args["dim"]
    index = args["index"] + x.shape[axis] if args["index"] < 0 else args["index"]
    return torch.slice_scatter(x, args["src"].to(x.dtype).unsqueeze(axis), axis, index, index + 1)


@rewrites("index_put.default")
def masked_put(node: Node, args: dict[str, Any], out: Tensor) -> Tensor | None:
    """`x[mask] = values`, where the values are the same at each masked position."""
    x, values = args["self"], args["values"]
    given = [(axis, index) for axis, index in enumerate(args["indices"]) if index is not None]
    if len(given) != 1 or given[0][1].dtype != torch.bool:
        return None
    axis, mask = given[0]
    trailing = x.dim() - axis - mask.dim()
    spare = max(values.dim() - trailing, 0)
    if any(size != 1 for size in values.shape[:spare]):
        return None
    values = values.reshape(values.shape[spare:]).to(x.dtype)
    mask = mask.reshape((*mask.shape, *[1] * trailing))
    return torch.where(mask, x + values if args["accumulate"] else values, x)


@rewrites("one_hot")
def one_hot(node: Node, args: dict[str, Any], out: Tensor) -> Tensor | None:
    """A look-up, so that a class out of range is still an error."""
    count = args["num_classes"]
    if not is_fixed(count) or not 0 < count <= _MOST_CLASSES:
        return None
    return F.embedding(args["self"], torch.eye(count, dtype=out.dtype))
