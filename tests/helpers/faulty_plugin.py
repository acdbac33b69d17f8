"""A small NumPy backend that commits the fault named by its option, for the kit to find."""

import ctypes
import os
import signal
import time
from dataclasses import dataclass

import numpy as np

from offramp.sdk import (
    Availability,
    Backend,
    Builder,
    EngineError,
    InputError,
    RuntimeAdapter,
    hookimpl,
    ops,
    register_node_visitor,
    visitors_in,
)


@dataclass(frozen=True)
class Options:
    fault: str = ""


@dataclass(frozen=True)
class RunOptions:
    """`engine` is "native", "absent", "abort", "hang", or a file that exists while it works."""

    engine: str = ""
    fault: str = ""
    message: str = "it is a toy"
    cache: str = ""


def is_fork():
    """A process's auxiliary vector has random addresses, which only a fork shares."""
    with open("/proc/self/auxv", "rb") as own, open(f"/proc/{os.getppid()}/auxv", "rb") as parent:
        return own.read() == parent.read()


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


@register_node_visitor
def binary(node: ops.Binary, graph: Builder):
    graph.require(node.function in ("add", "mul"), "only add and mul")
    graph.require(node.output.dtype != "float16", "not in float16")
    graph.add(node.function, [node.left, node.right], [node.output])


@register_node_visitor
def relu(node: ops.Clamp, graph: Builder):
    graph.require(node.minimum == 0, "only ReLU")
    graph.add("relu", [node.input], [node.output])


@register_node_visitor
def reduce(node: ops.Reduce, graph: Builder):
    graph.require(node.function in ("sum", "mean"), "only sum and mean")
    graph.require(node.input.dtype != "int64", "only floats")
    graph.add(node.function, [node.input], [node.output], axes=node.axes, keepdim=node.keepdim)


@register_node_visitor
def gather(node: ops.Gather, graph: Builder):
    graph.add("gather", [node.input, node.indices], [node.output], axis=node.axis, wraps=node.wraps)


@register_node_visitor
def index_put(node: ops.IndexPut, graph: Builder):
    *whole, indices = node.indices
    graph.require(len(whole) == 2 and not any(whole), "only along axis 2, as in a KV cache")
    graph.add("put", [node.input, indices, node.values], [node.output], wraps=node.wraps)


