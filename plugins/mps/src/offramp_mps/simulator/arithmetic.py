"""MPSGraph's elementwise operations, reductions and matmul."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from offramp.sdk import Array, kernels
from offramp_mps.simulator.bridge import Constant, Methods, Object
from offramp_mps.simulator.tensors import (
    ANY,
    FLOATS,
    INDICES,
    INTEGERS,
    NUMBERS,
    check_axes,
    graph_method,
    kind,
    kind_of,
    node,
    producers,
    require,
    shape,
)

METHODS: Methods = {}
_method = functools.partial(graph_method, METHODS)
_Table = dict[tuple[str, ...], dict[str, Any]]


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else a // b


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Accumulate in float64: NumPy's sequential sum is less accurate than a GPU's tree sum."""

    def compute(x: Array, axis: Any, **options: Any) -> Any:
        return function(x, axis, np.float64 if x.dtype.kind == "f" else None, **options)

    return compute


_UNARY: _Table = {
    FLOATS: {
        **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
        **{f"a{f}": getattr(np, f"arc{f}") for f in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
        **{name: getattr(np, name) for name in ("floor", "ceil", "rint", "reciprocal", "signbit")},
        "exponent": np.exp,
        "exponentBase2": np.exp2,
        "logarithm": np.log,
        "logarithmBase2": np.log2,
        "logarithmBase10": np.log10,
        "squareRoot": np.sqrt,
        "reverseSquareRoot": lambda x: 1 / np.sqrt(x),
        "erf": kernels.erf,
        "sigmoid": kernels.sigmoid,
        "truncate": np.trunc,
        "isNaN": np.isnan,
        "isInfinite": np.isinf,
    },
    NUMBERS: {"absolute": np.abs, "negative": np.negative, "sign": lambda x: (x > 0) * 1 - (x < 0)},
    INTEGERS: {"bitwiseNOT": np.invert},
    ("Bool",): {"not": np.logical_not},
    ANY: {"identity": lambda x: x},
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "equal": np.equal,
    "notEqual": np.not_equal,
    "lessThan": np.less,
    "lessThanOrEqualTo": np.less_equal,
    "greaterThan": np.greater,
    "greaterThanOrEqualTo": np.greater_equal,
}
_BINARY: _Table = {
    NUMBERS: {
        "addition": np.add,
        "subtraction": np.subtract,
        "multiplication": np.multiply,
        "division": _divide,
        "modulo": np.mod,
        "maximum": np.fmax,
        "minimum": np.fmin,
        **_COMPARISONS,
    },
    FLOATS: {
        # `np.power` takes a square root for a scalar exponent of 0.5, which is wrong at -inf.
        "power": lambda a, b: np.float_power(a, b).astype(a.dtype),
        "atan2": np.arctan2,
        "maximumWithNaNPropagation": np.maximum,
        "minimumWithNaNPropagation": np.minimum,
    },
    INTEGERS: {f"bitwise{f}": getattr(np, f"bitwise_{f.lower()}") for f in ("AND", "OR", "XOR")},
    INDICES: {"bitwiseLeftShift": np.left_shift, "bitwiseRightShift": np.right_shift},
    ("Bool",): {f"logical{f}": getattr(np, f"logical_{f.lower()}") for f in ("AND", "OR", "XOR")},
}
_REDUCTIONS: _Table = {
    (*FLOATS, *INDICES): {
        "reductionSumWithTensor": _in_float64(np.sum),
        "reductionProductWithTensor": np.prod,
        "reductionMaximumWithTensor": np.fmax.reduce,
        "reductionMinimumWithTensor": np.fmin.reduce,
    },
    FLOATS: {
        "reductionMaximumPropagateNaNWithTensor": np.max,
        "reductionMinimumPropagateNaNWithTensor": np.min,
        "meanOfTensor": _in_float64(np.mean),
    },
}
_SCANS: _Table = {
    (*FLOATS, *INDICES): {"cumulativeSum": _in_float64(np.cumsum), "cumulativeProduct": np.cumprod},
    FLOATS: {"softMax": kernels.softmax},
}


def _elementwise(
    name: str, allowed: Collection[str], function: Callable[..., Any], graph: Object, *xs: Object
) -> Object:
    operands = kind(allowed, *xs)
    if name == "addition":
        fused = any(producers(x, "matrixMultiplication", ("reshape",)) for x in xs)
        require(not fused, "the fused matmul and addition drops the addend on macOS 26")
    is_test = name in (*_COMPARISONS, "isNaN", "isInfinite", "signbit")
    sizes = np.broadcast_shapes(*map(shape, xs))
    return node(graph, "Bool" if is_test else operands, sizes, function, *xs)


def _reduced(x: Object, axes: list[int]) -> tuple[int, ...]:
    check_axes(x, axes, minor=True)
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape(x)))


def _reduction(
    _: str,
    allowed: Collection[str],
    function: Callable[..., Any],
    graph: Object,
    x: Object,
    axes: list[int],
) -> Object:
    compute = functools.partial(function, axis=tuple(axes), keepdims=True)
    return node(graph, kind(allowed, x), _reduced(x, axes), compute, x)


def _scan(
    _: str,
    allowed: Collection[str],
    function: Callable[..., Any],
    graph: Object,
    x: Object,
    axis: int,
) -> Object:
    check_axes(x, [axis], minor=True)
    return node(graph, kind(allowed, x), shape(x), lambda a: function(a, axis), x)


