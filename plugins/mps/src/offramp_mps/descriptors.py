"""MPSGraph's convolution and pooling descriptors, from an operation's attributes.

Attributes list the slowest axis first, and `padding` is before and after for each axis in turn.
Descriptors name the fastest axis, X, first.
"""

from collections.abc import Mapping
from typing import Any

_CONVOLUTION_2D = (
    "descriptorWithStrideInX_strideInY_dilationRateInX_dilationRateInY_groups_"
    "paddingLeft_paddingRight_paddingTop_paddingBottom_paddingStyle_dataLayout_weightsLayout_"
)
_CONVOLUTION_3D = (
    "descriptorWithStrideInX_strideInY_strideInZ_dilationRateInX_dilationRateInY_dilationRateInZ_"
    "groups_paddingLeft_paddingRight_paddingTop_paddingBottom_paddingFront_paddingBack_"
    "paddingStyle_dataLayout_weightsLayout_"
)
_DEPTHWISE = "descriptorWithStrides_dilationRates_paddingValues_paddingStyle_"
_POOLING = (
    "descriptorWithKernelWidth_kernelHeight_strideInX_strideInY_dilationRateInX_dilationRateInY_"
    "paddingLeft_paddingRight_paddingTop_paddingBottom_paddingStyle_dataLayout_"
)


def _edges(padding: tuple[int, ...]) -> list[int]:
    """Left, right, top, bottom and, with three axes, front and back."""
    return [edge for at in reversed(range(0, len(padding), 2)) for edge in padding[at : at + 2]]


def convolution(api: Any, window: Mapping[str, Any]) -> Any:
    if len(window["strides"]) == 2:
        make = getattr(api.MPSGraphConvolution2DOpDescriptor, _CONVOLUTION_2D)
        layouts = api.MPSGraphTensorNamedDataLayoutNCHW, api.MPSGraphTensorNamedDataLayoutOIHW
    else:
        make = getattr(api.MPSGraphConvolution3DOpDescriptor, _CONVOLUTION_3D)
        layouts = api.MPSGraphTensorNamedDataLayoutNCDHW, api.MPSGraphTensorNamedDataLayoutOIDHW
    return make(
        *reversed(window["strides"]),
        *reversed(window["dilations"]),
        window["groups"],
        *_edges(window["padding"]),
        api.MPSGraphPaddingStyleExplicit,
        *layouts,
    )


def depthwise(api: Any, window: Mapping[str, Any]) -> Any:
    """For the 3-D operation, whose first spatial axis is the batch, with kernel size 1."""
    descriptor = getattr(api.MPSGraphDepthwiseConvolution3DOpDescriptor, _DEPTHWISE)(
        [1, *window["strides"]],
        [1, *window["dilations"]],
        [0, 0, *window["padding"]],
        api.MPSGraphPaddingStyleExplicit,
    )
    descriptor.setChannelDimensionIndex_(-3)
    return descriptor


def pooling(api: Any, window: Mapping[str, Any]) -> Any:
    return getattr(api.MPSGraphPooling2DOpDescriptor, _POOLING)(
        *reversed(window["kernel"]),
        *reversed(window["strides"]),
        *reversed(window["dilations"]),
        *_edges(window["padding"]),
        api.MPSGraphPaddingStyleExplicit,
        api.MPSGraphTensorNamedDataLayoutNCHW,
    )
