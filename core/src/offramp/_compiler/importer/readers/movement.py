"""Readers for shape ops, indexing and factories."""

from typing import Any

from offramp._compiler.importer.readers.table import (
    as_operand,
    axis_of,
    dynamic_argument,
    mixed_dtypes,
    name_of,
    reads,
)
from offramp._ir.dims import Dim, Sym, apply, is_nonnegative
from offramp._ir.graph import Node
from offramp._ir.values import Value
from offramp._ir.views import movement as views
from offramp._ir.views.base import View

_INDEX_DTYPES = ("int32", "int64")
_PAD_MODES = {"constant": "constant", "reflection": "reflect", "replication": "replicate"}


def _with_copies(*names: str) -> list[str]:
    return [name + suffix for name in names for suffix in ("", "_copy")]


def _axis(node: Node, tensor: Value) -> int:
    return axis_of(node.args["dim"], tensor.rank)


def _position(index: Dim | None, size: Dim) -> Dim:
    """A slice's start or an index, counted from the front."""
    if index is None:
        return 0
    if is_nonnegative(index):
        return index
    return apply("max", index + size * apply("<", index, 0), 0)


@reads("reshape", "flatten.using_ints", "unflatten.int", *_with_copies("squeeze", "unsqueeze"))
def reshape(node: Node, output: Value) -> View:
    return views.Reshape(input=node.args["self"], output=output)


@reads(*_with_copies("permute"))
def permute(node: Node, output: Value) -> View:
    axes = tuple(axis_of(dim, output.rank) for dim in node.args["dims"])
    return views.Permute(input=node.args["self"], axes=axes, output=output)


@reads(*_with_copies("transpose", "t"))
def transpose(node: Node, output: Value) -> View:
    a = axis_of(node.args.get("dim0", 0), output.rank)
    b = axis_of(node.args.get("dim1", -1), output.rank)
    axes = tuple({a: b, b: a}.get(axis, axis) for axis in range(output.rank))
    return views.Permute(input=node.args["self"], axes=axes, output=output)


@reads(*_with_copies("expand"), "broadcast_to")
def expand(node: Node, output: Value) -> View:
    x = node.args["self"]
    kind = views.Reshape if x.numel == output.numel != 0 else views.Expand
    return kind(input=x, output=output)


@reads(*_with_copies("slice"))
def slice_(node: Node, output: Value) -> View | str:
    x, step = node.args["self"], node.args["step"]
    axis = _axis(node, x)
    start = 0 if output.shape[axis] == 0 else _position(node.args["start"], x.shape[axis])
    view = views.Slice(input=x, axis=axis, start=start, step=step, output=output)
    return dynamic_argument(node, "step") or view


@reads(*_with_copies("select"))
def select(node: Node, output: Value) -> View:
    x = node.args["self"]
    axis = _axis(node, x)
    index = _position(node.args["index"], x.shape[axis])
    return views.Select(input=x, axis=axis, index=index, output=output)


@reads(*_with_copies("split", "split_with_sizes"), "chunk")
def split(node: Node, output: Value) -> View | str:
    x, pieces = node.args["self"], tuple(node.results())
    axis = _axis(node, x)
    whole = len(pieces) == len(node.outputs) and sum(p.shape[axis] for p in pieces) == x.shape[axis]
    return views.Split(input=x, axis=axis, outputs=pieces) if whole else "some parts are unused"


@reads("cat.default")
def concat(node: Node, output: Value) -> View | str:
    axis = _axis(node, output)
    parts = [x for x in node.args["tensors"] if x.rank == output.rank and x.shape[axis] != 0]
    inputs = tuple(filter(None, (as_operand(part, output.dtype) for part in parts)))
    if not inputs or len(inputs) != len(parts):
        return mixed_dtypes(*parts, output) or "all its inputs are empty"
    if len(inputs) == 1:
        return views.Reshape(input=inputs[0], output=output)
    return views.Concat(inputs=inputs, axis=axis, output=output)


@reads("pad", "constant_pad_nd")
@reads(*(f"{mode}_pad{n}d" for mode in ("reflection", "replication") for n in (1, 2, 3)))
def pad(node: Node, output: Value) -> View | str:
    args = node.args
    mode = args.get("mode") or _PAD_MODES[name_of(node).partition("_")[0]]
    amounts, value = args["pad" if "pad" in args else "padding"], args.get("value") or 0
    if mode == "circular" or not all(map(is_nonnegative, amounts)) or isinstance(value, Sym):
        return dynamic_argument(node, "value") or f"{mode} padding by {amounts} wraps or may crop"
    pairs = tuple(zip(amounts[-2::-2], amounts[::-2], strict=True))
    padding = ((0, 0),) * (output.rank - len(pairs)) + pairs
    return views.Pad(input=args["self"], padding=padding, mode=mode, value=value, output=output)


