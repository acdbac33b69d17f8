"""Discontinuous ops, on the dtypes that the NPU holds exactly: bool, int32 and float16.

It rounds float32 to fp16 first, and has no kernel for int64 but casts.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_qnn.visitors.tensor import FLOATS, Tensor, require_number

_INT32 = np.iinfo("int32")
# From here on every fp16 number is an integer.
_ALL_INTEGERS = 1024


def _require_exact(graph: Builder, value: Value, consequence: str) -> Tensor:
    graph.require(value.dtype != "float32", f"rounding float32 to fp16 could {consequence}")
    return require_number(graph, value)


@register_node_visitor
def compare(node: ops.Compare, graph: Builder) -> None:
    sides = [Tensor(graph, side) for side in (node.left, node.right)]
    left, right = (side.to("int32") if side.dtype == "bool" else side for side in sides)
    _require_exact(graph, left.value, "change a comparison's answer")
    finite = all(np.isfinite(side.value.data).all() for side in sides if side.is_constant)
    graph.require(
        finite and node.left is not node.right, "a test for NaN or infinity, which the NPU lacks"
    )
    left.binary(node.function, right).store(node.output)


@register_node_visitor
def arg_reduce(node: ops.ArgReduce, graph: Builder) -> None:
    x = _require_exact(graph, node.input, "give another position").around(node.axis)
    _ = node.keepdim  # The output's shape already reflects it.
    type = f"Arg{node.function}"
    if x.dtype == "int32":
        # The native op compares only the highest 24 bits.
        x, type = x.eq(x.reduce(node.function, [1])).to("int32"), "Argmax"
    positions = x.op(type, shape=x.resized(1), dtype="int32", axis=1, keep_dims=False)
    graph.add("Cast", [positions.reshape(node.output.shape).value], [node.output])


@register_node_visitor
def cast(node: ops.Cast, graph: Builder) -> None:
    x, output = Tensor(graph, node.input), node.output
    if output.dtype in FLOATS:
        if x.dtype in FLOATS:
            x.copy_to(output)
        else:
            graph.require(x.dtype == "bool", "integers above 2048 are not exact in fp16")
            x.like(1).where(x, 0).store(output)
        return
    if x.dtype != "bool" and (x.dtype, output.dtype) != ("int64", "int32"):
        _require_exact(graph, node.input, f"give another {output.dtype}")
    if output.dtype == "bool":
        # The native cast looks only at the lowest byte of the integer part.
        x.ne(0).store(output)
    elif output.dtype == "int32":
        x.to("int32").copy_to(output)
    else:
        graph.require(x.dtype != "int32", "the NPU widens the least int32 to a positive number")
        # Fused into one, the two casts would round to nearest.
        graph.add("Cast", [x.to("int32").maximum(_INT32.min).value], [output])


def _flip_sign_bit(x: Tensor) -> Tensor:
    return (x - _INT32.min).where(x < 0, x + _INT32.min)


def _wrapping(function: str, left: Tensor, right: Tensor) -> Tensor:
    """Add or subtract modulo 2**32, as PyTorch does, where the native ops saturate.

    If the signs allow an overflow, they do not once the right side is shifted by 2**31.
    """
    plain = left.binary(function, right)
    shifted = _flip_sign_bit(left.binary(function, _flip_sign_bit(right)))
    differ = (left < 0) ^ (right < 0)
    return plain.where(differ, shifted) if function == "add" else shifted.where(differ, plain)


def _negate(x: Tensor) -> Tensor:
    """PyTorch leaves the minimum int32 as it is."""
    return x.where(x.eq(_INT32.min), 0 - x)


def _divide(function: str, left: Tensor, right: Tensor) -> Tensor:
    """The native "div" truncates, and "remainder" takes the divisor's sign."""
    left.graph.require(
        right.is_constant and not np.isin(right.value.data, (0, -1)).any(),
        "the divisor must be a constant without 0 or -1: the NPU reports no faulty division",
    )
    return left.binary(function, right)


def _fmod(left: Tensor, right: Tensor) -> Tensor:
    return left - _divide("div", left, right) * right


def _floor_divide(left: Tensor, right: Tensor) -> Tensor:
    rounded_up = _fmod(left, right).ne(_divide("remainder", left, right))
    return left / right - rounded_up.to("int32")


# By dtype and the function's name in `ops.Unary` or `ops.Binary`.
FUNCTIONS: dict[tuple[str, str], Callable[..., Tensor]] = {
    ("bool", "bitwise_not"): lambda x: x.unary("logical_not"),
    ("bool", "logical_and"): lambda x, y: x & y,
    ("bool", "logical_not"): lambda x: x.unary("logical_not"),
    ("bool", "logical_or"): lambda x, y: x | y,
    ("bool", "logical_xor"): lambda x, y: x ^ y,
    ("float16", "ceil"): lambda x: x.unary("ceil"),
    ("float16", "floor"): lambda x: x.unary("floor"),
    ("float16", "logical_not"): lambda x: x.eq(0),
    # The native op adds 1 to the integers from 1024 to 2047.
    ("float16", "round"): lambda x: x.unary("round").where(abs(x) < _ALL_INTEGERS, x),
    ("float16", "sign"): lambda x: x.unary("sign"),
    ("float16", "trunc"): lambda x: x.unary("ceil").where(x < 0, x.unary("floor")),
    ("int32", "abs"): lambda x: x.maximum(_negate(x)),
    ("int32", "add"): partial(_wrapping, "add"),
    ("int32", "bitwise_not"): lambda x: -1 - x,
    ("int32", "floor_divide"): _floor_divide,
    ("int32", "fmod"): _fmod,
    ("int32", "logical_not"): lambda x: x.eq(0),
    ("int32", "maximum"): Tensor.maximum,
    ("int32", "minimum"): Tensor.minimum,
    ("int32", "neg"): _negate,
    ("int32", "remainder"): partial(_divide, "remainder"),
    ("int32", "sign"): lambda x: x.maximum(-1).minimum(1),
    ("int32", "sub"): partial(_wrapping, "sub"),
    ("int32", "trunc_divide"): partial(_divide, "div"),
}
