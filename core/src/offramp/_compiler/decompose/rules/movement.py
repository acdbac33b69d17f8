"""Rules that build shape ops from slices, concatenation, reshapes and permutes."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from offramp._compiler.decompose.rules.table import (
    expands,
    is_fixed,
    piece,
    require,
    require_fixed,
    rewrites,
)
from offramp._ir.graph import Node
from offramp._ir.views import movement as views

# The maximum number of slices that one op is cut into.
MAX_PIECES = 32


def join(parts: list[Tensor], axis: int) -> Tensor:
    kept = [part for part in parts if not is_fixed(part.shape[axis]) or part.shape[axis]]
    return kept[0] if len(kept) == 1 else torch.cat(kept or parts, axis)


@expands(views.Permute)
def permute(node: Any) -> Any:
    sizes = node.input.shape
    moved = [axis for axis in node.axes if not is_fixed(sizes[axis]) or sizes[axis] != 1]
    return node.input.reshape(node.output.shape) if moved == sorted(moved) else None


@expands(views.Expand)
def expand(node: Any) -> Any:
    x, shape = node.input, node.output.shape
    given = (1,) * (len(shape) - x.dim()) + tuple(x.shape)
    grown = [
        size if is_fixed(old) and old == 1 else 1 for old, size in zip(given, shape, strict=True)
    ]
    return x * torch.ones(grown, dtype=x.dtype) if x.is_floating_point() else None


@expands(views.Select)
def select(node: Any) -> Any:
    return piece(node.input, node.axis, node.index, node.index + 1).reshape(node.output.shape)


@expands(views.Split)
def split(node: Any) -> Any:
    ends = [0, *itertools.accumulate(part.shape[node.axis] for part in node.outputs)]
    return [piece(node.input, node.axis, *span) for span in itertools.pairwise(ends)]


@rewrites("split", "split_with_sizes", "chunk")
def partly_used_split(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    x, axis = args["self"], args["dim"]
    if "chunks" in args:
        sizes = (x.shape[axis] + args["chunks"] - 1) // args["chunks"]
    else:
        sizes = args.get("split_sizes", args.get("split_size"))
    if not isinstance(sizes, list):
        sizes = [sizes] * len(node.outputs)
    ends = [0, *itertools.accumulate(sizes)]
    return [piece(x, axis, *span) for span in itertools.pairwise(ends)]


@rewrites("unbind.int", "unbind_copy.int")
def unbind(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    return [args["self"].select(args["dim"], index) for index in range(len(node.outputs))]


@rewrites("cat.default")
def promote_cat(node: Node, args: dict[str, Any], out: Tensor) -> Tensor:
    return torch.cat([part.to(out.dtype) for part in args["tensors"]], args["dim"])


@rewrites("stack.default")
def stack(node: Node, args: dict[str, Any], out: Tensor) -> Tensor:
    return torch.cat([part.unsqueeze(args["dim"]) for part in args["tensors"]], args["dim"])


@expands(views.Flip)
def flip(node: Any) -> Any:
    x = node.input
    for axis in node.axes:
        require_fixed(x, axis)
        require(x.shape[axis] <= MAX_PIECES, f"at most {MAX_PIECES} elements on axis {axis}")
        x = join([piece(x, axis, i, i + 1) for i in reversed(range(x.shape[axis]))], axis)
    return x


@rewrites("roll")
def roll(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    x = args["self"] if args["dims"] else args["self"].flatten()
    for shift, axis in zip(args["shifts"], args["dims"] or [0], strict=True):
        cut = -shift % x.shape[axis]
        x = join([piece(x, axis, cut, None), piece(x, axis, 0, cut)], axis)
    return x.reshape(out.shape)


def _border(x: Tensor, axis: int, count: Any, at_end: bool, node: Any) -> Tensor:
    shape = [*x.shape[:axis], count, *x.shape[axis + 1 :]]
    if node.mode == "constant":
        return torch.full(shape, node.value, dtype=x.dtype)
    if node.mode == "replicate":
        return (piece(x, axis, -1, None) if at_end else piece(x, axis, 0, 1)).expand(shape)
    return (piece(x, axis, -count - 1, -1) if at_end else piece(x, axis, 1, count + 1)).flip(axis)


@expands(views.Pad)
def pad(node: Any) -> Any:
    x = node.input
    for axis, amounts in enumerate(node.padding):
        before, after = (
            [] if is_fixed(count) and not count else [_border(x, axis, count, bool(end), node)]
            for end, count in enumerate(amounts)
        )
        x = join([*before, x, *after], axis)
    return x


@rewrites("pad", "constant_pad_nd", "_pad_circular")
def cut_or_wrap(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    """Negative amounts, and the circular mode."""
    x, amounts, mode = args["self"], args["pad"], args.get("mode", "constant")
    mode = "circular" if "circular" in node.op else mode
    require(is_fixed(*amounts), "fixed amounts of padding")
    if mode != "constant" and (mode != "circular" or min(amounts) < 0):
        return None
    if mode == "constant":
        x = F.pad(x, [max(amount, 0) for amount in amounts], value=args["value"])
    for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        axis, size = -1 - back, x.shape[-1 - back]
        if mode == "circular":
            x = join([piece(x, axis, size - before, None), x, piece(x, axis, 0, after)], axis)
        else:
            x = piece(x, axis, max(-before, 0), size + min(after, 0))
    return x


@expands(views.PixelShuffle)
def pixel_shuffle(node: Any) -> Any:
    *_, height, width = node.input.shape
    blocks = node.input.reshape(-1, node.factor, node.factor, height, width)
    return blocks.permute(0, 3, 1, 4, 2).reshape(node.output.shape)


@rewrites("pixel_shuffle")
def batch_pixel_shuffle(node: Node, args: dict[str, Any], out: Tensor) -> Tensor:
    images = args["self"].reshape(-1, *args["self"].shape[-3:])
    return F.pixel_shuffle(images, args["upscale_factor"]).reshape(out.shape)


@rewrites("pixel_unshuffle")
def pixel_unshuffle(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    factor, (height, width) = args["downscale_factor"], out.shape[-2:]
    blocks = args["self"].reshape(-1, height, factor, width, factor)
    return blocks.permute(0, 2, 4, 1, 3).reshape(out.shape)


@rewrites("repeat")
def repeat(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    x = args["self"]
    x = x.reshape((1,) * (out.dim() - x.dim()) + tuple(x.shape))
    for axis, count in enumerate(args["repeats"]):
        if not is_fixed(count) or count != 1:
            front, back = x.shape[:axis], x.shape[axis:]
            x = x.unsqueeze(axis).expand(*front, count, *back).flatten(axis, axis + 1)
    return x


@rewrites("unfold", "unfold_copy")
def unfold(node: Node, args: dict[str, Any], out: Tensor) -> Tensor:
    x, size, step = args["self"], args["size"], args["step"]
    require(x.dim() and 0 < size <= MAX_PIECES, f"a window of 1 to {MAX_PIECES} elements")
    axis = args["dimension"] % x.dim()
    span = (out.shape[axis] - 1) * step + 1
    return torch.stack([piece(x, axis, start, start + span, step) for start in range(size)], -1)


@rewrites("diagonal.default", "diagonal_copy")
def diagonal(node: Node, args: dict[str, Any], out: Tensor) -> Tensor:
    x, offset = args["self"].movedim((args["dim1"], args["dim2"]), (-2, -1)), args["offset"]
    step = x.shape[-1] + 1
    start = offset if offset >= 0 else -offset * x.shape[-1]
    end = start + (out.shape[-1] - 1) * step + 1
    require_fixed(args["self"], args["dim2"])
    return piece(x.flatten(-2), -1, start, end, step)


@rewrites("resize", "resize_as")
def resize(node: Node, args: dict[str, Any], out: Tensor) -> Tensor:
    """PyTorch leaves new elements undefined. Here they are zeros."""
    require(args["memory_format"] in (None, torch.contiguous_format), "a contiguous result")
    flat = args["self"].flatten()
    return F.pad(flat, (0, out.numel() - flat.numel())).reshape(out.shape)


@rewrites("copy.default", "fill.Tensor")
def copy(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    return args["src" if "src" in args else "value"].to(out.dtype).expand(out.shape)


@rewrites(
    "prims.collapse_view", "prims.split_dim", "prims.squeeze", "prims.reshape", "prims.collapse"
)
def reshape(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    return args["a"].reshape(out.shape)


@rewrites("prims.broadcast_in_dim")
def broadcast(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    sizes = dict(zip(args["broadcast_dimensions"], args["a"].shape, strict=True))
    return args["a"].reshape([sizes.get(axis, 1) for axis in range(out.dim())]).expand(out.shape)
