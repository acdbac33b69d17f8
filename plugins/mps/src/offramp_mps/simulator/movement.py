"""MPSGraph's shape operations, gathers and scatters."""

import functools
import math

import numpy as np

from offramp.sdk import Array, kernels
from offramp_mps.simulator.bridge import Constant, Methods, Object
from offramp_mps.simulator.tensors import (
    ANY,
    INDICES,
    check_axes,
    graph_method,
    kind,
    node,
    require,
    shape,
)

METHODS: Methods = {}
_method = functools.partial(graph_method, METHODS)


def _replaced(x: Object, axis: int, *sizes: int) -> tuple[int, ...]:
    check_axes(x, [axis])
    return (*shape(x)[:axis], *sizes, *shape(x)[axis + 1 :])


@_method("reshapeTensor:withShape:")
def _reshape(graph: Object, x: Object, sizes: list[int]) -> Object:
    require(math.prod(sizes) == math.prod(shape(x)), "the volumes differ")
    return node(graph, kind(ANY, x), sizes, lambda a: a.reshape(sizes), x)


@_method("broadcastTensor:toShape:")
def _broadcast(graph: Object, x: Object, sizes: list[int]) -> Object:
    require(np.broadcast_shapes(shape(x), tuple(sizes)) == tuple(sizes), "it would shrink")
    return node(graph, kind(ANY, x), sizes, lambda a: np.broadcast_to(a, sizes), x)


@_method("transposeTensor:permutation:")
def _permute(graph: Object, x: Object, order: list[int]) -> Object:
    require(sorted(order) == list(range(len(shape(x)))), f"permutation {order}")
    return node(graph, kind(ANY, x), [shape(x)[i] for i in order], lambda a: a.transpose(order), x)


@_method("transposeTensor:dimension:withDimension:")
def _transpose(graph: Object, x: Object, first: int, second: int) -> Object:
    check_axes(x, [first, second])
    swap = {first: second, second: first}
    return _permute(graph, x, [swap.get(axis, axis) for axis in range(len(shape(x)))])


@_method("sliceTensor:starts:ends:strides:")
def _slice(
    graph: Object, x: Object, starts: list[int], ends: list[int], steps: list[int]
) -> Object:
    axes = list(zip(starts, ends, steps, shape(x), strict=True))
    require(all(0 <= a < b <= size and step > 0 for a, b, step, size in axes), "out of bounds")
    parts = tuple(slice(*axis[:3]) for axis in axes)
    return node(
        graph, kind(ANY, x), [len(range(*axis[:3])) for axis in axes], lambda a: a[parts], x
    )


@_method("sliceTensor:dimension:start:length:")
def _slice_axis(graph: Object, x: Object, axis: int, start: int, length: int) -> Object:
    starts = [start if other == axis else 0 for other in range(len(shape(x)))]
    return _slice(graph, x, starts, list(_replaced(x, axis, start + length)), [1] * len(starts))


@_method("concatTensors:dimension:")
def _concat(graph: Object, xs: list[Object], axis: int) -> Object:
    require(len({_replaced(x, axis) for x in xs}) == 1, "the shapes differ off the axis")
    sizes = _replaced(xs[0], axis, sum(shape(x)[axis] for x in xs))
    return node(graph, kind(ANY, *xs), sizes, lambda *arrays: np.concatenate(arrays, axis), *xs)


@_method("reverseTensor:axes:")
def _reverse(graph: Object, x: Object, axes: list[int]) -> Object:
    check_axes(x, axes)
    return node(graph, kind(ANY, x), shape(x), lambda a: np.flip(a, tuple(axes)), x)


@_method("coordinateAlongAxis:withShape:")
def _coordinate(graph: Object, axis: int, sizes: list[int]) -> Object:
    require(0 <= axis < len(sizes), f"axis {axis}")
    return node(graph, "Int32", sizes, lambda: np.indices(sizes)[axis])


@_method("depthToSpace2DTensor:widthAxis:heightAxis:depthAxis:blockSize:usePixelShuffleOrder:")
def _depth_to_space(
    graph: Object, x: Object, width: int, height: int, depth: int, block: int, shuffle: bool
) -> Object:
    require((depth, height, width) == (1, 2, 3), "only NCHW is simulated")
    batch, channels, rows, columns = shape(x)
    require(block and channels % block**2 == 0, "the depth is not a multiple of the block")
    sizes = batch, channels // block**2, rows * block, columns * block
    compute = functools.partial(kernels.depth_to_space, block=block, pixel_shuffle=shuffle)
    return node(graph, kind(ANY, x), sizes, compute, x)


def _as_gathered(a: Array) -> Array:
    """Gathers pass integers through float32, which rounds those above 2**24."""
    return a.astype(np.float32).astype(a.dtype) if a.dtype.kind == "i" else a


@_method("gatherWithUpdatesTensor:indicesTensor:axis:batchDimensions:")
def _gather(graph: Object, x: Object, indices: Object, axis: int, batch_axes: int) -> Object:
    require(batch_axes == 0, "batch dimensions are not simulated")
    kind(INDICES, indices)

    def compute(a: Array, places: Array) -> Array:
        taken = a.take(places, axis, mode="clip")
        taken[(slice(None),) * axis + ((places < 0) | (places >= a.shape[axis]),)] = 0
        return _as_gathered(taken)

    return node(graph, kind(ANY, x), _replaced(x, axis, *shape(indices)), compute, x, indices)


@_method("gatherAlongAxis:withUpdatesTensor:indicesTensor:")
def _gather_along_axis(graph: Object, axis: int, x: Object, indices: Object) -> Object:
    require(_replaced(x, axis) == _replaced(indices, axis), "the shapes differ off the axis")
    kind(INDICES, indices)

    def compute(a: Array, places: Array) -> Array:
        safe = places.clip(0, a.shape[axis] - 1)
        taken = _as_gathered(np.take_along_axis(a, safe, axis))
        return np.where(safe == places, taken, a.dtype.type(0))

    return node(graph, kind(ANY, x), shape(indices), compute, x, indices)


@_method("scatterWithDataTensor:updatesTensor:indicesTensor:axis:mode:")
def _scatter(
    graph: Object, x: Object, updates: Object, indices: Object, axis: int, mode: Constant
) -> Object:
    require(mode.name.endswith(("Set", "Add")), f"{mode.name} is not simulated")
    kind(INDICES, indices)
    (count,) = shape(indices)
    require(shape(updates) == _replaced(x, axis, count), "the updates do not fit")

    def compute(a: Array, new: Array, places: Array) -> Array:
        valid = (places >= 0) & (places < a.shape[axis])
        result, at = a.copy(), (slice(None),) * axis + (places[valid],)
        if mode.name.endswith("Add"):
            np.add.at(result, at, new.compress(valid, axis))
        else:
            result[at] = new.compress(valid, axis)
        return result

    # Other types come back rounded through float32, or as zeros.
    return node(graph, kind(("Float32",), x, updates), shape(x), compute, x, updates, indices)
