"""Devices, buffers, compilation and running."""

import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from offramp.sdk import Array
from offramp_mps.simulator.bridge import CONSTANTS, Constant, Mac, Methods, Object, need
from offramp_mps.simulator.tensors import ANY, kind, kind_of, node, require, shape, storage


def foundation(mac: Mac) -> SimpleNamespace:
    """The two Foundation calls, which the tables do not cover."""

    def data(raw: bytes, length: int) -> Object:
        need(type(raw) is bytes and length == len(raw), "NSData needs bytes and their length")
        return mac.new("NSData", bytes=raw)

    def url(path: str) -> Object:
        need(type(path) is str, "NSURL needs a string")
        return mac.new("NSURL", path=path)

    return SimpleNamespace(
        NSData=SimpleNamespace(dataWithBytes_length_=data),
        NSURL=SimpleNamespace(fileURLWithPath_=url),
    )


def _new_buffer(device: Object, length: int, options: Constant) -> Object:
    require(0 < length <= device.fields["maxBufferLength"], f"a buffer of {length} bytes")
    require(options == CONSTANTS["MTLResourceStorageModeShared"], "the CPU cannot read it")
    memory = memoryview(bytearray(length))

    def as_buffer(count: int) -> memoryview:
        need(count <= length, "a view reaches past the end of its buffer")
        return memory[:count]

    return device.mac.new("MTLBuffer", length=length, contents=SimpleNamespace(as_buffer=as_buffer))


def _tensor_data(blank: Object, buffer: Object, sizes: list[int], data_type: Constant) -> Object:
    dtype = storage(kind_of(data_type))
    length = math.prod(sizes) * dtype.itemsize
    require(0 < length <= buffer.fields["length"], "the buffer is not large enough")
    array = np.frombuffer(buffer.fields["contents"].as_buffer(length), dtype).reshape(sizes)
    return blank.mac.new("MPSGraphTensorData", shape=tuple(sizes), dataType=data_type, array=array)


def _constant(graph: Object, data: Object, sizes: list[int], data_type: Constant) -> Object:
    array = np.frombuffer(data.fields["bytes"], storage(kind_of(data_type))).reshape(sizes)
    return node(graph, kind_of(data_type), sizes, lambda: array)


def _same_type(a: Object, b: Object) -> bool:
    return shape(a) == shape(b) and a.fields["dataType"] == b.fields["dataType"]


def _compile(
    graph: Object,
    device: Object,
    feeds: dict[Object, Object],
    targets: list[Object],
    operations: None,
    options: Object,
) -> Object:
    require(targets and len(set(targets)) == len(targets), "targets must be distinct")
    require(all(_same_type(*feed) for feed in feeds.items()), "a feed has another type")
    needed, waiting = set(targets), list(targets)
    while waiting:
        fresh = set(waiting.pop().fields["operands"]) - needed
        needed |= fresh
        waiting += fresh
    require(all(x.fields["graph"] is graph.fields["identity"] for x in needed), "another graph")
    require(all(x.fields["compute"] or x in feeds for x in needed), "a placeholder is not fed")
    steps = sorted(needed - set(feeds), key=lambda tensor: tensor.fields["position"])
    # MPSGraph promises no order, so the simulator does not keep the caller's.
    return graph.mac.new(
        "MPSGraphExecutable",
        feedTensors=tuple(reversed(feeds)),
        targetTensors=tuple(reversed(targets)),
        steps=steps,
    )


def _run(
    executable: Object, queue: Object, inputs: list[Object], results: list[Object], options: None
) -> list[Object]:
    feeds, targets, steps = (
        executable.fields[k] for k in ("feedTensors", "targetTensors", "steps")
    )
    for tensor, data in zip(feeds + targets, inputs + results, strict=True):
        require(_same_type(tensor, data), "tensor data has another shape or type than its tensor")
    last_use = {x: step for step in steps for x in step.fields["operands"] if x not in targets}
    arrays: dict[Object, Array] = {
        tensor: data.fields["array"] for tensor, data in zip(feeds, inputs, strict=True)
    }
    with np.errstate(all="ignore"):
        for step in steps:
            operands = step.fields["operands"]
            array = step.fields["compute"](*(arrays[x] for x in operands))
            need(array.shape == shape(step), f"computed {array.shape} for a {shape(step)}")
            arrays[step] = array.astype(storage(kind(ANY, step)), copy=False)
            for done in {x for x in operands if last_use.get(x) is step}:
                del arrays[done]
    for tensor, data in zip(targets, results, strict=True):
        data.fields["array"][...] = arrays[tensor]
    return results


def _serialize(executable: Object, url: Object, options: Object) -> None:
    package = Path(url.fields["path"])
    require(package.parent.is_dir() and not package.exists(), "cannot make the package")
    package.mkdir()
    settings: dict[str, Any] = {k: getattr(v, "name", v) for k, v in options.fields.items()}
    (package / "simulator.txt").write_text(f"Not a real package. It was asked for: {settings}\n")


METHODS: Methods = {
    ("MTLDevice", "newCommandQueue"): lambda device: device.mac.new("MTLCommandQueue"),
    ("MTLDevice", "newBufferWithLength:options:"): _new_buffer,
    ("MPSGraphTensorData", "initWithMTLBuffer:shape:dataType:"): _tensor_data,
    ("MPSGraph", "placeholderWithShape:dataType:name:"): (
        lambda graph, sizes, data_type: node(graph, kind_of(data_type), sizes, None)
    ),
    ("MPSGraph", "constantWithData:shape:dataType:"): _constant,
    (
        "MPSGraph",
        "compileWithDevice:feeds:targetTensors:targetOperations:compilationDescriptor:",
    ): _compile,
    (
        "MPSGraphExecutable",
        "runWithMTLCommandQueue:inputsArray:resultsArray:executionDescriptor:",
    ): _run,
    ("MPSGraphExecutable", "serializeToMPSGraphPackageAtURL:descriptor:"): _serialize,
}
