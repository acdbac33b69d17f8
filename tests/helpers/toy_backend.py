"""A small NumPy backend whose options plant faults, and a fixture that makes it discoverable."""

from dataclasses import dataclass

import numpy as np
import pytest
from importlib_metadata import EntryPoint

from offramp._plugin import discovery
from offramp.sdk import (
    Backend,
    Compiled,
    EngineError,
    NodeVisitor,
    RuntimeAdapter,
    hookimpl,
    ops,
    register_node_visitor,
    visitors_in,
)

KERNELS = {
    "add": np.add,
    "mul": np.multiply,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "linear": lambda x, weight, bias=0: x @ weight.T + bias,
    "leaky": lambda x: np.where(x > 0, x, np.float32(0.01) * x),
}


@dataclass(frozen=True)
class Options:
    wrong: str = ""  # This op computes nonsense.
    wrong_after: str = ""  # But only straight after this one.
    longest: int = 0  # Every op after this many computes nonsense.
    rejected: str = ""  # The compiler fails on this op.
    invalid: str = ""  # The validator refuses this op.
    bug: str = ""  # The visitor for Unary raises, forgets its result or reads what nothing wrote.
    drift: float = 0.0  # Every op is this much too large.
    largest: float | None = None


@register_node_visitor
def unary(node: ops.Unary, graph):
    graph.require(node.function in KERNELS, f"function={node.function!r}: the toy lacks it")
    if graph.options.bug == "raise":
        raise KeyError("oops")
    if graph.options.bug != "forget":
        x = graph.value(node.input.shape) if graph.options.bug == "dangle" else node.input
        graph.add(node.function, [x], [node.output])


@register_node_visitor
def binary(node: ops.Binary, graph):
    graph.require(node.function in KERNELS, f"function={node.function!r}: the toy lacks it")
    graph.add(node.function, [node.left, node.right], [node.output])


@register_node_visitor
class Linear(NodeVisitor):
    target = ops.Linear

    def define_node(self, node, graph):
        weight = graph.derive(np.array, [node.weight], node.weight.shape)
        graph.add("linear", [node.input, weight, *filter(None, [node.bias])], [node.output])


@register_node_visitor
def leaky_relu(node: ops.LeakyRelu, graph):
    graph.add("leaky", [node.input], [node.output])  # It never reads the slope.


class Runtime(RuntimeAdapter):
    def run(self, inputs, sizes):
        graph, options = self.delegate.graph(), self.delegate.options
        known, before = dict(zip(graph.inputs, inputs, strict=True)), ""
        for position, op in enumerate(graph.ops):
            result = KERNELS[op.type](*(v.data if v.is_constant else known[v] for v in op.inputs))
            if op.type == options.wrong and options.wrong_after in ("", before):
                result = result + 1
            if 0 < options.longest <= position:
                result = result + 100
            known[op.outputs[0]] = np.asarray(result * (1 + options.drift), np.float32)
            before = op.type
        return [known[value] for value in graph.outputs]


@hookimpl
def offramp_backend():
    return Backend(
        "toy", options=Options, tolerance=1e-3, max_magnitude=lambda o: o.largest, max_rank=4
    )


@hookimpl
def offramp_node_visitors():
    return visitors_in(__name__)


@hookimpl
def offramp_runtime_adapter():
    return Runtime


@hookimpl
def offramp_validate_op(op, options):
    return f"the validator dislikes {op.type}" if op.type == options.invalid else None


@hookimpl
def offramp_compile(delegate):
    if any(op.type == delegate.options.rejected for op in delegate.graph().ops):
        raise EngineError("the toy compiler failed")
    return Compiled(data=b"toy")


@pytest.fixture(autouse=True)
def toy_installed(monkeypatch):
    entries = [*discovery._entry_points(), EntryPoint("toy", __name__, discovery.BACKENDS)]
    monkeypatch.setattr(discovery, "_entry_points", lambda: entries)
    yield
    discovery.plugin.cache_clear()