def _register(table: _Table, suffix: str, build: Callable[..., Object]) -> None:
    for allowed, functions in table.items():
        for name, function in functions.items():
            _method(name + suffix)(functools.partial(build, name, allowed, function))


_register(_UNARY, "WithTensor:", _elementwise)
_register(_BINARY, "WithPrimaryTensor:secondaryTensor:", _elementwise)
_register(_REDUCTIONS, ":axes:", _reduction)
_register(_SCANS, "WithTensor:axis:", _scan)


@_method("selectWithPredicateTensor:truePredicateTensor:falsePredicateTensor:")
def _select(graph: Object, predicate: Object, a: Object, b: Object) -> Object:
    kind(("Bool",), predicate)
    sizes = np.broadcast_shapes(shape(predicate), shape(a), shape(b))
    return node(graph, kind(ANY, a, b), sizes, np.where, predicate, a, b)


def _to_bfloat16(x: Array) -> Array:
    bits = x.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(x), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


@_method("castTensor:toType:")
def _cast(graph: Object, x: Object, data_type: Constant) -> Object:
    source, target = kind(ANY, x), kind_of(data_type)

    def compute(a: Array) -> Array:
        if source == "BFloat16":
            a = (a.astype(np.uint32) << 16).view(np.float32)
        return _to_bfloat16(a) if target == "BFloat16" else a

    return node(graph, target, shape(x), compute, x)


@_method("dequantizeTensor:scaleTensor:zeroPoint:dataType:axis:")
def _dequantize(
    graph: Object, x: Object, scale: Object, zero: float, data_type: Constant, axis: int
) -> Object:
    kind(("Int8", "UInt8"), x)
    check_axes(x, [axis])
    require(shape(scale) == (shape(x)[axis],), "the scales do not fit the axis")
    require(kind(FLOATS, scale) == kind_of(data_type), "the scales have another type")
    spread = (-1, *[1] * (len(shape(x)) - axis - 1))

    def compute(a: Array, scales: Array) -> Any:
        return (a.astype(scales.dtype) - zero) * scales.reshape(spread)

    return node(graph, kind_of(data_type), shape(x), compute, x, scale)


@_method("varianceOfTensor:meanTensor:axes:")
def _variance(graph: Object, x: Object, mean: Object, axes: list[int]) -> Object:
    require(shape(mean) == _reduced(x, axes), "the mean has another shape")

    def compute(a: Array, centre: Array) -> Any:
        return np.square(a - centre).mean(tuple(axes), np.float64, keepdims=True)

    return node(graph, kind(FLOATS, x, mean), shape(mean), compute, x, mean)


@_method("normalizationWithTensor:meanTensor:varianceTensor:gammaTensor:betaTensor:epsilon:")
def _normalization(
    graph: Object, x: Object, mean: Object, variance: Object, gamma: None, beta: None, eps: float
) -> Object:
    require(gamma is None and beta is None, "gamma and beta are not simulated")
    operands = x, mean, variance
    sizes = np.broadcast_shapes(*map(shape, operands))
    return node(
        graph, kind(FLOATS, *operands), sizes, lambda a, m, v: (a - m) / np.sqrt(v + eps), *operands
    )


def _top_k(largest: bool, graph: Object, x: Object, axis: int, k: int) -> tuple[Object, Object]:
    check_axes(x, [axis], minor=True)
    require(k <= shape(x)[axis], "k is larger than the axis")
    sizes = (*shape(x)[:axis], k, *shape(x)[axis + 1 :])

    def places(a: Array) -> Array:
        numbers = np.where(np.isnan(a), -np.inf, a) if a.dtype.kind == "f" else a
        return kernels.top_k(numbers, k, axis, largest=largest)[1]

    indices = node(graph, "Int32", sizes, places, x)
    take = functools.partial(np.take_along_axis, axis=axis)
    return node(graph, kind((*FLOATS, *INDICES), x), sizes, take, x, indices), indices


_method("topKWithSourceTensor:axis:k:")(functools.partial(_top_k, True))
_method("bottomKWithSourceTensor:axis:k:")(functools.partial(_top_k, False))


@_method("matrixMultiplicationWithPrimaryTensor:secondaryTensor:")
def _matmul(graph: Object, a: Object, b: Object) -> Object:
    (*left, rows, inner), (*right, depth, columns) = shape(a), shape(b)
    require(inner == depth, "the contracting dimensions differ")
    require(max(rows, columns) <= 2**15, "a side above 32768 gives wrong results")
    require(depth < 32767 or min(rows, columns) < 16, "M1 and M2 read past a depth of 32767")
    for reshaped in producers(a, "reshape"):
        source = shape(reshaped.fields["operands"][0])
        require(len(source) <= 4 or source.count(1) < 2, "macOS 27 cannot fuse this reshape")
    for weights in producers(a, "softMax", ("reshape",)):
        between = ("reshape", "multiplication", "division", "addition")
        fused = producers(weights.fields["operands"][0], "matrixMultiplication", between)
        require(not fused, "the fused attention of macOS 15 and later gives wrong results")
    require(max(len(left), len(right)) <= 2, "a product of rank 5 or more")
    sizes = (*np.broadcast_shapes(tuple(left), tuple(right)), rows, columns)
    return node(graph, kind(FLOATS, a, b), sizes, functools.partial(np.matmul, dtype="f4"), a, b)
