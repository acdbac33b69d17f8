"""MPSGraph's convolutions, pools and resizes, with explicit padding and channels first."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from offramp.sdk import Array, kernels
from offramp_mps.simulator.bridge import Constant, Methods, Object
from offramp_mps.simulator.tensors import (
    FLOATS,
    INDICES,
    graph_method,
    kind,
    node,
    require,
    shape,
)

METHODS: Methods = {}
_method = functools.partial(graph_method, METHODS)

_EDGES = {"X": ("Left", "Right"), "Y": ("Top", "Bottom"), "Z": ("Front", "Back")}


def _require_constant(constant: Constant, ending: str) -> None:
    require(constant.name.endswith(ending), f"{constant.name} is not simulated here")


def _window(descriptor: Object, axes: str) -> dict[str, Any]:
    """A descriptor as the kernels' arguments. `axes` names its axes, the slowest first."""
    fields = descriptor.fields
    _require_constant(fields["paddingStyle"], "Explicit")
    _require_constant(fields["dataLayout"], "NCHW" if len(axes) == 2 else "NCDHW")
    require(not fields.get("ceilMode"), "ceilMode is not simulated")
    return {
        "stride": [fields[f"strideIn{axis}"] for axis in axes],
        "dilation": [fields[f"dilationRateIn{axis}"] for axis in axes],
        "padding": [tuple(fields[f"padding{edge}"] for edge in _EDGES[axis]) for axis in axes],
    }


def _output_sizes(sizes: Sequence[int], kernel: Sequence[int], window: dict[str, Any]) -> list[int]:
    require(min(*kernel, *window["stride"], *window["dilation"]) > 0, "a size of zero")
    axes = zip(sizes, kernel, window["stride"], window["dilation"], window["padding"], strict=True)
    return [len(range(0, size + sum(edges) - (k - 1) * d, s)) for size, k, s, d, edges in axes]


def _require_small(source: Sequence[int], result: Sequence[int], kernel: Sequence[int]) -> None:
    """A convolution's limits. That on the input's sides is assumed; the others are reported."""
    require(max(kernel) < 256, "a kernel side of 256 or more gives wrong results")
    require(result[0] < 2**16, "a batch of 65536 or more gives wrong results")
    require(max(*source[2:], *result) <= 2**16, "a size above 65536 gives wrong results")


def _convolved(
    axes: str, source: Sequence[int], weights: Object, descriptor: Object
) -> tuple[list[int], dict[str, Any]]:
    _require_constant(descriptor.fields["weightsLayout"], "OIHW" if len(axes) == 2 else "OIDHW")
    window, groups = _window(descriptor, axes), descriptor.fields["groups"]
    (batch, channels, *sizes), (filters, depth, *kernel) = source, shape(weights)
    require(channels == depth * groups and filters % groups == 0, "the channels do not match")
    return [batch, filters, *_output_sizes(sizes, kernel, window)], {**window, "groups": groups}


def _convolution(
    axes: str, graph: Object, x: Object, weights: Object, descriptor: Object
) -> Object:
    sizes, window = _convolved(axes, shape(x), weights, descriptor)
    _require_small(shape(x), sizes, shape(weights)[2:])
    compute = functools.partial(kernels.conv, **window)
    return node(graph, kind(FLOATS, x, weights), sizes, compute, x, weights)


def _data_gradient(
    axes: str, graph: Object, x: Object, weights: Object, sizes: list[int], descriptor: Object
) -> Object:
    forward, window = _convolved(axes, sizes, weights, descriptor)
    require(tuple(forward) == shape(x), "the gradient does not have the forward result's shape")
    # Trailing elements that no window of the forward convolution covers.
    unread = [
        (size + sum(window["padding"][i]) - (k - 1) * window["dilation"][i] - 1)
        % window["stride"][i]
        for i, (size, k) in enumerate(zip(sizes[2:], shape(weights)[2:], strict=True))
    ]
    _require_small(shape(x), sizes, shape(weights)[2:])
    if window["groups"] == sizes[1]:
        fits = all(n <= after for n, (_, after) in zip(unread, window["padding"], strict=True))
        require(fits, "the depthwise gradient gets a negative `explicit_padding`")
    compute = functools.partial(kernels.conv_transpose, output_padding=unread, **window)
    allowed = FLOATS if len(axes) == 2 else ("Float32",)
    return node(graph, kind(allowed, x, weights), sizes, compute, x, weights)


for _axes in ("YX", "ZYX"):
    _method(f"convolution{len(_axes)}DWithSourceTensor:weightsTensor:descriptor:")(
        functools.partial(_convolution, _axes)
    )
    _method(
        f"convolution{len(_axes)}DDataGradientWithIncomingGradientTensor:weightsTensor:"
        "outputShape:forwardConvolutionDescriptor:"
    )(functools.partial(_data_gradient, _axes))


