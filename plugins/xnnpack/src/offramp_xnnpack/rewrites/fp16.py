"""Mixed precision, for `fp16=True`: layers with constant weights run on fp16 kernels.

A few cheap operations between them stay in fp16. Norms, softmax, sums, attention and masks stay in
float32. XNNPACK's own flag for fp16 would narrow all of those.

Operations whose range must be checked in each call get the attribute `may_overflow` or
`may_underflow`. `take_checks` removes these again, for the adapter and the `.pte` writer.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from offramp.sdk import FLOAT16_MAX, Array, Dim, Op, Subgraph, Value
from offramp_xnnpack.validation.shapes import BIASED

# Arm's fp16 kernels also accumulate in fp16. Deeper dot products are split, and summed in float32.
MAX_DEPTH = 512
# If weights of one sign dominate, the layer is a long sum, whose rounding errors do not cancel.
_MAX_SUM_DEPTH, _ONE_SIGN = 64, 0.9
# Arm's kernels flush smaller numbers to zero.
_SMALLEST_NORMAL = 2.0**-14
_MAX_WEIGHT_ERROR = 4e-3
# Leaves room for the rounding errors of an accumulator.
_SAFE_BOUND = FLOAT16_MAX / 2
# Underflow is checked only at conversions. Layers that shrink a value more than this get one.
_MIN_GAIN = 2.0**-3
# These add no rounding error, and no magnitude.
_EXACT = {"static_reshape", "static_transpose", "static_slice", "concatenate", "max_pooling_2d"}
_OVERFLOW, _UNDERFLOW = "may_overflow", "may_underflow"
_LIMITS = {"output_min": -math.inf, "output_max": math.inf}


class RangeChecks(NamedTuple):
    """The values that must be finite, and those that must not be tiny throughout."""

    overflow: dict[Value, Op]
    underflow: dict[Value, Op]


def to_fp16(graph: Subgraph) -> Subgraph:
    """The graph in mixed precision. Its inputs and outputs stay float32."""
    rewriter = _Rewriter()
    for op in graph.ops:
        rewriter.add(op)
    return replace(graph, ops=tuple(rewriter.ops)).pruned()


def take_checks(graph: Subgraph) -> tuple[Subgraph, RangeChecks]:
    """The graph without the attributes that ask for checks, and those checks."""
    checks, ops = RangeChecks({}, {}), []
    for op in graph.ops:
        attributes = dict(op.attributes)
        if op.inputs and op.outputs:
            if attributes.pop(_OVERFLOW, False):
                checks.overflow[op.outputs[0]] = op
            if attributes.pop(_UNDERFLOW, False):
                narrows = op.outputs[0].dtype == "float16"
                checks.underflow[op.inputs[0] if narrows else op.outputs[0]] = op
        ops.append(replace(op, attributes=attributes))
    return replace(graph, ops=tuple(ops)), checks


def to_float32(graph: Subgraph, widen: Callable[[Array], Array]) -> Subgraph:
    """The graph on float32 kernels. `widen` converts a weight."""
    wide = {
        value: Value("float32", value.shape, widen(value.data) if value.is_constant else None)
        for op in graph.ops
        for value in (*op.inputs, *op.outputs)
        if value.dtype == "float16"
    }

    def widened(op: Op) -> Op:
        if op.type == "convert" and (op.inputs[0] in wide or op.outputs[0] in wide):
            op = replace(op, type="static_reshape", attributes={"shape": op.outputs[0].shape})
        inputs, outputs = (tuple(wide.get(v, v) for v in side) for side in (op.inputs, op.outputs))
        return replace(op, inputs=inputs, outputs=outputs)

    return replace(graph, ops=tuple(map(widened, graph.ops))).without_copies("static_reshape")


class _Rewriter:
    """Writes every float32 value of the graph. Pruning drops the conversions that nothing reads."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        # By float32 value: its fp16 form if it was computed in fp16, or else if it was converted.
        self._computed: dict[Value, Value] = {}
        self._converted: dict[Value, Value] = {}
        # The largest magnitude of an fp16 value, in any call that passes the checks before it.
        self._bounds: dict[Value, float] = {}
        # Roughly how much the layers since the last conversion have scaled an fp16 value.
        self._gains: dict[Value, float] = {}
        self._origin = ""

    def add(self, op: Op) -> None:
        self._origin = op.origin
        if op.type in BIASED and (weight := _fp16_weight(op)) is not None:
            self._layer(op, weight)
        elif all(value in self._computed for value in op.inputs) and _follows_in_fp16(op):
            inputs = [self._computed[value] for value in op.inputs]
            bounds = [self._bounds[value] for value in inputs]
            bound = sum(bounds) if op.type == "add" else max(bounds)
            self._in_fp16(op, inputs, bound, min(self._gains[value] for value in inputs))
        else:
            self.ops.append(op)

    def _layer(self, op: Op, weight: Array) -> None:
        (source, _, *bias), (output,) = op.inputs, op.outputs
        x = self._computed.get(source)
        if x is None or self._gains[x] < _MIN_GAIN:
            x = self._narrowed(source)
        rows = weight.reshape(len(weight), -1)
        bound = self._bounds[x] * float(np.abs(rows).sum(1, np.float32).max())
        bound += sum(float(np.abs(value.data).max()) for value in bias)
        limits = {name: op.attributes[name] for name in _LIMITS if name in op.attributes}
        is_deep = rows.shape[1] > MAX_DEPTH
        if limits and (is_deep or bound > _SAFE_BOUND or not _has_fp16_limits(op)):
            # A fused clamp would hide an overflow.
            plain = {name: item for name, item in op.attributes.items() if name not in limits}
            unclamped = Value("float32", output.shape)
            self._layer(replace(op, outputs=(unclamped,), attributes=plain), weight)
            self.add(Op("clamp", (unclamped,), op.outputs, _LIMITS | limits, op.origin))
        elif is_deep:
            self._split_depth(op, x, weight, bound)
        else:
            arrays = weight, *(value.data.astype(weight.dtype) for value in bias)
            gain = math.sqrt(np.square(rows, dtype=np.float32).sum() / len(rows))
            self._in_fp16(op, [x, *map(Value.of, arrays)], bound, self._gains[x] * gain)

    def _split_depth(self, op: Op, x: Value, weight: Array, bound: float) -> None:
        """Split-K: a layer for each block of input channels, and their sum in float32."""
        shape, channels = op.outputs[0].shape, weight.shape[-1]
        blocks = math.ceil(channels / (MAX_DEPTH // math.prod(weight.shape[1:-1])))
        step = math.ceil(channels / blocks)
        total = None
        for start in range(0, channels, step):
            block = weight[..., start : start + step]
            sizes, offsets = (*x.shape[:-1], block.shape[-1]), (*[0] * (x.rank - 1), start)
            part = self._emit("static_slice", [x], "float16", sizes, offsets=offsets, sizes=sizes)
            part = self._emit(op.type, [part, Value.of(block)], "float16", shape, **op.attributes)
            part = self._emit("convert", [part], "float32", shape)
            total = self._emit("add", [total, part], "float32", shape) if total else part
        for bias in op.inputs[2:]:
            self._emit("add", [*self.ops[-1].outputs, bias], "float32", shape)
        checks = {_OVERFLOW: bound > _SAFE_BOUND, _UNDERFLOW: True}
        self.ops[-1] = replace(self.ops[-1], outputs=op.outputs, attributes=checks)

    def _in_fp16(self, op: Op, inputs: Sequence[Value], bound: float, gain: float) -> None:
        (output,), attributes = op.outputs, dict(op.attributes)
        if bound > _SAFE_BOUND and op.type in (*BIASED, "add", "hardswish"):
            attributes[_OVERFLOW] = True
        result = self._emit(op.type, inputs, "float16", output.shape, **attributes)
        low, high = _limits(op)
        self._bounds[result] = max(abs(min(max(end, low), high)) for end in (-bound, bound))
        self._computed[output], self._gains[result] = result, gain
        self.ops.append(Op("convert", (result,), op.outputs, {_UNDERFLOW: True}, op.origin))

    def _narrowed(self, x: Value) -> Value:
        """An overflow here makes the next layer's result infinite or NaN, and that is checked."""
        if x not in self._converted:
            self._converted[x] = self._emit("convert", [x], "float16", x.shape, may_underflow=True)
            self._bounds[self._converted[x]], self._gains[self._converted[x]] = math.inf, 1.0
        return self._converted[x]

    def _emit(
        self,
        name: str,
        inputs: Sequence[Value],
        dtype: str,
        shape: Sequence[Dim],
        /,
        **attributes: Any,
    ) -> Value:
        result = Value(dtype, shape)
        self.ops.append(Op(name, tuple(inputs), (result,), attributes, self._origin))
        return result


def _fp16_weight(op: Op) -> Array | None:
    """The layer's weight for an fp16 kernel, unless the layer must stay as it is."""
    x, weight, *bias = op.inputs
    if x.is_constant or not weight.is_constant or any(v.dtype != "float32" for v in op.inputs):
        return None
    *window, channels = weight.fixed_shape[1:]
    splits = op.attributes.get("groups", 1) == 1
    if math.prod(window) * (1 if splits else channels) > MAX_DEPTH:
        return None
    data = weight.data
    rows = data.reshape(len(data), -1)
    sizes = np.abs(rows)
    if not all(part.max() <= FLOAT16_MAX for part in (sizes, *(np.abs(v.data) for v in bias))):
        return None
    flushed = np.linalg.norm(sizes[sizes < _SMALLEST_NORMAL])
    if sizes.max() < _SMALLEST_NORMAL or flushed > _MAX_WEIGHT_ERROR * np.linalg.norm(sizes):
        return None
    if rows.shape[1] > _MAX_SUM_DEPTH and np.abs(rows.sum(1)).sum() > _ONE_SIGN * sizes.sum():
        return None
    # XNNPACK's fp16 deconvolution takes only float32 weights, and narrows them as it packs.
    return data if op.type == "deconvolution_2d" else data.astype(np.float16)


def _follows_in_fp16(op: Op) -> bool:
    """Whether it runs in fp16 when all its operands were computed in fp16."""
    if op.type == "clamp":
        return _has_fp16_limits(op)
    return op.type in _EXACT or op.type in ("add", "hardswish")


def _limits(op: Op) -> tuple[float, float]:
    low, high = (float(op.attributes.get(name, end)) for name, end in _LIMITS.items())
    return low, high


def _has_fp16_limits(op: Op) -> bool:
    """Whether fp16 holds the limits of its clamp exactly."""
    low, high = _limits(op)
    return low < high and all(
        end in (0, -math.inf, math.inf)
        or (_SMALLEST_NORMAL <= abs(end) <= FLOAT16_MAX and float(np.float16(end)) == end)
        for end in (low, high)
    )
