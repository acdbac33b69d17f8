"""Dtype and shape rules for every operation that a payload may hold.

MPSGraph aborts the process on a bad dtype or shape, and a payload may have been edited, so nothing
reaches it unchecked. A rule takes the declared result, the operands and the attributes, and returns
the types that the results must have.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from offramp.sdk import FormatError, Op
from offramp_mps import vocabulary
from offramp_mps.limits import KERNEL_RANK
from offramp_mps.vocabulary import BOOL, DATA_TYPES, FLOAT, INDEX

Ints = tuple[int, ...]


class Type(NamedTuple):
    dtype: str
    shape: Ints

    def with_shape(self, shape: Sequence[int]) -> "Type":
        return Type(self.dtype, tuple(shape))

    def with_axis(self, axis: int, *sizes: int) -> "Type":
        """This type with `sizes` in the place of one axis."""
        _expect(axis < len(self.shape), f"axis {axis} is out of range")
        return self.with_shape((*self.shape[:axis], *sizes, *self.shape[axis + 1 :]))


def check(op: Op) -> None:
    """Raise `FormatError` unless the operation, whose sizes are all known, is well formed."""
    operands = [Type(value.dtype, value.fixed_shape) for value in op.inputs]
    results = [Type(value.dtype, value.fixed_shape) for value in op.outputs]
    try:
        _expect(op.type in _RULES, "there is no such operation")
        for dtype, shape in operands + results:
            _expect(dtype in DATA_TYPES and min(shape) > 0, f"MPSGraph has no {dtype}{list(shape)}")
        for name, attribute in op.attributes.items():
            _expect(name in _ATTRIBUTES and _ATTRIBUTES[name](attribute), f"{name}={attribute!r}")
        found = _RULES[op.type](results[0], *operands, **op.attributes)
        _expect(results == ([found] if isinstance(found, Type) else found), f"it gives {found}")
    except (TypeError, ValueError) as error:
        raise FormatError(
            f"the MPS payload is damaged: {op.type!r} from {list(op.inputs)} to "
            f"{list(op.outputs)}: {error}; lower the model again"
        ) from error


def _expect(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _int_from(minimum: int) -> Callable[[Any], bool]:
    return lambda item: type(item) is int and minimum <= item < 2**31


def _ints_from(minimum: int) -> Callable[[Any], bool]:
    return lambda items: type(items) is tuple and all(map(_int_from(minimum), items))


_ATTRIBUTES: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("axis", "start"), _int_from(0)),
    **dict.fromkeys(("step", "groups", "blockSize"), _int_from(1)),
    **dict.fromkeys(("axes", "permutation", "padding"), _ints_from(0)),
    **dict.fromkeys(("kernel", "strides", "dilations"), _ints_from(1)),
    **dict.fromkeys(
        ("alignCorners", "includeZeroPad", "transposeSecondary"), lambda item: type(item) is bool
    ),
    "epsilon": lambda item: type(item) is float,
    "value": lambda item: type(item) is int and -(2**63) <= item < 2**63,
    "mode": lambda item: item in ("Set", "Add"),
    "fault": lambda item: type(item) is str,
}


def _expect_dtype(dtypes: Collection[str], first: Type, *others: Type) -> None:
    _expect(first.dtype in dtypes, f"it does not take {first.dtype}")
    _expect(all(other.dtype == first.dtype for other in others), "its operands differ in dtype")


def _expect_rank(ranks: Collection[int], first: Type, *others: Type) -> None:
    _expect(len(first.shape) in ranks, f"it does not take rank {len(first.shape)}")
    _expect(all(len(x.shape) == len(first.shape) for x in others), "its operands differ in rank")


def _broadcast(*operands: Type) -> Ints:
    return np.broadcast_shapes(*(operand.shape for operand in operands))


def _elementwise(name: str, count: int, dtypes: Collection[str], _: Type, *xs: Type) -> Type:
    _expect(len(xs) == count, f"it takes {count} operands")
    _expect_dtype(dtypes, *xs)
    return Type("bool" if name in vocabulary.RETURNS_BOOL else xs[0].dtype, _broadcast(*xs))


def _select(_: Type, predicate: Type, a: Type, b: Type) -> Type:
    _expect_dtype(BOOL, predicate)
    _expect_dtype(DATA_TYPES, a, b)
    return a.with_shape(_broadcast(predicate, a, b))


def _guard(_: Type, x: Type, failed: Type, *, fault: str) -> Type:
    _expect(failed == ("int32", (1,)), "its flag must be one int32")
    return x


def _dequantize(_: Type, x: Type, scale: Type) -> Type:
    _expect_dtype(("int8",), x)
    _expect(scale == ("float32", x.shape[:1]), "it takes one float32 scale for each row")
    return scale.with_shape(x.shape)


def _reshape(out: Type, x: Type) -> Type:
    _expect(math.prod(out.shape) == math.prod(x.shape), "the element counts differ")
    return x.with_shape(out.shape)


def _transpose(_: Type, x: Type, *, permutation: Ints) -> Type:
    _expect(sorted(permutation) == list(range(len(x.shape))), f"permutation={permutation}")
    return x.with_shape([x.shape[axis] for axis in permutation])


def _slice(out: Type, x: Type, *, axis: int, start: int, step: int) -> Type:
    _expect(out.with_axis(axis) == x.with_axis(axis), "it changes another axis")
    _expect(start + (out.shape[axis] - 1) * step < x.shape[axis], "it reads past the end")
    return out


def _concat(out: Type, *xs: Type, axis: int) -> Type:
    _expect(
        all(x.with_axis(axis) == out.with_axis(axis) for x in xs),
        "its operands differ off the axis",
    )
    return out.with_axis(axis, sum(x.shape[axis] for x in xs))


def _reverse(_: Type, x: Type, *, axes: Ints) -> Type:
    _expect(axes and len(set(axes)) == len(axes) and max(axes) < len(x.shape), f"axes={axes}")
    return x


def _depth_to_space(_: Type, x: Type, *, blockSize: int) -> Type:
    _expect_rank((4,), x)
    batch, depth, height, width = x.shape
    _expect(depth % blockSize**2 == 0, "the channels do not fill the blocks")
    return x.with_shape((batch, depth // blockSize**2, height * blockSize, width * blockSize))


def _gather(_: Type, x: Type, indices: Type, *, axis: int) -> Type:
    _expect_dtype(INDEX, indices)
    return x.with_axis(axis, *indices.shape)


def _gather_along_axis(_: Type, x: Type, indices: Type, *, axis: int) -> Type:
    _expect_dtype(INDEX, indices)
    _expect(
        x.with_axis(axis).shape == indices.with_axis(axis).shape, "the sizes differ off the axis"
    )
    return x.with_shape(indices.shape)


def _scatter(out: Type, x: Type, updates: Type, indices: Type, *, axis: int, mode: str) -> Type:
    _expect_dtype(("float32",), x)
    _expect_rank((1,), indices)
    _expect(updates == _gather(out, x, indices, axis=axis), "the updates do not fit the indices")
    return x


def _reduction(dtypes: Collection[str], out: Type, x: Type, *, axes: Ints) -> Type:
    _expect_dtype(dtypes, x)
    _expect_rank(range(KERNEL_RANK + 1), x)
    _reverse(out, x, axes=axes)
    return x.with_shape([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def _variance(out: Type, x: Type, mean: Type, *, axes: Ints) -> Type:
    _expect(mean == _reduction(FLOAT, out, x, axes=axes), "the mean is over other axes")
    return mean


def _normalization(_: Type, x: Type, mean: Type, variance: Type, *, epsilon: float) -> Type:
    _expect_dtype(FLOAT, x, mean, variance)
    _expect_rank(range(KERNEL_RANK + 1), x, mean, variance)
    _expect(_broadcast(x, mean, variance) == x.shape, "the statistics are larger than the input")
    return x


def _scan(dtypes: Collection[str], out: Type, x: Type, *, axis: int) -> Type:
    _reduction(dtypes, out, x, axes=(axis,))
    return x


def _top_k(out: Type, x: Type, *, axis: int) -> list[Type]:
    _scan(FLOAT | INDEX, out, x, axis=axis)
    return [_slice(out, x, axis=axis, start=0, step=1), Type("int32", out.shape)]


def _matmul(_: Type, a: Type, b: Type, *, transposeSecondary: bool) -> Type:
    _expect_dtype(FLOAT, a, b)
    _expect_rank(range(2, KERNEL_RANK + 1), a, b)
    depth, columns = b.shape[:-3:-1] if transposeSecondary else b.shape[-2:]
    _expect(a.shape[-1] == depth, "the inner sizes differ")
    return a.with_shape((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], columns))


def _windows(x: Type, kernel: Ints, *, strides: Ints, dilations: Ints, padding: Ints) -> list[int]:
    """The output size of each spatial axis. `padding` is flat: before and after for each axis."""
    axes = zip(x.shape[2:], kernel, strides, dilations, padding[::2], padding[1::2], strict=True)
    return [(n + a + b - d * (k - 1) - 1) // s + 1 for n, k, s, d, a, b in axes]


def _convolution(_: Type, x: Type, weights: Type, *, groups: int, **window: Ints) -> Type:
    _expect_dtype(FLOAT, x, weights)
    _expect_rank((4, 5), x, weights)
    filters, depth = weights.shape[:2]
    _expect(x.shape[1] == depth * groups and filters % groups == 0, "the channels do not fit")
    return x.with_shape((x.shape[0], filters, *_windows(x, weights.shape[2:], **window)))


def _data_gradient(out: Type, x: Type, weights: Type, **attributes: Any) -> Type:
    _expect(len(x.shape) == 4 or x.dtype == "float32", "three axes need float32")
    _expect(
        _convolution(x, out, weights, **attributes) == x, "the forward convolution does not fit"
    )
    return out


def _depthwise(out: Type, x: Type, weights: Type, **window: Ints) -> Type:
    _expect_rank((4,), x, weights)
    _expect(weights.shape[:2] == (1, x.shape[1]), "the channels do not fit")
    swapped = weights.with_shape((x.shape[1], 1, *weights.shape[2:]))
    return _convolution(out, x, swapped, groups=x.shape[1], **window)


def _pooling(_: Type, x: Type, *, kernel: Ints, **window: Ints) -> Type:
    _expect_dtype(FLOAT, x)
    _expect_rank((4,), x)
    return x.with_shape((*x.shape[:2], *_windows(x, kernel, **window)))


def _average_pooling(out: Type, x: Type, *, includeZeroPad: bool, **window: Ints) -> Type:
    _expect(window.get("dilations") == (1, 1), "it has no dilation")
    return _pooling(out, x, **window)


def _pooling_with_indices(out: Type, x: Type, **window: Ints) -> list[Type]:
    return [_pooling(out, x, **window), Type("int32", out.shape)]


def _resize(out: Type, x: Type) -> Type:
    _expect_dtype(FLOAT, x)
    _expect_rank((4,), x, out)
    return x.with_shape(x.shape[:2] + out.shape[2:])


_RULES: dict[str, Callable[..., Type | list[Type]]] = {
    **{name: functools.partial(_elementwise, name, 1, t) for name, t in vocabulary.UNARY.items()},
    **{name: functools.partial(_elementwise, name, 2, t) for name, t in vocabulary.BINARY.items()},
    **{name: functools.partial(_reduction, t) for name, t in vocabulary.REDUCTIONS.items()},
    **{name: functools.partial(_scan, t) for name, t in vocabulary.SCANS.items()},
    "select": _select,
    "cast": lambda out, x: out.with_shape(x.shape),
    "dequantize": _dequantize,
    "guard": _guard,
    "size": lambda out, *, value: Type("int64", (1,)),
    "coordinate": lambda out: Type("int32", out.shape[:1]),
    "reshape": _reshape,
    "broadcast": lambda out, x: x.with_shape(_broadcast(x, out)),
    "transpose": _transpose,
    "slice": _slice,
    "concat": _concat,
    "reverse": _reverse,
    "depthToSpace": _depth_to_space,
    "gather": _gather,
    "gatherAlongAxis": _gather_along_axis,
    "scatter": _scatter,
    "mean": functools.partial(_reduction, FLOAT),
    "variance": _variance,
    "normalization": _normalization,
    "topK": _top_k,
    "bottomK": _top_k,
    "matrixMultiplication": _matmul,
    "convolution": _convolution,
    "convolutionDataGradient": _data_gradient,
    "depthwiseConvolution": _depthwise,
    "maxPooling": _pooling,
    "maxPoolingReturnIndices": _pooling_with_indices,
    "avgPooling": _average_pooling,
    "resizeNearest": _resize,
    "resizeBilinear": lambda out, x, *, alignCorners: _resize(out, x),
}
