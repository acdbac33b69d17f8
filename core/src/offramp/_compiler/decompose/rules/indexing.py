"""Rules for gathers, and for writes to a part of a tensor."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from offramp._compiler.decompose.rules.movement import MAX_PIECES, join
from offramp._compiler.decompose.rules.table import (
    expands,
    is_fixed,
    piece,
    require,
    require_fixed,
    rewrites,
)
from offramp._compiler.decompose.tracer import if_constant
from offramp._ir.graph import Node
from offramp._ir.values import Array
from offramp._ir.views import movement as views

_MAX_CLASSES = 256
_MAX_INDICES = 4096
# The maximum number of slices that one gather is cut into.
_MAX_RUNS = 128


def _few_indices(data: Tensor) -> tuple[int, ...]:
    return tuple(data.flatten().tolist()) if data.numel() <= _MAX_INDICES else ()


def _run_starts(indices: Array) -> Array:
    """Where each run of consecutive indices starts."""
    return np.flatnonzero(np.diff(indices, prepend=indices[0]) != 1)


def _joined_runs(x: Tensor, axis: int, indices: Array) -> Tensor:
    runs = np.split(indices, _run_starts(indices)[1:])
    return join([piece(x, axis, int(run[0]), int(run[-1]) + 1) for run in runs], axis)


def _transposed(x: Tensor, axis: int, columns: int) -> Tensor:
    """The axis written in rows of `columns`, the last one filled up, and read by columns."""
    shape = x.shape
    rows = -(-shape[axis] // columns)
    if 1 in (rows, columns) and rows * columns == shape[axis]:
        return x
    x = x.reshape(math.prod(shape[:axis]), shape[axis], -1)
    if spare := rows * columns - shape[axis]:
        x = F.pad(x, (0, 0, 0, spare))
    x = x.unflatten(1, (rows, columns)).transpose(1, 2)
    return x.reshape(*shape[:axis], rows * columns, *shape[axis + 1 :])


def _by_phase(indices: Array, size: int, period: int) -> tuple[Array, int]:
    """The gather between two transposed axes, and how far the indices move on in one period."""
    advance = max(int(np.median(indices[period:] - indices[:-period])), 1)
    filled = np.pad(indices, (0, -len(indices) % period), "edge").reshape(-1, period).T.ravel()
    return filled % advance * -(-size // advance) + filled // advance, advance


@expands(views.Gather)
def gather_runs(node: Any) -> Tensor | None:
    """Constant indices that make up a few runs, as they are or when taken phase by phase.

    The indices of a resize nearly repeat: `period` places on, they are `advance` larger. So every
    `period`th index makes up long runs of every `advance`th cell.
    """
    x, axis = node.input, node.axis
    wanted, size = if_constant(node.indices, _few_indices), x.shape[axis]
    if not wanted:
        return None
    require_fixed(x, axis)
    require(all(-size * node.wraps <= i < size for i in wanted), "indices that are in range")
    indices = np.array(wanted) % size
    if len(_run_starts(indices)) <= MAX_PIECES:
        return _joined_runs(x, axis, indices).reshape(node.output.shape)
    period = min(
        range(1, min(len(indices) // 2, _MAX_RUNS) + 1),
        key=lambda period: len(_run_starts(_by_phase(indices, size, period)[0])),
    )
    phased, advance = _by_phase(indices, size, period)
    require(len(_run_starts(phased)) <= _MAX_RUNS, f"indices in at most {_MAX_RUNS} runs")
    phases = _joined_runs(_transposed(x, axis, advance), axis, phased)
    result = _transposed(phases, axis, len(phased) // period)
    return piece(result, axis, 0, len(indices)).reshape(node.output.shape)


@expands(views.SliceScatter)
def slice_scatter(node: Any) -> Tensor:
    require(node.step == 1, f"a step of 1, not {node.step}")
    x, axis = node.input, node.axis
    rest = piece(x, axis, node.start + node.source.shape[axis], None)
    return join([piece(x, axis, 0, node.start), node.source, rest], axis)


@rewrites("select_scatter")
def select_scatter(node: Node, args: dict[str, Any], out: Tensor) -> Tensor:
    x, axis = args["self"], args["dim"]
    index = args["index"] + x.shape[axis] if args["index"] < 0 else args["index"]
    return torch.slice_scatter(x, args["src"].to(x.dtype).unsqueeze(axis), axis, index, index + 1)


@expands(views.IndexPut)
def index_copy(node: Any) -> Any:
    """`index_put` would count a negative index from the end, so it gets one that is too large."""
    if node.wraps:
        return None
    *whole, index = node.indices
    index = index.masked_fill(index < 0, node.input.shape[len(whole)])
    return torch.ops.aten.index_put(node.input, [*whole, index], node.values)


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
    require(all(size == 1 for size in values.shape[:spare]), "one value for all of the mask")
    values = values.reshape(values.shape[spare:]).to(x.dtype)
    mask = mask.reshape((*mask.shape, *[1] * trailing))
    return torch.where(mask, x + values if args["accumulate"] else values, x)


@rewrites("one_hot")
def one_hot(node: Node, args: dict[str, Any], out: Tensor) -> Tensor:
    """A gather, so that a class out of range is still an error."""
    count = args["num_classes"]
    require(is_fixed(count) and 0 < count <= _MAX_CLASSES, f"1 to {_MAX_CLASSES} classes")
    return F.embedding(args["self"], torch.eye(count, dtype=out.dtype))