class Runtime(RuntimeAdapter):
    def __init__(self, delegate, settings):
        super().__init__(delegate, settings)
        self.fault, self.remembered = delegate.options.fault or settings.options.fault, {}
        if self.fault == "no_start":
            raise EngineError(settings.options.message)
        if self.fault == "forked" and is_fork():
            raise EngineError("the engine does not survive a fork")
        if self.fault == "unplugged" and os.path.exists(settings.options.engine):
            os.remove(settings.options.engine)

    def first(self, op, value):
        """What this op was given in the first call."""
        return self.remembered.setdefault(op.outputs[0], value)

    def binary(self, op, x, y):
        if self.fault == "int32" and x.dtype == np.int64:
            x, y = x.astype(np.int32), y.astype(np.int32)
        return x + y if op.type == "add" else x * y

    def reduce(self, op, x):
        axes = tuple(op.attributes["axes"])
        count = int(np.prod([x.shape[axis] for axis in axes]))
        narrow = {"half_sum": np.float16, "naive_sum": np.float32}.get(self.fault)
        if x.dtype == narrow:
            rows = np.moveaxis(x, axes, range(-len(axes), 0))
            total = rows.reshape(*rows.shape[: -len(axes)], -1).cumsum(-1, dtype=narrow)[..., -1]
        else:
            total = x.sum(axes, dtype=np.float64)
        if op.type == "mean":
            total = total / (self.first(op, count) if self.fault == "first_size" else count)
        return np.expand_dims(total, axes) if op.attributes["keepdim"] else total

    def gather(self, op, x, indices):
        axis, wraps = op.attributes["axis"], op.attributes["wraps"] or self.fault == "wraps"
        if self.fault == "index32":
            indices = indices.astype(np.int32)
        if self.fault == "unchecked":
            return x.take(indices, axis)
        if ((indices < -x.shape[axis] * wraps) | (indices >= x.shape[axis])).any():
            if self.fault != "zeros":
                raise InputError("an index is out of range")
            return np.zeros_like(x.take(indices, axis, mode="clip"))
        return x.take(indices, axis)

    def put(self, op, x, indices, values):
        result = np.array(self.first(op, x.copy()) if self.fault == "stale_state" else x)
        if indices.min() < 0 and not op.attributes["wraps"]:
            raise InputError("an index is out of range")
        result[:, :, indices] = values
        return result

    @np.errstate(all="ignore")
    def run(self, inputs, sizes):
        graph, fault = self.remembered.setdefault("graph", self.delegate.graph()), self.fault
        arrays = dict(zip(graph.inputs, inputs, strict=True))
        for op in graph.ops:
            x, *rest = (v.data if v.is_constant else arrays[v] for v in op.inputs)
            if op.type == "conv":
                result = np.einsum("nchw,oc->nohw", x, rest[0][:, :, 0, 0])
            elif op.type == "permute":
                result = x.transpose(op.attributes["axes"])
            elif op.type in ("add", "mul"):
                result = self.binary(op, x, *rest)
            elif op.type in ("sum", "mean"):
                result = self.reduce(op, x)
            elif op.type in ("gather", "put"):
                result = getattr(self, op.type)(op, x, *rest)
            elif op.type == "relu":
                result = np.fmax(x, 0) if fault == "drops_nan" else np.maximum(x, 0)
                is_conv = any(o.type == "conv" and o.outputs == op.inputs for o in graph.ops)
                if fault == "fuses_shared" and is_conv:
                    arrays[op.inputs[0]] = result
            else:
                slope = op.attributes["slope"]
                if slope < 0:
                    slope = misbehave(fault, slope, op.inputs[0] not in graph.inputs, graph)
                result = np.where(x > 0, x, x * np.float32(slope))
                if fault == "in_place":
                    arrays[op.inputs[0]] = result
            arrays[op.outputs[0]] = np.array(result, op.outputs[0].dtype, order="C")
        return [arrays[value] for value in graph.outputs]


def misbehave(fault, slope, after_conv, graph):
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "exit":
        print("giving up", flush=True)
        os._exit(0)
    if fault in ("SIGINT", "SIGKILL"):  # For the command, whose worker this is.
        os.kill(os.getppid(), getattr(signal, fault))
    if fault in ("hang", "SIGINT", "SIGKILL"):
        time.sleep(600)
    wrong = {"wrong": True, "fusion": after_conv, "crowd": len(graph.ops) > 3}
    return abs(slope) if wrong.get(fault) else slope


def availability(given):
    if given.engine == "abort":
        os.abort()
    if given.engine == "hang":
        time.sleep(600)
    if given.engine == "native" or os.path.exists(given.engine):
        return Availability()
    stand_in = None if given.engine == "absent" else "simulator"
    return Availability(native=False, stand_in=stand_in, reason=given.message)


@hookimpl
def offramp_describe_machine(run_options):
    if run_options.engine == "abort":
        os.abort()
    return {"Chip": "Toy 9", "Serial number": "R58M123", "<b>Driver</b>": run_options.message}


@hookimpl
def offramp_probes(torch):
    leaky = torch.nn.functional.leaky_relu
    return {"steep": (leaky, torch.randn(4), 3.0), "negative": (leaky, torch.randn(9), -1.0)}


@hookimpl
def offramp_backend():
    return Backend(
        "toy",
        options=Options,
        dtypes=("float32", "float16", "int64"),
        dynamic_shapes=True,
        availability=availability,
        run_options=RunOptions,
    )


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
