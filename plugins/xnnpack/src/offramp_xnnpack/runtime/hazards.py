"""Finds where XNNPACK could give a wrong result on extreme values, and checks for those in a call.

XNNPACK flushes denormal numbers to zero, and a few kernels and rewrites mishandle NaN and infinity.
The values at such places are summed into one more output, the alarm. Unless that is finite, the
adapter runs the call again on `reference.py`. Most graphs need few checks or none. The limits of
fp16 are checked in the same way, and such a call runs again on float32 kernels.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from offramp.sdk import Array, Op, Subgraph, Value, evaluate
from offramp_xnnpack.rewrites import cpu
from offramp_xnnpack.rewrites.writer import Writer, scalar_of
from offramp_xnnpack.validation.shapes import PACKING, WINOGRAD

if TYPE_CHECKING:
    from offramp_xnnpack.rewrites.fp16 import RangeChecks

_SMALLEST_NORMAL = 2.0**-126
# Beside a number of this size, a lost denormal is a rounding error.
_SAFE = 1e-30
# A product of two numbers above this size is not denormal, and no factor below its inverse matters.
_TINY = 1e-18
# Arm flushes fp16 numbers below 2^-14 to zero, partial sums too. That shows below this RMS.
_SMALLEST_FP16_RMS = 2.0**-6
_MAX_SCANNED_CONSTANT = 1 << 20
# Tensors up to this size are added elementwise first: one operator each, where a sum takes three.
_SMALL = 4096
# A depthwise kernel of any other size is padded with zero weights, which turn infinity into NaN.
_DEPTHWISE_TAPS = (1, 3, 4, 9, 25)

# The operands for which a denormal and zero give very different results: at a step, or at a pole.
_STEPS = {"sign": (0,), "floor": (0,), "ceiling": (0,), "modulus": (0, 1), "atan2": (0, 1)}
_POLES = {"log": (0,), "divide": (1,), "pow": (0,)}
_WHOLE_NUMBERS = {"sign", "floor", "ceiling", "bankers_rounding", "convert"}
_DECAYING = {"exp", "softmax", "sigmoid"}
_SHRINKING = _DECAYING | {
    *("multiply", "divide", "square", "pow", "reduce_sum_squared", "reduce_mean_squared")
}


class Check(enum.Enum):
    FINITE = enum.auto()
    AWAY_FROM_ZERO = enum.auto()
    MODERATE_ANGLE = enum.auto()
    LARGE_ENOUGH_FOR_FP16 = enum.auto()


class _Underflow(enum.IntEnum):
    """Whether a zero in a value may stand for a denormal."""

    NEVER = 0
    BY_ARITHMETIC = 1
    OF_A_CONSTANT = 2


class Hazards:
    """What must be checked in one graph."""

    def __init__(self, graph: Subgraph, fp16: RangeChecks | None = None) -> None:
        self._producers = {op.outputs[0]: op for op in graph.ops}
        self._checks: dict[tuple[Value, Check], Op] = {}
        if fp16:
            self._checks |= {(x, Check.FINITE): op for x, op in fp16.overflow.items()}
            for value, op in fp16.underflow.items():
                self._checks[value, Check.LARGE_ENOUGH_FOR_FP16] = op
        for op in graph.ops:
            for value in _must_be_finite(op):
                self._checks[value, Check.FINITE] = op
            if op.type == "wrap_angle":
                self._checks[op.inputs[0], Check.MODERATE_ANGLE] = op
        # Attention's softmax gives NaN, where PyTorch gives zeros, for scores that are all -inf.
        for op in _matmuls_after(graph, lambda op: _is_causal(op) or "attention" in op.attributes):
            self._checks[op.outputs[0], Check.FINITE] = op

        sensitive = [found for op in graph.ops for found in _sensitive_operands(op)]
        sources = self._sources([value for _, value, _ in sensitive])
        levels: dict[Value, _Underflow] = {}
        for value in (*(v for v in sources if v not in self._producers), *self._producers):
            if value in sources:
                levels[value] = self._underflow(value, levels)
        for op, value, min_risk in sensitive:
            if levels[value] >= min_risk:
                self._checks[value, Check.AWAY_FROM_ZERO] = op
        # Upstream of a step, such as `p == p.max()`, only the exponentials are checked.
        exposed = self._sources(
            [v for _, v, min_risk in sensitive if min_risk > _Underflow.BY_ARITHMETIC]
        )
        for value, op in self._producers.items():
            if value in exposed and self._decays(op):
                self._checks[value, Check.AWAY_FROM_ZERO] = op
        floats = [i for i, value in enumerate(graph.inputs) if value.dtype == "float32"]
        self._scanned = [i for i in floats if graph.inputs[i] in sources]
        self._sampled = [i for i in floats if i not in self._scanned]

    def in_inputs(self, inputs: Sequence[Array]) -> bool:
        """Whether a sensitive input has a tiny element, or any input is tiny throughout."""
        for position in self._sampled:
            x = inputs[position]
            if x.size and 0 < abs(x.item(0) or x.item(-1)) < _SAFE and np.abs(x).max() < _SAFE:
                return True
        for position in self._scanned:  # noqa: SIM110 (a generator would slow small calls)
            if _has_tiny(inputs[position], _TINY):
                return True
        return False

    def with_alarm(self, graph: Subgraph, sizes: Mapping[str, int]) -> Subgraph | None:
        """`graph` with the alarm as its last output, unless there is nothing to check."""
        after: dict[Value | None, list[Op]] = {}
        order = {op.outputs[0]: position for position, op in enumerate(graph.ops)}
        sums: list[Value] = []
        totals: dict[tuple[int, ...], Value] = {}
        for value, check in sorted(self._checks, key=lambda key: order.get(key[0], -1)):
            writer, shape = Writer(self._checks[value, check]), evaluate(value.shape, sizes)
            if 0 in shape:
                continue
            if check is Check.FINITE and value.dtype == "float32" and math.prod(shape) <= _SMALL:
                total = totals.get(shape)
                totals[shape] = value if total is None else writer.emit("add", [total, value])
            else:
                sums.append(_summed(writer, value, check))
            after.setdefault(value if value in order else None, []).extend(writer.ops)
        writer = Writer(graph.ops[-1])
        sums += [_summed(writer, total, Check.FINITE) for total in totals.values()]
        if not sums:
            return None
        alarm = _summed(writer, writer.concatenate(sums, 0), Check.FINITE)
        ops = (new for op in graph.ops for new in (op, *after.get(op.outputs[0], ())))
        return Subgraph(
            graph.inputs, (*graph.outputs, alarm), (*after.get(None, ()), *ops, *writer.ops)
        )

    def _decays(self, op: Op) -> bool:
        """The visitor's `exp` is the square of XNNPACK's."""
        source = self._producers.get(op.inputs[0], op) if op.type == "square" else op
        return source.type in _DECAYING and op.outputs[0].dtype == "float32"

    def _sources(self, values: list[Value]) -> set[Value]:
        """These values, and those from which a denormal could reach them."""
        found = set()
        while values:
            if (value := values.pop()) not in found:
                found.add(value)
                if (op := self._producers.get(value)) and not _absorbs_denormals(op):
                    values += op.inputs
        return found

    def _underflow(self, value: Value, levels: Mapping[Value, _Underflow]) -> _Underflow:
        op = self._producers.get(value)
        if op is None:
            return _Underflow.OF_A_CONSTANT if _is_denormal_constant(value) else _Underflow.NEVER
        if _absorbs_denormals(op):
            rounds = op.type in PACKING or op.inputs[0].dtype == "float16"
            return _Underflow.BY_ARITHMETIC if rounds else _Underflow.NEVER
        if has_denormal_number(op):
            return _Underflow.OF_A_CONSTANT
        own = _Underflow.BY_ARITHMETIC if op.type in _SHRINKING else _Underflow.NEVER
        return max(own, *(levels[operand] for operand in op.inputs))


def causal_matmuls(graph: Subgraph) -> set[Op]:
    """The matmuls of causal attention's weights with its values."""
    return set(_matmuls_after(graph, _is_causal))


