"""Builds and compiles an MPSGraph from a graph that `specialize` has checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offramp.sdk import EngineError, Op, Subgraph, Value
from offramp_mps import descriptors, vocabulary
from offramp_mps.binding import Frameworks

_BINARY = "WithPrimaryTensor_secondaryTensor"


@dataclass(frozen=True)
class Executable:
    """An `MPSGraphExecutable`, with its inputs and outputs in the order that it chose.

    `faults` maps each error flag, a result that is nonzero for invalid inputs, to its message.
    """

    handle: Any
    feeds: list[Value]
    targets: list[Value]
    faults: dict[Value, str]


def shape_of(value: Value) -> list[int]:
    return [int(size) for size in value.shape]


def compile_graph(
    apple: Frameworks, device: Any, graph: Subgraph, constants: dict[Value, Any]
) -> Executable:
    """Compile for a Metal device. Values that are keys of `constants` keep their `NSData` there."""
    builder = _Builder(apple, constants)
    read = {value for op in graph.ops for value in op.inputs}
    feeds = {builder.placeholder(value): value for value in graph.inputs if value in read}
    for op in graph.ops:
        builder.add(op)
    results = [value for value in (*graph.outputs, *builder.faults) if value.numel]
    targets = {builder.tensor(value): value for value in results}
    types = {
        tensor: apple.graph.MPSGraphShapedType.alloc().initWithShape_dataType_(
            shape_of(value), apple.data_type(value.dtype)
        )
        for tensor, value in feeds.items()
    }
    options = apple.graph.MPSGraphCompilationDescriptor.alloc().init()
    # Level 1 may move work to the Neural Engine, which aborts on sizes that the GPU takes.
    options.setOptimizationLevel_(apple.graph.MPSGraphOptimizationLevel0)
    handle = builder.call(
        "compileWithDevice_feeds_targetTensors_targetOperations_compilationDescriptor_",
        apple.graph.MPSGraphDevice.deviceWithMTLDevice_(device),
        types,
        list(targets),
        None,
        options,
    )
    return Executable(
        handle,
        [feeds[tensor] for tensor in handle.feedTensors() or ()],
        [targets[tensor] for tensor in handle.targetTensors()],
        builder.faults,
    )


class _Builder:
    def __init__(self, apple: Frameworks, constants: dict[Value, Any]) -> None:
        self.apple = apple
        self.constants = constants
        self.graph = apple.graph.MPSGraph.alloc().init()
        self.tensors: dict[Value, Any] = {}
        self.faults: dict[Value, str] = {}

    def call(self, method: str, *arguments: Any) -> Any:
        result = getattr(self.graph, method)(*arguments)
        if result is None:
            raise EngineError(f"MPSGraph returned nil for {method.replace('_', ':')}")
        return result

    def op(self, method: str, *arguments: Any) -> Any:
        """Call one of the many methods whose last argument is an optional name."""
        return self.call(f"{method}_name_", *arguments, None)

    def placeholder(self, value: Value) -> Any:
        data_type = self.apple.data_type(value.dtype)
        self.tensors[value] = self.op("placeholderWithShape_dataType", shape_of(value), data_type)
        return self.tensors[value]

    def tensor(self, value: Value) -> Any:
        if value not in self.tensors:
            data = self.constants.get(value)
            if data is None:
                data = self.data(value)
            if value in self.constants:
                self.constants[value] = data
            self.tensors[value] = self.constant(value, data)
        return self.tensors[value]

    def data(self, value: Value) -> Any:
        raw = value.data.tobytes()
        return self.apple.foundation.NSData.dataWithBytes_length_(raw, len(raw))

    def constant(self, value: Value, data: Any) -> Any:
        # How MPSGraph packs a bool constant is not documented; a byte for each int8 is.
        stored = self.apple.data_type("int8" if value.dtype == "bool" else value.dtype)
        tensor = self.call("constantWithData_shape_dataType_", data, shape_of(value), stored)
        if value.dtype == "bool":
            return self.op("castTensor_toType", tensor, self.apple.data_type("bool"))
        return tensor

    def integers(self, numbers: Sequence[int], dtype: str) -> Any:
        value = Value.of(np.array(numbers, dtype))
        return self.constant(value, self.data(value))

    def as_int32(self, tensor: Any) -> Any:
        """Apple does not document the integer type of indices and coordinates."""
        return self.op("castTensor_toType", tensor, self.apple.data_type("int32"))

    def add(self, op: Op) -> None:
        results = self.make(op, [self.tensor(value) for value in op.inputs])
        for value, tensor in zip(
            op.outputs, results if len(op.outputs) > 1 else [results], strict=True
        ):
            # A shape that MPSGraph has not inferred yet is nil, or has negative sizes.
            shape = [int(size) for size in tensor.shape() or [-1]]
            if tensor.dataType() != self.apple.data_type(value.dtype) or (
                min(shape) >= 0 and shape != shape_of(value)
            ):
                raise EngineError(
                    f"MPSGraph's {op.type} for node {op.origin} gives shape {shape} and data type "
                    f"{tensor.dataType():#x}, not {value}; keep it off MPS with exclude_ops"
                )
            self.tensors[value] = tensor

    def make(self, op: Op, inputs: list[Any]) -> Any:
        """Add the operation to the MPSGraph. Selectors are built only from known names."""
        attrs, shape = op.attributes, shape_of(op.outputs[0])
        match op.type:
            case name if name in vocabulary.UNARY:
                return self.op(f"{name}WithTensor", *inputs)
            case name if name in vocabulary.BINARY:
                return self.op(f"{name}{_BINARY}", *inputs)
            case name if name in vocabulary.REDUCTIONS:
                return self.op(f"{name}WithTensor_axes", *inputs, list(attrs["axes"]))
            case name if name in vocabulary.SCANS:
                return self.op(f"{name}WithTensor_axis", *inputs, attrs["axis"])
            case "select":
                method = "selectWithPredicateTensor_truePredicateTensor_falsePredicateTensor"
                return self.op(method, *inputs)
            case "cast":
                data_type = self.apple.data_type(op.outputs[0].dtype)
                return self.op("castTensor_toType", *inputs, data_type)
            case "dequantize":
                method = "dequantizeTensor_scaleTensor_zeroPoint_dataType_axis"
                return self.op(method, *inputs, 0.0, self.apple.data_type("float32"), 0)
            case "guard":
                self.faults[op.inputs[1]] = f"{attrs['fault']} in node {op.origin}"
                return self.op("identityWithTensor", inputs[0])
            case "size":
                return self.integers([attrs["value"]], "int64")
            case "coordinate":
                return self.as_int32(self.op("coordinateAlongAxis_withShape", 0, shape))
            case "mean":
                return self.op("meanOfTensor_axes", *inputs, list(attrs["axes"]))
            case "variance":
                return self.op("varianceOfTensor_meanTensor_axes", *inputs, list(attrs["axes"]))
            case "normalization":
                method = "normalizationWithTensor_meanTensor_varianceTensor_gammaTensor_betaTensor"
                return self.op(f"{method}_epsilon", *inputs, None, None, attrs["epsilon"])
            case "topK" | "bottomK":
                method, axis = f"{op.type}WithSourceTensor_axis_k", attrs["axis"]
                values, indices = self.op(method, *inputs, axis, shape[axis])
                return values, self.as_int32(indices)
            case "matrixMultiplication":
                left, right = inputs
                if attrs["transposeSecondary"]:
                    axes = len(shape) - 2, len(shape) - 1
                    right = self.op("transposeTensor_dimension_withDimension", right, *axes)
                return self.op(f"matrixMultiplication{_BINARY}", left, right)
        return self.move(op, inputs, shape)

    def move(self, op: Op, inputs: list[Any], shape: list[int]) -> Any:
        attrs = op.attributes
        match op.type:
            case "reshape":
                return self.op("reshapeTensor_withShape", *inputs, shape)
            case "broadcast":
                return self.op("broadcastTensor_toShape", *inputs, shape)
            case "transpose":
                return self.op("transposeTensor_permutation", *inputs, list(attrs["permutation"]))
            case "slice":
                starts, ends, steps = [0] * len(shape), list(shape), [1] * len(shape)
                axis = attrs["axis"]
                starts[axis], steps[axis] = attrs["start"], attrs["step"]
                ends[axis] = starts[axis] + (shape[axis] - 1) * steps[axis] + 1
                return self.op("sliceTensor_starts_ends_strides", *inputs, starts, ends, steps)
            case "concat" if len(inputs) == 1:
                return self.op("identityWithTensor", *inputs)
            case "concat":
                return self.op("concatTensors_dimension", inputs, attrs["axis"])
            case "reverse":
                return self.op("reverseTensor_axes", *inputs, list(attrs["axes"]))
            case "depthToSpace":
                method = "depthToSpace2DTensor_widthAxis_heightAxis_depthAxis_blockSize"
                block = attrs["blockSize"]
                return self.op(f"{method}_usePixelShuffleOrder", *inputs, 3, 2, 1, block, True)
            case "gather":
                method = "gatherWithUpdatesTensor_indicesTensor_axis_batchDimensions"
                return self.op(method, *inputs, attrs["axis"], 0)
            case "gatherAlongAxis":
                method = "gatherAlongAxis_withUpdatesTensor_indicesTensor"
                return self.op(method, attrs["axis"], *inputs)
            case "scatter":
                mode = getattr(self.apple.graph, f"MPSGraphScatterMode{attrs['mode']}")
                method = "scatterWithDataTensor_updatesTensor_indicesTensor_axis_mode"
                return self.op(method, *inputs, attrs["axis"], mode)
        return self.image(op, inputs, shape)

    def image(self, op: Op, inputs: list[Any], shape: list[int]) -> Any:
        api, attrs = self.apple.graph, op.attributes
        convolution = f"convolution{len(shape) - 2}D"
        layout = api.MPSGraphTensorNamedDataLayoutNCHW
        match op.type:
            case "convolution":
                method = f"{convolution}WithSourceTensor_weightsTensor_descriptor"
                return self.op(method, *inputs, descriptors.convolution(api, attrs))
            case "convolutionDataGradient":
                method = (
                    f"{convolution}DataGradientWithIncomingGradientTensor_weightsTensor_"
                    "outputShape_forwardConvolutionDescriptor"
                )
                return self.op(method, *inputs, shape, descriptors.convolution(api, attrs))
            case "depthwiseConvolution":
                method = "depthwiseConvolution3DWithSourceTensor_weightsTensor_descriptor"
                return self.op(method, *inputs, descriptors.depthwise(api, attrs))
            case "maxPooling":
                window = descriptors.pooling(api, attrs)
                return self.op("maxPooling2DWithSourceTensor_descriptor", *inputs, window)
            case "maxPoolingReturnIndices":
                window = descriptors.pooling(api, attrs)
                window.setReturnIndicesMode_(api.MPSGraphPoolingReturnIndicesGlobalFlatten2D)
                window.setReturnIndicesDataType_(self.apple.data_type("int32"))
                method = "maxPooling2DReturnIndicesWithSourceTensor_descriptor"
                return self.op(method, *inputs, window)
            case "resizeNearest":
                method = (
                    "resizeNearestWithTensor_sizeTensor_nearestRoundingMode_"
                    "centerResult_alignCorners_layout"
                )
                size = self.integers(shape[2:], "int32")
                floor = api.MPSGraphResizeNearestRoundingModeFloor
                return self.op(method, *inputs, size, floor, False, False, layout)
            case "resizeBilinear":
                method = "resizeTensor_size_mode_centerResult_alignCorners_layout"
                mode, corners = api.MPSGraphResizeBilinear, attrs["alignCorners"]
                return self.op(method, *inputs, shape[2:], mode, True, corners, layout)
        raise AssertionError(f"{op.type} has a rule but no call")
