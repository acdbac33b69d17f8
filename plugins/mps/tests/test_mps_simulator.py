"""The simulator rejects what a Mac would, and follows MPSGraph where it differs from PyTorch."""

import numpy as np
import pytest

from offramp_mps import simulator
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


def test_a_bad_index_reads_zero_as_in_mpsgraph(graph):
    table, indices = constant(graph, np.float32([5, 6])), constant(graph, np.int32([1, 2, -1]))
    taken = graph.gatherAlongAxis_withUpdatesTensor_indicesTensor_name_(0, table, indices, None)
    device = APPLE.device()
    executable = (
        graph.compileWithDevice_feeds_targetTensors_targetOperations_compilationDescriptor_(
            API.MPSGraphDevice.deviceWithMTLDevice_(device),
            {},
            [taken],
            None,
            API.MPSGraphCompilationDescriptor.alloc().init(),
        )
    )
    buffer = device.newBufferWithLength_options_(12, APPLE.metal.MTLResourceStorageModeShared)
    result = API.MPSGraphTensorData.alloc().initWithMTLBuffer_shape_dataType_(
        buffer, [3], taken.dataType()
    )
    executable.runWithMTLCommandQueue_inputsArray_resultsArray_executionDescriptor_(
        device.newCommandQueue(), [], [result], None
    )
    assert np.frombuffer(buffer.contents().as_buffer(12), np.float32).tolist() == [6, 0, 0]