def _is_causal(op: Op) -> bool:
    return op.type == "causal_mask"


def _matmuls_after(graph: Subgraph, starts: Callable[[Op], bool]) -> Iterator[Op]:
    """The first matmuls whose left operand is computed from such an operation."""
    reached: set[Value] = set()
    for op in graph.ops:
        if op.type in PACKING and op.inputs[0] in reached:
            yield op
        elif starts(op) or op.inputs[0] in reached:
            reached.add(op.outputs[0])


def quantizes_input(op: Op) -> bool:
    """Whether it quantizes its float input, so that NaN and infinity would become numbers."""
    quantizes = op.type == "convert" and op.outputs[0].quantization
    return op.inputs[0].dtype == "float32" and bool(quantizes or op.attributes.get("dynamic"))


def has_denormal_number(op: Op) -> bool:
    """Whether a scalar operand or an attribute is denormal."""
    numbers = (*op.attributes.values(), *map(scalar_of, op.inputs))
    return any(type(x) is float and 0 < abs(x) < _SMALLEST_NORMAL for x in numbers)


def _must_be_finite(op: Op) -> tuple[Value, ...]:
    x, (result,) = op.inputs[0], op.outputs
    if x.dtype != "float32":
        return ()
    if quantizes_input(op) or op.type in ("deconvolution_2d", "static_resize_bilinear_2d"):
        return (x,)
    if op.type == WINOGRAD:
        return (result,)
    if op.type in PACKING and _matmuls_drop_nan():
        return x, result
    if op.type == "convolution_2d" and op.inputs[1].shape[3:] == (1,):
        return () if math.prod(op.inputs[1].shape[1:]) in _DEPTHWISE_TAPS else (x,)
    return ()


