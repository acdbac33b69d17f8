"""Runs a backend's visitors on one node, and checks what they record."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from offramp._compiler.targets import Target
from offramp._errors import PluginError, Refused
from offramp._ir.dims import Shape
from offramp._ir.subgraph import Op
from offramp._ir.values import Value, permuted, reshaped
from offramp._ir.views import layers, movement
from offramp._ir.views.base import Call, View
from offramp._ir.views.chain import Chain
from offramp._ir.views.elementwise import Cast, Where
from offramp._ir.views.movement import Permute, PixelShuffle, Reshape
from offramp._plugin.builder import Builder
from offramp._plugin.discovery import blame
from offramp._plugin.visitor import NodeVisitor

_IMAGE_VIEWS = (
    *(layers.Conv, layers.ConvTranspose, layers.AvgPool, layers.MaxPool, layers.AdaptiveAvgPool),
    *(layers.Resize, layers.BatchNorm, layers.GroupNorm, PixelShuffle),
)
_ON_BITS = (
    *(Cast, Where, Reshape, Permute, movement.Expand, movement.Slice, movement.Select),
    *(movement.Split, movement.Concat, movement.Flip, PixelShuffle, movement.Gather),
    *(movement.GatherElements, movement.Index, movement.IndexPut, movement.SliceScatter),
)


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axes.index(axis) for axis in range(len(axes)))


@dataclass(frozen=True, eq=False)
class Recording:
    """The vendor ops that one visitor emitted for one view.

    `ops` compute the view completely. For a channels-last visitor they include the permutes, and
    `inner` is the part between those: the permuted input, the ops and the permuted output.
    """

    ops: Sequence[Op]
    package: str
    inner: tuple[Value, Sequence[Op], Value] | None = None


def record(target: Target, view: View, origin: str) -> Recording:
    """Run the target's visitors for `view` until one accepts it. Raises `Refused`."""
    kind = view.op if isinstance(view, Call) else type(view)
    quantized = any(value.quantization for value in (*view._operands(), *view._results()))
    visitors = [v for v in target.plugin.visitors.get(kind, ()) if v[0].quantized == quantized]
    if isinstance(view, Chain):
        visitors = [v for v in visitors if tuple(v[0].pattern) == view._pattern()]
    if not visitors:
        raise Refused(
            f"no visitor for {'quantized ' * quantized}{getattr(kind, '__name__', kind)}",
            kind="no_visitor",
        )
    _require_within_limits(target, view)
    reason = None
    for visitor, package in visitors:
        try:
            if visitor.channels_last:
                return _record_channels_last(target, visitor, package, view, origin)
            return Recording(_visit(target, visitor, package, view, origin), package)
        except Refused as refusal:
            reason = refusal
    # A float convolution has a rule for this, but a quantized group is never decomposed.
    if quantized and isinstance(view, layers.Conv) and view.input.rank == 3:
        return _conv1d_as_conv2d(target, view, origin)
    assert reason is not None
    raise reason


def _conv1d_as_conv2d(target: Target, view: layers.Conv, origin: str) -> Recording:
    """A 1-D convolution as a 2-D one on images of height 1."""

    def lifted(value: Value) -> Shape:
        return (*value.shape[:2], 1, value.shape[2])

    before, after = _builder(target, origin), _builder(target, origin)
    image = view._replace(
        input=before.reshape(view.input, lifted(view.input)),
        weight=before.reshape(view.weight, lifted(view.weight)),
        output=reshaped(view.output, lifted(view.output)),
        stride=(1, *view.stride),
        padding=((0, 0), *view.padding),
        dilation=(1, *view.dilation),
    )
    inner = record(target, image, origin)
    after.visit(Reshape(input=image.output, output=view.output))
    return Recording([*before._ops, *inner.ops, *after._ops], inner.package)


def _builder(target: Target, origin: str) -> Builder:
    for_pte = target.pte is not None
    return Builder(
        target.options,
        origin,
        lambda view: record(target, view, origin).ops,
        for_pte,
        target.symbols,
    )


