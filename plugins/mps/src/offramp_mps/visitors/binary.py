"""Arithmetic, comparisons and choices between two tensors."""

import functools
import operator
from collections.abc import Callable

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_mps.visitors.tensor import Tensor
from offramp_mps.vocabulary import BINARY

_NAMES = {
    "add": "addition",
    "sub": "subtraction",
    "mul": "multiplication",
    "div": "division",
    "atan2": "atan2",
    **{f"bitwise_{name}": f"bitwise{name.upper()}" for name in ("and", "or", "xor")},
}
_OF_BOOLS = {
    **dict.fromkeys(("logical_and", "bitwise_and", "mul", "minimum"), "logicalAND"),
    **dict.fromkeys(("logical_or", "bitwise_or", "add", "maximum"), "logicalOR"),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), "logicalXOR"),
}
_COMPARISONS = {
    "eq": "equal",
    "ne": "notEqual",
    "lt": "lessThan",
    "le": "lessThanOrEqualTo",
    "gt": "greaterThan",
    "ge": "greaterThanOrEqualTo",
}
_MOST_FACTORS = 8


def _opposed(rest: Tensor, other: Tensor) -> Tensor:
    return rest.differs(0) & ((rest < 0) ^ (other < 0))


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    # Apple does not say which operand's sign `modulo` takes. This is right for either.
    if a.is_float:
        rest = a.op("absolute").binary("modulo", b.op("absolute"))
        return rest.unless(a.op("signbit"), rest.op("negative"))
    rest = a.binary("modulo", b)
    return rest.unless(_opposed(rest, a), rest - b)


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = _fmod(a, b)
    return rest.unless(_opposed(rest, b), rest + b)


def _trunc_divide(a: Tensor, b: Tensor) -> Tensor:
    # Nor does it say how integer division rounds, so that is only asked for exact quotients.
    return (a / b).op("truncate") if a.is_float else (a - _fmod(a, b)) / b


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    # Not floor(a / b): that quotient may round up to a whole number, as 1 / 0.1 does.
    rest = _fmod(a, b)
    whole = (a - rest) / b
    whole = whole.unless(_opposed(rest, b), whole - 1)
    if not a.is_float:
        return whole
    quotient = a / b
    whole = whole.op("rint").unless(whole.equals(0), _copysign(whole, quotient))
    return whole.unless(b.equals(0), quotient)


def _copysign(a: Tensor, b: Tensor) -> Tensor:
    size = a.op("absolute")
    return size.unless(b.op("signbit"), size.op("negative"))


def _power(a: Tensor, b: Tensor) -> Tensor:
    if b.value.is_constant and b.value.numel == 1:
        exponent = b.value.data.item()
        if exponent in range(1, _MOST_FACTORS + 1):
            return functools.reduce(operator.mul, [a] * int(exponent))
    a.graph.require(a.is_float, f"integer powers need a constant exponent of 1 to {_MOST_FACTORS}")
    return a.binary("power", b)


def _divisor(b: Tensor) -> Tensor:
    if b.is_float or (b.value.is_constant and b.value.data.all()):
        return b
    zero = b.equals(0)
    return b.unless(zero, 1).guarded(zero, "integer division by zero")


_COMPOSED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "maximum": Tensor.maximum,
    "minimum": Tensor.minimum,
    "pow": _power,
    "copysign": _copysign,
    "prelu": lambda x, slope: (x * slope).unless(x > 0, x),
    "fmod": lambda a, b: _fmod(a, _divisor(b)),
    "remainder": lambda a, b: _remainder(a, _divisor(b)),
    "trunc_divide": lambda a, b: _trunc_divide(a, _divisor(b)),
    "floor_divide": lambda a, b: _floor_divide(a, _divisor(b)),
}


@register_node_visitor
def binary(node: ops.Binary, graph: Builder) -> None:
    a, b, function = Tensor.wide(graph, node.left), Tensor.wide(graph, node.right), node.function
    name = (_OF_BOOLS if a.dtype == "bool" else _NAMES).get(function, "")
    if a.dtype in BINARY.get(name, ()):
        result = a.binary(name, b)
    elif a.dtype != "bool" and function in _COMPOSED:
        result = _COMPOSED[function](a, b)
    else:
        graph.refuse(f"MPSGraph has no {function} of {node.left.dtype}")
    result.store(node.output)


@register_node_visitor
def compare(node: ops.Compare, graph: Builder) -> None:
    a, b = (Tensor.wide(graph, value).reducible() for value in (node.left, node.right))
    a.binary(_COMPARISONS[node.function], b).store(node.output)


@register_node_visitor
def where(node: ops.Where, graph: Builder) -> None:
    condition = Tensor(graph, node.condition).to("bool")
    Tensor(graph, node.if_false).unless(condition, Tensor(graph, node.if_true)).store(node.output)