def _matmuls_drop_nan() -> bool:
    """XNNPACK's SSE kernels clamp NaN to a limit."""
    return cpu.has("SSE2", "X86_V2") and not cpu.has("AVX", "X86_V3")


def _sensitive_operands(op: Op) -> list[tuple[Op, Value, _Underflow]]:
    """The operands in which a denormal matters, each with the minimum risk that needs a check.

    True zeros also trigger the alarm, and they are common where a model compares or masks.
    """
    if op.type in _POLES or op.type in _STEPS:
        pole = op.type in _POLES and (op.type != "pow" or (scalar_of(op.inputs[-1]) or 0) < 0)
        min_risk = _Underflow.BY_ARITHMETIC if pole else _Underflow.OF_A_CONSTANT
        positions = (_STEPS | _POLES)[op.type]
        operands = [value for i, value in enumerate(op.inputs) if i in positions]
        return [(op, value, min_risk) for value in operands]
    if op.type == "multiply":
        for factor, other in zip(op.inputs, reversed(op.inputs), strict=True):
            size = abs(scalar_of(factor) or 1)
            if size > 1 / _TINY or size < _SMALLEST_NORMAL:
                return [(op, other if size > 1 else factor, _Underflow.OF_A_CONSTANT)]
    return []


def _absorbs_denormals(op: Op) -> bool:
    """Whether flushing its denormal operands to zero makes no real difference to its result."""
    if op.type in _WHOLE_NUMBERS or op.type in PACKING or op.inputs[0].dtype != "float32":
        return True
    if op.type == "clamp":
        low, high = op.attributes.get("output_min", -1), op.attributes.get("output_max", 1)
        return bool(low >= _SMALLEST_NORMAL or high <= -_SMALLEST_NORMAL or low == high == 0)
    return op.type in ("add", "subtract") and any(
        abs(scalar_of(value) or 0) >= _SAFE for value in op.inputs
    )


def _is_denormal_constant(value: Value) -> bool:
    small = value.is_constant and int(value.numel) <= _MAX_SCANNED_CONSTANT
    return small and value.dtype == "float32" and _has_tiny(value.data, _SMALLEST_NORMAL)


def _has_tiny(x: Array, limit: float) -> bool:
    """Whether an element is nonzero and below `limit` in magnitude."""
    sizes = np.abs(x)
    return bool(np.count_nonzero(small := sizes < limit) and (small & (sizes > 0)).any())


def _summed(writer: Writer, x: Value, check: Check) -> Value:
    """One number, which is finite if every element passes the check."""
    name, whole = "reduce_sum", {"axes": tuple(range(x.rank)), "keep_dims": True}
    if x.dtype == "float16":  # The kernel accumulates in float32, and a mean cannot overflow.
        mean = Value("float16", (1,) * x.rank)
        writer.ops.append(Op("reduce_mean", (x,), (mean,), whole, writer.op.origin))
        return writer.reshape(writer.emit("convert", [mean]), (1,))
    if check is Check.LARGE_ENOUGH_FOR_FP16:
        x = writer.emit("reduce_mean_squared", [x], (1,) * x.rank, **whole) if x.rank else x
        x = writer.emit("subtract", [writer.reshape(x, (1,)), writer.number(_SMALLEST_FP16_RMS**2)])
        x = writer.emit("clamp", [x], output_min=0.0, output_max=1.0)
        return writer.emit("divide", [writer.number(1), x])
    if check is Check.AWAY_FROM_ZERO:  # Overflows below 3e-31.
        x = writer.emit("divide", [writer.number(1e8), x], x.shape or (1,))
    elif check is Check.MODERATE_ANGLE:  # Overflows above 2e11.
        x = writer.emit("multiply", [x, writer.number(1e8)], x.shape or (1,))
        name = "reduce_sum_squared"
    elif not x.rank:
        return writer.reshape(x, (1,))
    total = writer.emit(name, [x], (1,) * x.rank, axes=tuple(range(x.rank)), keep_dims=True)
    return total if x.rank == 1 else writer.reshape(total, (1,))
