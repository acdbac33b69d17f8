"""Keeps the NaN and infinities that OpenVINO's kernels lose, only where they can occur.

Such a guard stops a fusion, so each value gets a bound on its magnitude. Inputs are checked to be
below `MODERATE`. Where a chain of layers could overflow from there, a value inside it is checked
too. After a function with poles or a limited domain, a value is `UNBOUNDED` and may be NaN.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from offramp.sdk import Array, Dim, Op, Sym, Value
from offramp_openvino.binding import is_nan, node

# The operations that read each value, and none for an output of the partition.
Readers = Mapping[Value, Sequence[Op]]
UNBOUNDED = math.inf
MODERATE = 1e9
# Products stop short of the largest bound, to leave room for the sums after them.
_LARGEST_PRODUCT, _LARGEST = 1e33, 1e37
_UP_TO_ONE = {"Cos", "Erf", "HSigmoid", "Sigmoid", "Sign", "Sin", "Softmax", "Tanh"}
_PARTIAL = {"Acos", "Acosh", "Asin", "Atanh", "Cosh", "Exp", "Log", "Power", "ReduceProd"}
_PARTIAL |= {"Sinh", "Sqrt", "Tan"}


def is_moderate(array: Array) -> bool:
    """Whether it is finite, and its norm is below `MODERATE`."""
    return array.dtype != np.float32 or bool(np.vdot(array, array) < MODERATE**2)


def norm_of(array: Array) -> float:
    norm = math.sqrt(np.vdot(array, array)) if array.dtype == np.float32 else 0.0
    return norm if norm < UNBOUNDED else UNBOUNDED


def _count(sizes: Sequence[Dim]) -> float:
    return math.prod(2.0**24 if isinstance(size, Sym) else size for size in sizes)


def multiplies(op: Op) -> bool:
    return op.type in ("MatMul", "Multiply", "MVN", "PRelu", "RMS") or "Convolution" in op.type


def bound_of(op: Op, bounds: Sequence[float]) -> float:
    """From the operands' bounds. A constant's bound is its norm, and an integer's is 0."""
    if op.outputs[0].dtype != "float32":
        return 0
    if UNBOUNDED in bounds or op.type in _PARTIAL or op.attributes.get("eps", 1) <= 0:
        return UNBOUNDED
    x, bound = op.inputs[0], max(bounds)
    if op.type == "MatMul" or "Convolution" in op.type:
        other = op.inputs[1]
        terms = _count(
            x.shape[-1:] if op.type == "MatMul" else (x.shape[1], *other.shape[2 - x.rank :])
        )
        bound = math.prod(bounds) * (math.sqrt(terms) if other.is_constant else terms)
    elif op.type in ("Multiply", "PRelu"):
        bound = bounds[0] * max(bounds[1], op.type == "PRelu")
    elif op.type in ("MVN", "RMS"):
        return math.sqrt(_count(x.shape)) if bound < math.sqrt(_LARGEST_PRODUCT) else UNBOUNDED
    elif op.type in ("Add", "Subtract"):
        bound = sum(bounds)
    elif op.type in ("CumSum", "ReduceSum"):
        axes = op.inputs[1].data.flat
        bound *= _count([x.shape[axis] for axis in axes])
    elif op.type == "Divide":
        least = float(np.abs(op.inputs[1].data).min()) if op.inputs[1].is_constant else 0
        bound = bounds[0] / least if least else UNBOUNDED
    elif op.type in ("Convert", "Int4", "Weight"):
        bound = 2.0 ** min(8 * np.dtype(x.dtype).itemsize, 32) * (bound or 1)
    elif op.type == "Clamp":
        bound = max(abs(op.attributes["min"]), abs(op.attributes["max"]))
    elif op.type in _UP_TO_ONE:
        bound = 1
    elif op.type in ("Ceiling", "Elu", "Floor", "LogSoftmax", "Round"):
        bound = 2 * bound + 32 + abs(op.attributes.get("alpha", 0))
    return bound if bound < (_LARGEST_PRODUCT if multiplies(op) else _LARGEST) else UNBOUNDED


def attention_result(weights: Value, readers: Readers) -> Value:
    """The last value of the attention that OpenVINO may fuse. A NaN in `weights` reaches it."""
    value, types = weights, {"MatMul", "Multiply", "Reshape", "Transpose"}
    while len(readers[value]) == 1 and (op := readers[value][0]).type in types:
        value, types = op.outputs[0], types - ({op.type} & {"MatMul"})
    return value


def _only_weighs(rows: Value, readers: Readers) -> bool:
    """Whether its rows are only read whole, on the left of a matmul."""
    return bool(readers[rows]) and all(
        op.inputs[1] is not rows
        if op.type == "MatMul"
        else op.type == "Reshape"
        and op.outputs[0].shape[-1:] == rows.shape[-1:]
        and _only_weighs(op.outputs[0], readers)
        for op in readers[rows]
    )


def guarded(op: Op, inputs: Sequence[Any], make: Callable[..., Any], readers: Readers) -> Any:
    """`make(*inputs)`, corrected for inputs that are not finite."""
    result, (x, *others) = make(*inputs), inputs
    if op.type in ("Clamp", "Exp", "HSigmoid", "Maximum", "Minimum", "Relu"):
        for operand in inputs:
            result = node("Select", is_nan(operand), operand, result)
    elif op.type in ("MaxPool", "ReduceMax", "ReduceMin"):
        # These drop NaN, and start from the lowest or the largest float. So they run again on
        # flags, in which NaN wins over a number, and a number over the infinity that must lose.
        sign = -1 if op.type == "ReduceMin" else 1
        flags = node("Select", node("Equal", x, -sign * math.inf), 0, sign)
        flags = make(node("Select", is_nan(x), 2 * sign, flags), *others)
        result = node("Select", node("Equal", flags, 0), -sign * math.inf, result)
        result = node("Select", node("Equal", flags, 2 * sign), math.nan, result)
    elif op.type == "MVN":
        # Squares that overflow give zeros here, and NaN in PyTorch.
        overflows = node("Equal", node("Multiply", x, x), math.inf)
        overflows = node("ReduceLogicalOr", overflows, *others, keep_dims=True)
        result = node("Select", overflows, math.nan, result)
    elif op.type in ("LogSoftmax", "Softmax"):
        # One NaN must fill its row. In attention, the matmul that follows does that.
        is_last = op.attributes["axis"] == op.inputs[0].rank - 1
        if not (is_last and _only_weighs(op.outputs[0], readers)):
            axes = [op.attributes["axis"]]
            has_nan = node("ReduceLogicalOr", is_nan(result), axes, keep_dims=True)
            result = node("Select", has_nan, math.nan, result)
    return result
