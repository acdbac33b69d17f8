"""A small NumPy backend that commits the fault named by its option, for the kit to find."""

import ctypes
import os
import time
from dataclasses import dataclass

import numpy as np

from offramp.sdk import (
    Availability,
    Backend,
    Builder,
    EngineError,
    RuntimeAdapter,
    hookimpl,
    ops,
    register_node_visitor,
    visitors_in,
)


@dataclass(frozen=True)
class Options:
    fault: str = ""


@register_node_visitor
def leaky_relu(node: ops.LeakyRelu, graph: Builder):
    if graph.options.fault == "visitor" and node.slope < 0:
        raise KeyError("no such slope")
    graph.require(node.slope != 0, "slope=0: use a ReLU")
    graph.add("leaky", [node.input], [node.output], slope=node.slope)


@register_node_visitor
def conv(node: ops.Conv, graph: Builder):
    graph.require(node.weight.shape[2:] == (1, 1), "only 1x1 kernels")
    graph.add("conv", [node.input, node.weight], [node.output])


@register_node_visitor
def permute(node: ops.Permute, graph: Builder):
    graph.add("permute", [node.input], [node.output], axes=node.axes)


class Runtime(RuntimeAdapter):
    def run(self, inputs, sizes):
        graph, fault = self.delegate.graph(), self.delegate.options.fault
        arrays = dict(zip(graph.inputs, inputs, strict=True))
        for op in graph.ops:
            x, *rest = (v.data if v.is_constant else arrays[v] for v in op.inputs)
            if op.type == "conv":
                result = np.einsum("nchw,oc->nohw", x, rest[0][:, :, 0, 0])
            elif op.type == "permute":
                result = x.transpose(op.attributes["axes"])
            else:
                slope = op.attributes["slope"]
                if slope < 0:
                    slope = misbehave(fault, slope, op.inputs[0] not in graph.inputs, graph)
                result = np.where(x > 0, x, x * np.float32(slope))
            arrays[op.outputs[0]] = np.array(result, order="C")
        return [arrays[value] for value in graph.outputs]


def misbehave(fault, slope, after_conv, graph):
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "exit":
        print("giving up", flush=True)
        os._exit(0)
    if fault == "hang":
        time.sleep(600)
    wrong = {"wrong": True, "fusion": after_conv, "crowd": len(graph.ops) > 3}
    return abs(slope) if wrong.get(fault) else slope


@hookimpl
def offramp_backend():
    simulated = Availability(native=False, stand_in="simulator", reason="it is a toy")
    return Backend("toy", options=Options, availability=lambda: simulated)


@hookimpl
def offramp_node_visitors():
    return visitors_in(__name__)


@hookimpl
def offramp_compile(delegate):
    slopes = [op.attributes.get("slope", 0) for op in delegate.graph().ops]
    if delegate.options.fault == "veto" and min(slopes) < 0:
        raise EngineError("the compiler dislikes negative slopes")


@hookimpl
def offramp_runtime_adapter():
    return Runtime
