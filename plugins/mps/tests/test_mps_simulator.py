"""The simulator rejects what a Mac would, and follows MPSGraph where it differs from PyTorch."""

import numpy as np
import pytest

from offramp_mps import descriptors, simulator
from offramp_mps.simulator.bridge import SELECTORS, Violation

APPLE = simulator.frameworks()
API = APPLE.graph


@pytest.fixture
def graph():
    return API.MPSGraph.alloc().init()


def placeholder(graph, *shape, dtype="float32"):
    return graph.placeholderWithShape_dataType_name_(list(shape), APPLE.data_type(dtype), None)


def constant(graph, array):
    data = APPLE.foundation.NSData.dataWithBytes_length_(array.tobytes(), array.nbytes)
    data_type = APPLE.data_type(array.dtype.name)
    return graph.constantWithData_shape_dataType_(data, list(array.shape), data_type)


def test_every_simulated_method_is_one_that_apple_declares(graph):
    assert set(graph.mac.methods) <= set(SELECTORS)


def test_invented_selectors_and_constants(graph):
    with pytest.raises(AttributeError, match="no selector reluWithTensor:name:"):
        graph.reluWithTensor_name_(placeholder(graph, 2), None)
    with pytest.raises(AttributeError, match="class MPSGraph has no selector"):
        API.MPSGraph.placeholderWithShape_name_([2], None)
    assert not hasattr(API, "MPSDataTypeFloat32")
    assert not hasattr(APPLE.shaders, "MPSDataTypeFloat64")


def test_methods_newer_than_the_release(graph):
    with pytest.raises(Violation, match=r"needs macOS 15\.0"):
        graph.reciprocalSquareRootWithTensor_name_(placeholder(graph, 2), None)
    newer = simulator.frameworks(macos=(15, 0)).graph.MPSGraph.alloc().init()
    with pytest.raises(Violation, match="is not simulated"):
        newer.reciprocalSquareRootWithTensor_name_(placeholder(newer, 2), None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, x: g.sinWithTensor_name_(x), "takes 2 arguments"),
        (lambda g, x: g.sinWithTensor_name_(None, None), "must be MPSGraphTensor"),
        (lambda g, x: g.softMaxWithTensor_axis_name_(x, np.int64(0), None), "must be NSInteger"),
        (lambda g, x: g.topKWithSourceTensor_axis_k_name_(x, 0, -1, None), "must be NSUInteger"),
        (lambda g, x: g.reshapeTensor_withShape_name_(x, [6.0], None), "must be MPSShape"),
        (lambda g, x: g.castTensor_toType_name_(x, 7, None), "must be MPSDataType"),
        (
            lambda g, x: g.castTensor_toType_name_(x, API.MPSGraphPaddingStyleExplicit, None),
            "must be MPSDataType",
        ),
        (lambda g, x: g.reshapeTensor_withShape_name_(x, [5], None), "abort.*volumes"),
        (lambda g, x: placeholder(g, 2, 0), "abort.*no tensor has shape"),
        (
            lambda g, x: g.additionWithPrimaryTensor_secondaryTensor_name_(
                x, placeholder(g, 3, dtype="float16"), None
            ),
            "abort.*different types",
        ),
        (
            lambda g, x: g.additionWithPrimaryTensor_secondaryTensor_name_(
                x, placeholder(g, 2), None
            ),
            "abort.*broadcast",
        ),
        (
            lambda g, x: g.floorWithTensor_name_(placeholder(g, 2, dtype="int64"), None),
            "abort.*no kernel for Int64",
        ),
        (
            lambda g, x: g.cumulativeSumWithTensor_axis_name_(placeholder(g, *[2] * 5), 0, None),
            "abort.*last four axes",
        ),
        (
            lambda g, x: API.MPSGraph.alloc().init().sinWithTensor_name_(x, None),
            "abort.*another graph",
        ),
    ],
)
def test_calls_that_a_mac_would_reject(graph, call, message):
    with pytest.raises(Violation, match=message):
        call(graph, placeholder(graph, 2, 3))


def run(graph, result, dtype):
    device, shape = APPLE.device(), list(result.shape())
    executable = (
        graph.compileWithDevice_feeds_targetTensors_targetOperations_compilationDescriptor_(
            API.MPSGraphDevice.deviceWithMTLDevice_(device),
            {},
            [result],
            None,
            API.MPSGraphCompilationDescriptor.alloc().init(),
        )
    )
    length = np.empty(shape, dtype).nbytes
    buffer = device.newBufferWithLength_options_(length, APPLE.metal.MTLResourceStorageModeShared)
    data = API.MPSGraphTensorData.alloc().initWithMTLBuffer_shape_dataType_(
        buffer, shape, result.dataType()
    )
    executable.runWithMTLCommandQueue_inputsArray_resultsArray_executionDescriptor_(
        device.newCommandQueue(), [], [data], None
    )
    return np.frombuffer(buffer.contents().as_buffer(length), dtype).tolist()


def test_a_gather_rounds_integers_and_reads_zero_at_a_bad_index(graph):
    table, indices = (constant(graph, np.int32(x)) for x in ([5, 1832780943], [1, 2, -1]))
    taken = graph.gatherAlongAxis_withUpdatesTensor_indicesTensor_name_(0, table, indices, None)
    assert run(graph, taken, np.int32) == [1832780928, 0, 0]


def test_average_pooling_loses_small_values_after_large_ones(graph):
    window = {"kernel": (1, 2), "strides": (1, 2), "dilations": (1, 1), "padding": (0,) * 4}
    x = constant(graph, np.float32([[[[2**30, 2**30, 1, 1]]]]))
    descriptor = descriptors.pooling(API, window)
    pooled = graph.avgPooling2DWithSourceTensor_descriptor_name_(x, descriptor, None)
    assert run(graph, pooled, np.float32) == [2**30, 0]


def matmul(graph, a, b):
    return graph.matrixMultiplicationWithPrimaryTensor_secondaryTensor_name_(a, b, None)


def test_tensors_and_matmuls_on_which_some_mac_fails(graph):
    x = placeholder(graph, 2, 2)
    with pytest.raises(Violation, match="4 GiB"):
        placeholder(graph, 2**30)
    with pytest.raises(Violation, match="depth of 32767"):
        matmul(graph, placeholder(graph, 16, 32767), placeholder(graph, 32767, 16))
    with pytest.raises(Violation, match="drops the addend"):
        graph.additionWithPrimaryTensor_secondaryTensor_name_(matmul(graph, x, x), x, None)
    with pytest.raises(Violation, match="fused attention"):
        matmul(graph, graph.softMaxWithTensor_axis_name_(matmul(graph, x, x), 1, None), x)
    rows = graph.reshapeTensor_withShape_name_(placeholder(graph, 2, 1, 2, 1, 2), [4, 2], None)
    with pytest.raises(Violation, match="cannot fuse this reshape"):
        matmul(graph, rows, x)
