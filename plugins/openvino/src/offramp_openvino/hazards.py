"""Keeps the NaN and infinities that OpenVINO's kernels lose, only where they can occur.

Such a guard stops a fusion, so each value gets a degree: its magnitude is about the inputs' to that
power. Inputs and constants are checked to be below 1e9, so up to degree 2 a value is finite. Above
that, and after a function with poles or a limited domain, it is `UNBOUNDED` and may be NaN.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from offramp.sdk import Array, Op, Value
from offramp_openvino.binding import node

# The operations that read each value, and none for an output of the partition.
Readers = Mapping[Value, Sequence[Op]]
UNBOUNDED = math.inf
_BOUNDED = {"Cos", "Erf", "HSigmoid", "MVN", "RMS", "Sigmoid", "Sin", "Softmax", "Tanh"}
_PARTIAL = {"Acos", "Acosh", "Asin", "Atanh", "Cosh", "Exp", "Log", "Power", "ReduceProd"}
_PARTIAL |= {"Sinh", "Sqrt", "Tan"}
_PRODUCTS = {"Convolution", "ConvolutionBackpropData", "MatMul", "Multiply", "PRelu"}
_PRODUCTS |= {"GroupConvolution", "GroupConvolutionBackpropData"}


def is_moderate(array: Array) -> bool:
    """Whether it is finite, and its norm is below 1e9."""
    return array.dtype != np.float32 or bool(np.vdot(array, array) < 1e18)


def degree_of(op: Op, degrees: Sequence[float]) -> float:
    if op.outputs[0].dtype != "float32":
        return 0
    degree = sum(degrees) if op.type in _PRODUCTS else max(degrees, default=0)
    if op.type in _PARTIAL or degree > 2 or op.attributes.get("eps", 1) <= 0:
        return UNBOUNDED
    if op.type == "Divide":
        divisor = op.inputs[1]
        return degree if divisor.is_constant and np.abs(divisor.data).min() > 1e-9 else UNBOUNDED
    return 0 if op.type in _BOUNDED else degree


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
            result = node("Select", node("IsNaN", operand), operand, result)
    elif op.type in ("MaxPool", "ReduceMax", "ReduceMin"):
        # These drop NaN, and start from the lowest or the largest float. So they run again on
        # flags, in which NaN wins over a number, and a number over the infinity that must lose.
        sign = -1 if op.type == "ReduceMin" else 1
        flags = node("Select", node("Equal", x, -sign * math.inf), 0, sign)
        flags = make(node("Select", node("IsNaN", x), 2 * sign, flags), *others)
        result = node("Select", node("Equal", flags, 0), -sign * math.inf, result)
        result = node("Select", node("Equal", flags, 2 * sign), math.nan, result)
    elif op.type == "MVN":
        # Squares that overflow give zeros here, and NaN in PyTorch.
        overflows = node("IsInf", node("Multiply", x, x))
        overflows = node("ReduceLogicalOr", overflows, *others, keep_dims=True)
        result = node("Select", overflows, math.nan, result)
    elif op.type in ("LogSoftmax", "Softmax"):
        # One NaN must fill its row. In attention, the matmul that follows does that.
        is_last = op.attributes["axis"] == op.inputs[0].rank - 1
        if not (is_last and _only_weighs(op.outputs[0], readers)):
            axes = [op.attributes["axis"]]
            has_nan = node("ReduceLogicalOr", node("IsNaN", result), axes, keep_dims=True)
            result = node("Select", has_nan, math.nan, result)
    return result
