"""Ops whose result jumps, on the types that the NPU holds exactly: bool, int32 and float16.

It rounds float32 to fp16 first, and has no kernel for int64 but casts.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_qnn.visitors import emit
from offramp_qnn.visitors.emit import COMPARISONS, elementwise

_INT32 = np.iinfo("int32")
# From here on every fp16 number is whole.
_ALL_WHOLE = 1024


def require_exact(graph: Builder, value: Value, consequence: str) -> None:
    graph.require(value.dtype != "float32", f"rounding float32 to fp16 could {consequence}")
    emit.require_number(graph, value)


@register_node_visitor
def compare(node: ops.Compare, graph: Builder) -> None:
    left, right = (
        emit.cast(graph, side, "int32") if side.dtype == "bool" else side
        for side in (node.left, node.right)
    )
    require_exact(graph, left, "change a comparison's answer")
    finite = all(np.isfinite(side.data).all() for side in (left, right) if side.is_constant)
    graph.require(
        finite and node.left is not node.right, "a test for NaN or infinity, which the NPU lacks"
    )
    elementwise(graph, COMPARISONS[node.function], left, right, output=node.output)


@register_node_visitor
def arg_reduce(node: ops.ArgReduce, graph: Builder) -> None:
    require_exact(graph, node.input, "give another position")
    x, type = emit.around(graph, node.input, node.axis), f"Arg{node.function}"
    node.keepdim  # noqa: B018 (the output's shape already reflects it)
    outer, _, inner = x.fixed_shape
    if x.dtype == "int32":
        # The native op compares only the highest 24 bits.
        reduction = f"Reduce{node.function.title()}"
        extreme = graph.emit(reduction, [x], (outer, 1, inner), axes=(1,), keep_dims=True)
        x, type = emit.cast(graph, elementwise(graph, "Equal", x, extreme), "int32"), "Argmax"
    positions = graph.value((outer, inner), "int32")
    graph.add(type, [x], [positions], axis=1, keep_dims=False)
    graph.add("Cast", [graph.reshape(positions, node.output.shape)], [node.output])


@register_node_visitor
def cast(node: ops.Cast, graph: Builder) -> None:
    x, output = node.input, node.output
    if output.dtype in emit.FLOATS:
        if x.dtype in emit.FLOATS:
            emit.copy(graph, x, output)
        else:
            graph.require(x.dtype == "bool", "integers above 2048 are not exact in fp16")
            elementwise(graph, "Select", x, 1, 0, output=output)
        return
    if x.dtype != "bool" and (x.dtype, output.dtype) != ("int64", "int32"):
        require_exact(graph, x, f"give another {output.dtype}")
    if output.dtype == "bool":
        # The native cast looks only at the lowest byte of the whole part.
        elementwise(graph, "NotEqual", x, 0, output=output)
    elif output.dtype == "int32":
        emit.copy(graph, emit.cast(graph, x, "int32"), output)
    else:
        graph.require(x.dtype != "int32", "the NPU widens the least int32 to a positive number")
        # Merged into one, the two casts would round to nearest.
        whole = elementwise(graph, "Maximum", emit.cast(graph, x, "int32"), _INT32.min)
        graph.add("Cast", [whole], [output])


def _round(graph: Builder, x: Value) -> Value:
    # The native op adds 1 to whole numbers from 1024 to 2047.
    small = elementwise(graph, "Less", elementwise(graph, "Abs", x), _ALL_WHOLE)
    return elementwise(graph, "Select", small, elementwise(graph, "Round", x), x)


def _trunc(graph: Builder, x: Value) -> Value:
    up, down = (elementwise(graph, name, x) for name in ("Ceil", "Floor"))
    return elementwise(graph, "Select", elementwise(graph, "Less", x, 0), up, down)


def _flip_sign_bit(graph: Builder, x: Value) -> Value:
    up, down = (elementwise(graph, name, x, _INT32.min) for name in ("Subtract", "Add"))
    return elementwise(graph, "Select", elementwise(graph, "Less", x, 0), up, down)


def _wrapping(name: str, graph: Builder, left: Value, right: Value) -> Value:
    """Add or subtract modulo 2**32, as PyTorch does, where the native ops saturate.

    If the signs allow an overflow, they do not once the right side is moved by 2**31.
    """
    signs = [elementwise(graph, "Less", side, 0) for side in (left, right)]
    plain = elementwise(graph, name, left, right)
    moved = _flip_sign_bit(graph, elementwise(graph, name, left, _flip_sign_bit(graph, right)))
    choices = (plain, moved) if name == "Add" else (moved, plain)
    return elementwise(graph, "Select", elementwise(graph, "Xor", *signs), *choices)


def _negate(graph: Builder, x: Value) -> Value:
    """PyTorch leaves the least int32 as it is."""
    is_least = elementwise(graph, "Equal", x, _INT32.min)
    return elementwise(graph, "Select", is_least, x, elementwise(graph, "Subtract", 0, x))


def _abs(graph: Builder, x: Value) -> Value:
    return elementwise(graph, "Maximum", x, _negate(graph, x))


def _sign(graph: Builder, x: Value) -> Value:
    return elementwise(graph, "Minimum", elementwise(graph, "Maximum", x, -1), 1)


def _divided(name: str, graph: Builder, left: Value, right: Value) -> Value:
    """`Divide` truncates, and `Mod` takes the divisor's sign."""
    graph.require(
        right.is_constant and not np.isin(right.data, (0, -1)).any(),
        "the divisor must be a constant without 0 or -1: the NPU reports no faulty division",
    )
    return elementwise(graph, name, left, right)