@_method("depthwiseConvolution3DWithSourceTensor:weightsTensor:descriptor:")
def _depthwise(graph: Object, x: Object, weights: Object, descriptor: Object) -> Object:
    """One of four axes holds the channels, in the weights too. The other three are spatial."""
    fields = descriptor.fields
    _require_constant(fields["paddingStyle"], "Explicit")
    require(len(shape(x)) == len(shape(weights)) == 4, "only rank 4 is simulated")
    axis, edges = fields.get("channelDimensionIndex", -4) % 4, fields["paddingValues"]
    window = {
        "stride": fields["strides"],
        "dilation": fields["dilationRates"],
        "padding": list(zip(edges[::2], edges[1::2], strict=True)),
    }
    sizes, kernel = list(shape(x)), list(shape(weights))
    channels = sizes.pop(axis)
    require(kernel.pop(axis) == channels, "the channels do not match")
    sizes = _output_sizes(sizes, kernel, window)
    sizes.insert(axis, channels)
    _require_small(shape(x), sizes, kernel)

    def compute(a: Array, w: Array) -> Any:
        volume, filters = np.moveaxis(a, axis, 0)[None], np.moveaxis(w, axis, 0)[:, None]
        return np.moveaxis(kernels.conv(volume, filters, groups=channels, **window)[0], 0, axis)

    return node(graph, kind(FLOATS, x, weights), sizes, compute, x, weights)


def _pool(
    graph: Object, x: Object, descriptor: Object, pool: Callable[..., Array], result: str = ""
) -> Object:
    kernel = descriptor.fields["kernelHeight"], descriptor.fields["kernelWidth"]
    window, source = _window(descriptor, "YX"), kind(FLOATS, x)
    sizes = (*shape(x)[:2], *_output_sizes(shape(x)[2:], kernel, window))
    return node(graph, result or source, sizes, lambda a: pool(a, kernel, **window), x)


def _without_nan(pool: Callable[..., Array]) -> Callable[..., Array]:
    return lambda a, kernel, **window: pool(np.fmax(a, -np.inf), kernel, **window)


@_method("avgPooling2DWithSourceTensor:descriptor:")
def _avg_pool(graph: Object, x: Object, descriptor: Object) -> Object:
    counted = descriptor.fields.get("includeZeroPadToAverage", False)

    def pool(a: Array, kernel: Sequence[int], **window: Any) -> Array:
        # Windows are differences of a running sum along the row, so its rounding reaches them all.
        rounded = np.diff(a.cumsum(-1, np.float32), prepend=np.float32(0))
        return kernels.avg_pool(rounded, kernel, count_padding=counted, **window)

    return _pool(graph, x, descriptor, pool)


@_method("maxPooling2DWithSourceTensor:descriptor:")
def _max_pool(graph: Object, x: Object, descriptor: Object) -> Object:
    return _pool(graph, x, descriptor, _without_nan(kernels.max_pool))


@_method("maxPooling2DReturnIndicesWithSourceTensor:descriptor:")
def _max_pool_with_indices(graph: Object, x: Object, descriptor: Object) -> tuple[Object, Object]:
    require("returnIndicesMode" in descriptor.fields, "returnIndicesMode is not set")
    _require_constant(descriptor.fields["returnIndicesMode"], "GlobalFlatten2D")
    if "returnIndicesDataType" in descriptor.fields:
        _require_constant(descriptor.fields["returnIndicesDataType"], "TypeInt32")
    indices = _pool(graph, x, descriptor, _without_nan(kernels.max_pool_indices), "Int32")
    return _max_pool(graph, x, descriptor), indices


def _resized(x: Object, size: Sequence[int], layout: Constant) -> tuple[int, ...]:
    _require_constant(layout, "NCHW")
    require(len(shape(x)) == 4 and len(size) == 2, "it takes rank 4, and a height and a width")
    return (*shape(x)[:2], *size)


@_method("resizeTensor:size:mode:centerResult:alignCorners:layout:")
def _resize(
    graph: Object,
    x: Object,
    size: list[int],
    mode: Constant,
    centre: bool,
    corners: bool,
    layout: Constant,
) -> Object:
    _require_constant(mode, "Bilinear")
    compute = functools.partial(
        kernels.resize_linear, size=size, align_corners=corners, half_pixel=centre
    )
    return node(graph, kind(FLOATS, x), _resized(x, size, layout), compute, x)


@_method("resizeNearestWithTensor:sizeTensor:nearestRoundingMode:centerResult:alignCorners:layout:")
def _resize_nearest(
    graph: Object,
    x: Object,
    size_tensor: Object,
    rounding: Constant,
    centre: bool,
    corners: bool,
    layout: Constant,
) -> Object:
    _require_constant(rounding, "RoundPreferCeil" if centre or corners else "ModeFloor")
    kind(INDICES, size_tensor)
    fields = size_tensor.fields
    require(fields["compute"] and not fields["operands"], "only a constant size is simulated")
    size = fields["compute"]().tolist()
    compute = functools.partial(
        kernels.resize_nearest, size=size, align_corners=corners, half_pixel=centre
    )
    return node(graph, kind(FLOATS, x), _resized(x, size, layout), compute, x)