@reads("flip")
def flip(node: Node, output: Value) -> View:
    axes = tuple(sorted(axis_of(dim, output.rank) for dim in node.args["dims"]))
    if not axes or not output.rank:
        return views.Reshape(input=node.args["self"], output=output)
    return views.Flip(input=node.args["self"], axes=axes, output=output)


@reads("pixel_shuffle")
def pixel_shuffle(node: Node, output: Value) -> View | str:
    if output.rank != 4:
        return f"its input has rank {output.rank}, not 4"
    return views.PixelShuffle(
        input=node.args["self"], factor=node.args["upscale_factor"], output=output
    )


@reads("embedding")
def embedding(node: Node, output: Value) -> View:
    return views.Gather(
        input=node.args["weight"], indices=node.args["indices"], axis=0, output=output
    )


@reads("index_select.default")
def index_select(node: Node, output: Value) -> View | str:
    x, index = node.args["self"], node.args["index"]
    if not x.rank or index.rank != 1:
        return "its input or index is 0-d"
    return views.Gather(input=x, indices=index, axis=_axis(node, x), output=output)


@reads("gather.default")
def gather(node: Node, output: Value) -> View | str:
    x, index = node.args["self"], node.args["index"]
    if not x.rank or index.rank != x.rank:
        return "its input or index is 0-d"
    return views.GatherElements(input=x, indices=index, axis=_axis(node, x), output=output)


def _non_integer(indices: Any) -> str:
    dtypes = {index.dtype for index in indices if index is not None}
    return "" if dtypes and dtypes.issubset(_INDEX_DTYPES) else "it indexes with a mask"


@reads("index.Tensor", "_unsafe_index.Tensor")
def index(node: Node, output: Value) -> View | str:
    x, indices = node.args["self"], node.args["indices"]
    if reason := _non_integer(indices):
        return reason
    axes = [axis for axis, item in enumerate(indices) if item is not None]
    if len(axes) > 1:
        return views.Index(input=x, indices=indices, output=output)
    only = indices[axes[0]]
    wraps = not only.is_constant or bool((only.data < 0).any())
    return views.Gather(input=x, indices=only, axis=axes[0], wraps=wraps, output=output)


@reads("index_put.default", "_unsafe_index_put.default")
def index_put(node: Node, output: Value) -> View | str:
    args = node.args
    if reason := _non_integer(args["indices"]) or mixed_dtypes(args["values"], output):
        return reason
    if args["values"].rank > output.rank + max(i.rank for i in args["indices"] if i) - 1:
        return "its values have extra leading axes"
    return views.IndexPut(
        input=args["self"],
        indices=args["indices"],
        values=args["values"],
        accumulate=args["accumulate"],
        output=output,
    )


@reads("index_copy.default")
def index_copy(node: Node, output: Value) -> View | str:
    x, index, source = node.args["self"], node.args["index"], node.args["source"]
    if not x.rank or index.rank != 1 or source.rank != x.rank:
        return "an operand is 0-d"
    indices = (None,) * _axis(node, x) + (index,)
    return views.IndexPut(input=x, indices=indices, values=source, output=output, wraps=False)


@reads("slice_scatter")
def slice_scatter(node: Node, output: Value) -> View | str:
    x, source, step = node.args["self"], node.args["src"], node.args["step"]
    axis = _axis(node, x)
    start = 0 if source.shape[axis] == 0 else _position(node.args["start"], x.shape[axis])
    reason = dynamic_argument(node, "step") or mixed_dtypes(x, source)
    return reason or views.SliceScatter(
        input=x, source=source, axis=axis, start=start, step=step, output=output
    )


@reads("full.default")
def full(node: Node, output: Value) -> View | str:
    value = node.args["fill_value"]
    return "it is complex" if isinstance(value, complex) else views.Full(value=value, output=output)


@reads("arange")
def arange(node: Node, output: Value) -> View | str:
    start, step = node.args.get("start", 0), node.args.get("step", 1)
    return dynamic_argument(node, "step") or views.Arange(start=start, step=step, output=output)