def _fmod(graph: Builder, left: Value, right: Value) -> Value:
    multiple = elementwise(graph, "Multiply", _divided("Divide", graph, left, right), right)
    return elementwise(graph, "Subtract", left, multiple)


def _floor_divide(graph: Builder, left: Value, right: Value) -> Value:
    rests = _fmod(graph, left, right), _divided("Mod", graph, left, right)
    rounded_up = emit.cast(graph, elementwise(graph, "NotEqual", *rests), "int32")
    return elementwise(graph, "Subtract", _divided("Divide", graph, left, right), rounded_up)


def _native(name: str, graph: Builder, *operands: Value) -> Value:
    return elementwise(graph, name, *operands)


# By dtype and the function's name in `ops.Unary` or `ops.Binary`.
FUNCTIONS: dict[tuple[str, str], Callable[..., Value]] = {
    ("bool", "bitwise_not"): partial(_native, "Not"),
    ("bool", "logical_and"): partial(_native, "And"),
    ("bool", "logical_not"): partial(_native, "Not"),
    ("bool", "logical_or"): partial(_native, "Or"),
    ("bool", "logical_xor"): partial(_native, "Xor"),
    ("float16", "ceil"): partial(_native, "Ceil"),
    ("float16", "floor"): partial(_native, "Floor"),
    ("float16", "logical_not"): lambda graph, x: elementwise(graph, "Equal", x, 0),
    ("float16", "round"): _round,
    ("float16", "sign"): partial(_native, "Sign"),
    ("float16", "trunc"): _trunc,
    ("int32", "abs"): _abs,
    ("int32", "add"): partial(_wrapping, "Add"),
    ("int32", "bitwise_not"): lambda graph, x: elementwise(graph, "Subtract", -1, x),
    ("int32", "floor_divide"): _floor_divide,
    ("int32", "fmod"): _fmod,
    ("int32", "logical_not"): lambda graph, x: elementwise(graph, "Equal", x, 0),
    ("int32", "maximum"): partial(_native, "Maximum"),
    ("int32", "minimum"): partial(_native, "Minimum"),
    ("int32", "neg"): _negate,
    ("int32", "remainder"): partial(_divided, "Mod"),
    ("int32", "sign"): _sign,
    ("int32", "sub"): partial(_wrapping, "Subtract"),
    ("int32", "trunc_divide"): partial(_divided, "Divide"),
}
