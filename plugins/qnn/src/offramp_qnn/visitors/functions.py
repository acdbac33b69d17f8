"""Functions of one float, built so that they hold over all of fp16's range.

Several of the NPU's own go wrong far from zero, and others it lacks.
"""

import math
from collections.abc import Callable
from functools import partial

from offramp.sdk import Builder, Value
from offramp_qnn.visitors.emit import SMALLEST, clamp, elementwise, pointwise

# 2 pi, as a part whose multiples fp16 holds exactly and the rest.
_TURN_HIGH = 6.25
_TURN_LOW = math.tau - _TURN_HIGH


def _scaled(graph: Builder, x: Value, factor: float, output: Value | None = None) -> Value:
    return elementwise(graph, "Multiply", x, factor, output=output)


def _neuron(type: str, graph: Builder, x: Value, output: Value | None = None) -> Value:
    return pointwise(graph, type, [x], output)


def _tanh(graph: Builder, x: Value, output: Value | None = None) -> Value:
    return _neuron("Tanh", graph, x, output)


def _sigmoid(graph: Builder, x: Value, output: Value | None = None) -> Value:
    """The native op is only good to 5e-4 absolute, which loses small probabilities."""
    odds = elementwise(graph, "Exp", clamp(graph, x, -18, 9))
    return elementwise(graph, "Divide", odds, elementwise(graph, "Add", odds, 1), output=output)


def exp(graph: Builder, x: Value, output: Value | None = None) -> Value:
    # The native op gives 131008 for -1000, and 0 for 100.
    return elementwise(graph, "Exp", clamp(graph, x, -18, 12), output=output)


def undefined_where(
    graph: Builder, test: str, x: Value, y: Value, output: Value | None = None, sign: int = 1
) -> Value:
    """`y`, saturated where `x` compares so with 0. There the native ops give plausible numbers."""
    outside = elementwise(graph, test, x, 0)
    return elementwise(graph, "Select", outside, sign * math.inf, y, output=output)


def log(graph: Builder, x: Value, output: Value | None = None, base: float = math.e) -> Value:
    logs = elementwise(graph, "Log", elementwise(graph, "Maximum", x, SMALLEST))
    logs = logs if base == math.e else _scaled(graph, logs, 1 / math.log(base))
    return undefined_where(graph, "LessEqual", x, logs, output, sign=-1)


def _rsqrt(graph: Builder, x: Value, output: Value) -> Value:
    return undefined_where(graph, "Equal", x, elementwise(graph, "Rsqrt", x), output)


def divide(graph: Builder, x: Value | float, y: Value, output: Value | None = None) -> Value:
    """The native op takes `1 / y` in fp16, which gives 0 for a large `y` and saturates for a tiny
    one. Scaling both sides by `1 / sqrt(abs(y))` keeps the divisor in the middle of the range.
    """
    scale = elementwise(graph, "Rsqrt", elementwise(graph, "Abs", y))
    sides = (elementwise(graph, "Multiply", side, scale) for side in (x, y))
    return undefined_where(graph, "Equal", y, elementwise(graph, "Divide", *sides), output)


def _periodic(name: str, graph: Builder, x: Value, output: Value) -> Value:
    """The native ops lose 1e-2 by `x = 9`, so whole turns are taken off first."""
    turns = elementwise(graph, "Round", _scaled(graph, x, 1 / math.tau))
    for part in (_TURN_HIGH, _TURN_LOW):
        x = elementwise(graph, "Subtract", x, _scaled(graph, turns, part))
    return elementwise(graph, name, x, output=output)


def _atan(graph: Builder, x: Value, output: Value) -> Value:
    # The native op saturates for large arguments.
    return elementwise(graph, "Atan", clamp(graph, x, -4096, 4096), output=output)


def _expm1(graph: Builder, x: Value, output: Value) -> Value:
    """`tanh(x / 2) * (exp(x) + 1)`, which does not cancel near zero."""
    half = _tanh(graph, _scaled(graph, x, 0.5))
    return elementwise(
        graph, "Multiply", half, elementwise(graph, "Add", exp(graph, x), 1), output=output
    )


def _log1p(graph: Builder, x: Value, output: Value) -> Value:
    """Near zero, where `1 + x` would round `x` away, three terms of the series."""
    series = elementwise(graph, "Add", _scaled(graph, x, 1 / 3), -1 / 2)
    series = elementwise(graph, "Add", elementwise(graph, "Multiply", series, x), 1)
    series = elementwise(graph, "Multiply", series, x)
    near = elementwise(graph, "Less", elementwise(graph, "Abs", x), 1 / 8)
    far = log(graph, elementwise(graph, "Add", x, 1))
    return elementwise(graph, "Select", near, series, far, output=output)


def _cosh(graph: Builder, x: Value, output: Value | None = None) -> Value:
    halves = [_scaled(graph, exp(graph, y), 0.5) for y in (x, elementwise(graph, "Neg", x))]
    return elementwise(graph, "Add", *halves, output=output)


def _sinh(graph: Builder, x: Value, output: Value) -> Value:
    return elementwise(graph, "Multiply", _tanh(graph, x), _cosh(graph, x), output=output)


def _odd_cubic(graph: Builder, x: Value, linear: float, cubic: float) -> Value:
    """`linear * x + cubic * x ** 3`, as far out as a tanh of it still changes."""
    x = clamp(graph, x, -8, 8)
    square = elementwise(graph, "Multiply", x, x)
    factor = elementwise(graph, "Add", _scaled(graph, square, cubic), linear)
    return elementwise(graph, "Multiply", x, factor)


def _erf(graph: Builder, x: Value, output: Value) -> Value:
    """A fit that is within 4e-4, which is below fp16's own step at 1."""
    return _tanh(graph, _odd_cubic(graph, x, 2 / math.sqrt(math.pi), 0.10277), output)


def _gelu_tanh(graph: Builder, x: Value, output: Value) -> Value:
    slope = 2 * math.sqrt(2 / math.pi)
    gate = _sigmoid(graph, _odd_cubic(graph, x, slope, slope * 0.044715))
    return elementwise(graph, "Multiply", x, gate, output=output)


def _hardsigmoid(graph: Builder, x: Value, output: Value) -> Value:
    return pointwise(graph, "ElementWiseNeuron", [x], output, operation=2, alpha=1 / 6, beta=0.5)


FUNCTIONS: dict[str, Callable[[Builder, Value, Value], Value]] = {
    "abs": partial(_neuron, "ElementWiseAbs"),
    "atan": _atan,
    "cos": partial(_periodic, "Cos"),
    "cosh": _cosh,
    "erf": _erf,
    "exp": exp,
    "exp2": lambda graph, x, output: exp(graph, _scaled(graph, x, math.log(2)), output),
    "expm1": _expm1,
    "gelu": partial(_neuron, "Gelu"),
    "gelu_tanh": _gelu_tanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": partial(_neuron, "HardSwish"),
    "log": log,
    "log10": partial(log, base=10),
    "log1p": _log1p,
    "log2": partial(log, base=2),
    "neg": partial(_neuron, "ElementWiseNeg"),
    "reciprocal": lambda graph, x, output: divide(graph, 1, x, output),
    "rsqrt": _rsqrt,
    "sigmoid": _sigmoid,
    "sin": partial(_periodic, "Sin"),
    "sinh": _sinh,
    "sqrt": partial(_neuron, "ElementWiseSquareRoot"),
    "square": lambda graph, x, output: elementwise(graph, "Multiply", x, x, output=output),
    "tanh": _tanh,
}
