"""Convolutions in pieces.

Before macOS 15.1, and in 2-D on some later releases, a size above 65,536 gives wrong results. A
depthwise transposed convolution aborts if its output padding is above its padding.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from offramp.sdk import Op, Value
from offramp_mps.limits import CONV_PIECE, MAX_CONV_SIZE
from offramp_mps.workarounds.emitter import Emitter, chunks, resized

_TRANSPOSED = "convolutionDataGradient"


class _Window(NamedTuple):
    """A convolution along one spatial axis. `span` is the dilated kernel's size."""

    span: int
    stride: int
    before: int
    after: int

    @classmethod
    def of(cls, op: Op, axis: int) -> "_Window":
        attrs, at = op.attributes, axis - 2
        span = (op.inputs[1].fixed_shape[axis] - 1) * attrs["dilations"][at] + 1
        return cls(span, attrs["strides"][at], *attrs["padding"][2 * at : 2 * at + 2])


def in_pieces(emit: Emitter, op: Op) -> Value:
    """Splits the first axis that needs it. Each piece comes back here for the other axes."""
    (x, weights), shape = op.inputs, op.outputs[0].fixed_shape
    if shape[0] >= MAX_CONV_SIZE:
        batches = [emit.slice(x, 0, *chunk) for chunk in chunks(shape[0], CONV_PIECE)]
        return emit.concat([_piece(emit, op, [b, weights], 0, int(b.shape[0])) for b in batches], 0)
    if shape[1] > MAX_CONV_SIZE:
        return emit.concat(list(_channel_pieces(emit, op)), 1)
    for axis in range(2, len(shape)):
        window, size = _Window.of(op, axis), x.fixed_shape[axis]
        piece = _transposed_piece if op.type == _TRANSPOSED else _forward_piece
        if max(size, shape[axis]) > MAX_CONV_SIZE:
            step = CONV_PIECE if op.type == _TRANSPOSED else max(CONV_PIECE // window.stride, 1)
            return emit.concat([piece(emit, op, axis, *c) for c in chunks(shape[axis], step)], axis)
        covered = (size - 1) * window.stride + window.span - window.before
        if op.type == _TRANSPOSED and shape[axis] > covered:
            return piece(emit, op, axis, 0, shape[axis])
    return emit.keep(op)


def _piece(
    emit: Emitter, op: Op, inputs: list[Value], axis: int, size: int, **changes: Any
) -> Value:
    """`op` on other inputs, with `size` results along `axis`."""
    shape = resized(op.outputs[0], axis, size)
    return in_pieces(emit, emit.make(op.type, inputs, shape, **{**op.attributes, **changes}))


def _channel_pieces(emit: Emitter, op: Op) -> Iterator[Value]:
    """Some of the groups at a time or, of a single group, some of the filters."""
    (x, weights), channels = op.inputs, op.outputs[0].fixed_shape[1]
    is_depthwise = op.type == "depthwiseConvolution"
    groups = channels if is_depthwise else op.attributes["groups"]

    def share(value: Value, axis: int, start: int, count: int) -> Value:
        each = value.fixed_shape[axis] // groups
        return emit.slice(value, axis, start * each, count * each)

    if groups == 1:
        for start, count in chunks(channels, CONV_PIECE):
            filters = emit.slice(weights, 1 if op.type == _TRANSPOSED else 0, start, count)
            yield _piece(emit, op, [x, filters], 1, count)
        return
    for start, count in chunks(groups, max(CONV_PIECE // (channels // groups), 1)):
        inputs = [share(x, 1, start, count), share(weights, 1 if is_depthwise else 0, start, count)]
        changes = {} if is_depthwise else {"groups": count}
        yield _piece(emit, op, inputs, 1, channels // groups * count, **changes)


def _padding(op: Op, axis: int, before: int, after: int) -> tuple[int, ...]:
    """The operation's padding, with another on one axis. A negative one is 0."""
    padding = list(op.attributes["padding"])
    padding[2 * axis - 4 : 2 * axis - 2] = max(before, 0), max(after, 0)
    return tuple(padding)


def _forward_piece(emit: Emitter, op: Op, axis: int, start: int, count: int) -> Value:
    """`count` results from `start`, out of the inputs that their windows cover."""
    (x, weights), window = op.inputs, _Window.of(op, axis)
    low = start * window.stride - window.before
    high = low + (count - 1) * window.stride + window.span
    first, end = max(low, 0), min(high, x.fixed_shape[axis])
    if first < end:
        x = emit.slice(x, axis, first, end - first)
    else:  # The windows cover only padding.
        x, first, end = emit.full(resized(x, axis, high - low), 0, x.dtype), low, high
    padding = _padding(op, axis, first - low, high - end)
    return _piece(emit, op, [x, weights], axis, count, padding=padding)


def _transposed_piece(emit: Emitter, op: Op, axis: int, start: int, count: int) -> Value:
    """`count` results from `start`, out of the inputs that reach them, with no output padding."""
    (x, weights), (span, stride, cropped, _) = op.inputs, _Window.of(op, axis)
    low, high = start + cropped, start + cropped + count
    first = max((low - span) // stride + 1, 0)
    last = min((high - 1) // stride, x.fixed_shape[axis] - 1)
    if first > last:
        return emit.full(resized(op.outputs[0], axis, count), 0, x.dtype)
    # What those inputs give beyond each end is cropped. Where they fall short, the result is zero.
    before, after = low - first * stride, last * stride + span - high
    inputs = [emit.slice(x, axis, first, last + 1 - first), weights]
    size = count + min(before, 0) + min(after, 0)
    result = _piece(emit, op, inputs, axis, size, padding=_padding(op, axis, before, after))
    return emit.pad(result, axis, -before, -after)