def _record_channels_last(
    target: Target, visitor: NodeVisitor, package: str, view: Any, origin: str
) -> Recording:
    if not isinstance(view, _IMAGE_VIEWS):
        raise PluginError(f"{package}: {type(view).__name__} has no channels-last form")
    order = channels_last(view.input.rank)
    before, after = _builder(target, origin), _builder(target, origin)
    x, y = before.permute(view.input, order), permuted(view.output, order)
    inner = _visit(target, visitor, package, view._as_channels_last(x, y), origin)
    after.visit(Permute(input=y, axes=inverse(order), output=view.output))
    return Recording([*before._ops, *inner, *after._ops], package, (x, inner, y))


def _visit(target: Target, visitor: NodeVisitor, package: str, view: View, origin: str) -> list[Op]:
    fresh, builder = view._replace(), _builder(target, origin)
    name = view.op if isinstance(view, Call) else type(view).__name__
    if isinstance(view, Chain):
        name = f"[{', '.join(s if isinstance(s, str) else s.__name__ for s in view._pattern())}]"
    with blame(package, f"visiting {name} (node {origin})"):
        visitor.define_node(fresh, builder)
    for field, value in fresh._unread().items():
        shown = f"{field}={value!r}" if not isinstance(value, Value) else field
        raise Refused(f"{shown}: the visitor for {name} does not handle it")
    _require_complete(builder._ops, view, f"{package}: its visitor for {name}")
    return builder._ops


def _require_within_limits(target: Target, view: View) -> None:
    limits, operands = target.plugin.backend, view._operands()
    if target.is_host and any(value.dtype == "bfloat16" for value in (*operands, *view._results())):
        adds = isinstance(view, movement.IndexPut) and view._fields()["accumulate"]
        if adds or not isinstance(view, _ON_BITS):
            raise Refused("dtype bfloat16: NumPy can only move it and cast it")
    # A call on constants alone was too large to fold: the engine would compute in their type.
    only_constants = all(value.is_constant for value in operands)
    for value in (*operands, *view._results()):
        converted = value.is_constant and not only_constants
        if not (converted or value.quantization or value.dtype in limits.dtypes):
            raise Refused(
                f"dtype {value.dtype}: the backend takes {', '.join(sorted(limits.dtypes))}"
            )
        if limits.max_rank is not None and value.rank > limits.max_rank:
            raise Refused(f"rank {value.rank}: the backend takes at most {limits.max_rank}")
        if not limits.dynamic_shapes and value.is_dynamic:
            raise Refused("dynamic shape: the backend needs fixed sizes")
        if not target.is_host and 0 in value.shape:
            raise Refused("empty tensor: there is nothing to compute")


def validate(target: Target, ops: Sequence[Op]) -> None:
    """Refuse ops that the vendor's validator rejects, or that have unsupported dynamic sizes."""
    hook = target.plugin.hook.offramp_validate_op
    for op in ops:
        if not target.plugin.backend.dynamic_shapes and op.is_dynamic:
            raise Refused("dynamic shape: the backend needs fixed sizes")
        if hook.get_hookimpls():
            with blame(target.plugin.package, f"validating {op.type}"):
                reason = hook(op=op, options=target.options)
            if reason:
                raise Refused(reason)
        if target.pte:
            with blame(target.plugin.package, f"validating {op.type} for ExecuTorch"):
                reason = target.pte.validate(op)
            if reason:
                raise Refused(reason)


def _require_complete(ops: Sequence[Op], view: View, who: str) -> None:
    ready = set(view._operands())
    for op in ops:
        if not all(isinstance(value, Value) for value in (*op.inputs, *op.outputs)):
            hint = ". An argument of an ops.Call may be a number: wrap it with graph.constant"
            raise PluginError(f"{who} gave {op.type} an operand that is not a Value{hint}")
        if not all(value.is_constant or value in ready for value in op.inputs):
            raise PluginError(f"{who} made {op.type} read a value that nothing wrote")
        if any(value.is_constant or value in ready for value in op.outputs):
            raise PluginError(f"{who} made {op.type} write a value that already has its data")
        ready.update(op.outputs)
    if not ready.issuperset(view._results()):
        raise PluginError(f"{who} neither refused the node nor wrote all its results")
