"""Assertions that arithmetic on rank-0 tensors gave what Python's numbers would."""

import math
from collections.abc import Sequence
from typing import Any

from offramp._compiler.importer.calls import aten
from offramp._compiler.importer.readers.table import name_of
from offramp._compiler.importer.translate.emitter import Emitter
from offramp._ir.graph import Named, Node
from offramp._ir.values import Value

_DIVISIONS = ("truediv", "floordiv", "mod")
_ROUNDINGS = ("floor", "ceil", "trunc")
_MAY_WRAP = ("add", "sub", "mul", "pow", "neg", "abs")
_MAY_BE_UNDEFINED = ("pow", "_sym_sqrt", "_sym_log2", "_sym_sin", "_sym_cos")
_TOO_LARGE = "a Python int does not fit 64 bits; compute it as a float"


def assert_as_python(
    emitter: Emitter, source: Node, op: Any, operands: Sequence[Value], result: Value
) -> None:
    """`result` is `op` of `operands`, and stands for the number that `source` computes."""
    name, origin = name_of(source), source.origin

    def emit(op: Any, dtype: str, *args: Any) -> Value:
        return emitter.tensor(op, Value(dtype, ()), origin, *args)

    def real(x: Value) -> Value:
        cast = {"self": x, "dtype": Named("dtype", "float64")}
        return emitter.tensor(aten._to_copy.default, Value("float64", ()), origin, **cast)

    def below(x: Value, limit: float) -> Value:
        return emit(aten.lt.Scalar, "bool", emit(aten.abs.default, "float64", x), limit)

    def require(condition: Value, message: str) -> None:
        if not (condition.is_constant and condition.data):
            args = {"self": condition, "assert_msg": message}
            emitter.add(Node("aten._assert_async.msg", args, (), origin, ordered=True))

    if name in _DIVISIONS:
        require(emit(aten.ne.Scalar, "bool", operands[1], 0), "division by zero")
    elif name in _ROUNDINGS and result.dtype == "float64":
        require(below(result, 2.0**63), _TOO_LARGE)
    elif name in _MAY_WRAP and result.dtype == "int64":
        # An integer that wraps is off by a multiple of 2 ** 64.
        estimate = emit(op, "float64", *map(real, operands))
        require(
            below(emit(aten.sub.Tensor, "float64", estimate, real(result)), 2.0**62), _TOO_LARGE
        )
    elif name in _MAY_BE_UNDEFINED and result.dtype == "float64":
        defined = below(result, math.inf)
        for operand in operands:
            # Python passes an infinity or a NaN on.
            defined = emit(aten.ge.Tensor, "bool", defined, below(operand, math.inf))
        require(defined, f"{name.removeprefix('_sym_')} of a Python number has no finite result")
