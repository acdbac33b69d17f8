"""One of Dynamo's graphs, whose weights are inputs, as a module that can be exported."""

import copy
import re
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch.export import Dim, ExportedProgram

from offramp._compiler.importer.retrace import without_mutation
from offramp._integrations.dynamo.aliases import reshapes_shared_memory, split_results
from offramp._torch_internals import dynamo
from offramp._torch_internals.dynamo import example_of

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def fallback_reason(module: fx.GraphModule, examples: Sequence[Any]) -> str | None:
    """Why the graph must run in PyTorch, if it must."""
    computed = [example_of(node) for node in module.graph.nodes if node.op != "placeholder"]
    if any(getattr(example, "grad_fn", None) is not None for example in computed):
        return "gradients are needed. For inference, call the model under torch.no_grad()"
    if any(isinstance(example, torch.Tensor) and not example.is_cpu for example in computed):
        return "it makes a tensor that is not on the CPU"
    for example in examples:
        if isinstance(example, torch.Tensor):
            dense = example.layout is torch.strided and not example.is_nested
            if not (type(example) in _PLAIN and dense and example.is_cpu):
                return "a tensor is not a plain dense one on the CPU"
        elif not isinstance(example, int | torch.SymInt):
            return f"an input is a {type(example).__name__}"
    if reshapes_shared_memory(module.graph):
        return "it changes the shape of a tensor in place, and views of that outlive the graph"
    return None


def _module_path(source: str) -> str:
    """From Dynamo's `L['self']._modules['layers'][0]` to `layers.0`."""
    inner = re.sub(r"^(getattr\()*[LG]\['\w+'\]|\._modules\b", "", source)
    return ".".join(re.findall(r"[^.\[\]'(), ]+", inner))


def _symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


class CapturedGraph:
    """A Dynamo graph, with its inputs classified. A position is an index into those inputs.

    Attributes:
        weights: The positions of parameters and buffers.
        parameters: Those of parameters alone.
        attributes: The tensors that the graph holds itself, as when Inductor's `freezing` is set.
        floats: Those of Python floats, which Dynamo passes as tensors if they may vary.
        finish: From the graph's inputs and the program's results to the graph's results.
        grad_mode: What the graph leaves `torch.is_grad_enabled()` at, if it sets that.
        autocast: The dtype of the caller's autocast, if that is on. Dynamo guards it.
    """

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        self.module = module
        self.autocast = (
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        )
        self.inputs = list(module.graph.find_nodes(op="placeholder"))
        self.returned, finisher = split_results(module.graph)
        self.finish = finisher.forward
        switches = module.graph.find_nodes(op="call_function", target=dynamo.SET_GRAD_ENABLED)
        self.grad_mode: bool | None = switches[-1].args[0] if switches else None

        held = [attrgetter(node.target)(module) for node in module.graph.find_nodes(op="get_attr")]
        tensors = [*filter(torch.is_tensor, held), *module.parameters(), *module.buffers()]
        self.attributes: list[torch.Tensor] = list(dict.fromkeys(tensors))
        self.weights: list[int] = []
        self.parameters = {p for p, x in enumerate(examples) if isinstance(x, torch.nn.Parameter)}
        self.floats: list[int] = []
        # The dynamic axes of each tensor, and for each integer, an axis that it is the size of.
        self._axes: dict[int, list[int]] = {}
        self.sizes: dict[int, tuple[int, int]] = {}
        axis_of: dict[Any, tuple[int, int]] = {}
        for position, (node, example) in enumerate(zip(self.inputs, examples, strict=True)):
            if not isinstance(example, torch.Tensor):
                continue
            shape = example_of(node).shape
            axes = self._axes[position] = [i for i, size in enumerate(shape) if _symbolic(size)]
            axis_of = {shape[axis].node.expr: (position, axis) for axis in axes} | axis_of
            if dynamo.is_wrapped_in_tensor(node):
                # A NumPy array comes this way too.
                self.floats += [position] if example.is_floating_point() and not shape else []
            elif (dynamo.is_static_input(node) or position in self.parameters) and not axes:
                self.weights.append(position)
        for position, node in enumerate(self.inputs):
            size = example_of(node)
            if _symbolic(size) and size.node.expr in axis_of:
                self.sizes[position] = axis_of[size.node.expr]

        for node in module.graph.nodes:
            stack = node.meta.get("nn_module_stack", {})
            node.meta["nn_module_stack"] = {
                key: (_module_path(path), kind) for key, (path, kind) in stack.items()
            }

    def passed(self, frozen: Collection[int]) -> list[int]:
        """The positions that a program takes."""
        return [
            position
            for position, node in enumerate(self.inputs)
            if position not in frozen
            and position not in self.sizes
            and (node.users or position in self._axes)
        ]

    def export(self, args: Sequence[Any], frozen: Collection[int]) -> ExportedProgram:
        """With each frozen weight as a buffer named after its position."""
        passed = self.passed(frozen)
        shapes = tuple(
            dict.fromkeys(self._axes[position], Dim.AUTO) if position in self._axes else Dim.AUTO
            for position in passed
        )
        # Each has its own memory and keeps its strides, which decide whether `reshape` copies.
        examples = tuple(
            copy.deepcopy(_writable_view(args[position]))
            if position in self._axes
            else args[position]
            for position in passed
        )
        module = _Frozen(self, args, frozen).eval()
        dynamic = {"inputs": shapes} if any(shapes) else None
        # Export records the casts only of an autocast that the module itself turns on.
        with torch.autocast("cpu", enabled=False):
            exported = torch.export.export(module, examples, dynamic_shapes=dynamic)
        exported = without_mutation(exported)
        # A program cannot check conditions on strides, and Dynamo's own guards do.
        dynamo.drop_stride_guards(exported)
        return exported


def _writable_view(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor in the same memory that export may write to, even if inference mode made it."""
    if not tensor.is_inference():
        return tensor.detach()
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage(), *layout)


class _Frozen(torch.nn.Module):
    """The graph, with the frozen inputs as buffers and constants."""

    def __init__(self, graph: CapturedGraph, args: Sequence[Any], frozen: Collection[int]) -> None:
        super().__init__()
        self.captured, self.passed = graph, graph.passed(frozen)
        self.numbers = {p: args[p].item() for p in graph.floats if p in frozen}
        self.frozen = list(frozen)
        for position in frozen:
            self.register_buffer(f"weight{position}", _writable_view(args[position]))

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        graph = self.captured
        given = {position: getattr(self, f"weight{position}") for position in self.frozen}
        given |= zip(self.passed, inputs, strict=True)
        given |= {p: given[tensor].shape[axis] for p, (tensor, axis) in graph.sizes.items()}
        known: dict[fx.Node, Any] = {node: given.get(p) for p, node in enumerate(graph.inputs)}
        for position, number in self.numbers.items():
            known |= {
                user: number for user in graph.inputs[position].users if user.target == "item"
            }
        interpreter = fx.Interpreter(graph.module, garbage_collect_values=False)
        casting = torch.autocast("cpu", graph.autocast) if graph.autocast else nullcontext()
        # This keeps each node's module and source line, for the plan and for exclusions.
        with fx.traceback.preserve_node_meta(), casting:
            interpreter.run(initial_env=known)
        return tuple(interpreter.env[node] for node in graph.returned)
