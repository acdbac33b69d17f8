"""Gives a graph's results the aliases and strides that they have in PyTorch.

A program's results are contiguous and alias nothing. But after a graph break, the model may write
to a result that is a view of an input or of another result. So the program returns each such view's
base, and PyTorch takes the views again.
"""

from collections import Counter

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.multiprocessing.reductions import StorageWeakRef

from offramp._torch_internals.dynamo import example_of, has_storage

_RESHAPE_IN_PLACE = frozenset(
    f"{name}_"
    for name in (
        *("as_strided", "resize", "resize_as", "set", "squeeze", "swapaxes", "swapdims", "t"),
        *("transpose", "unsqueeze"),
    )
)


def _storage(node: fx.Node) -> StorageWeakRef | None:
    example = example_of(node)
    stored = isinstance(example, torch.Tensor) and has_storage(example)
    return StorageWeakRef(example.untyped_storage()) if stored else None


def _shared(graph: fx.Graph) -> set[StorageWeakRef | None]:
    """The memory that a result shares with an input, another result or (expanded) itself."""
    results = [node for node in graph.output_node().all_input_nodes if _storage(node)]
    holders = Counter(map(_storage, {*graph.find_nodes(op="placeholder"), *results}))
    return {
        _storage(node)
        for node in results
        if holders[_storage(node)] > 1 or 0 in _strides(example_of(node))
    }


def reshapes_shared_memory(graph: fx.Graph) -> bool:
    """Whether the views cannot be taken again, since an op like `squeeze_` changes their base."""
    shared = _shared(graph)
    return any(
        str(node.target).rpartition(".")[2] in _RESHAPE_IN_PLACE and _storage(node) in shared
        for node in graph.nodes
    )


def _strides(example: torch.Tensor) -> list[int]:
    return [optimization_hint(stride) for stride in example.stride()]


def _with_memory_order(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """The same tensor, with its axes in memory in that order."""
    back = sorted(range(len(order)), key=order.__getitem__)
    return tensor.permute(order).contiguous().permute(back)


def _memory_order(example: torch.Tensor) -> list[int] | None:
    """From the outermost axis to the innermost, unless that is the contiguous order."""
    strides = _strides(example)
    order = sorted(range(example.ndim), key=lambda axis: -strides[axis])
    wide = [axis for axis in order if optimization_hint(example.shape[axis]) != 1]
    return None if wide == sorted(wide) or 0 in strides else order


def split_results(graph: fx.Graph) -> tuple[list[fx.Node], fx.GraphModule]:
    """The nodes that the program returns, and a module that rebuilds the graph's results.

    The module takes the graph's inputs and the program's results, as two sequences.
    """
    results = graph.output_node().args[0]
    inputs = {node: i for i, node in enumerate(graph.find_nodes(op="placeholder"))}
    bases: dict[StorageWeakRef | None, fx.Node] = {}
    for node in graph.nodes:
        bases.setdefault(_storage(node), node)
    shared = _shared(graph)

    after = fx.Graph()
    given, computed = (fx.Proxy(after.placeholder(name)) for name in ("given", "computed"))
    returned: list[fx.Node] = []
    made: dict[fx.Node, fx.Node] = {}

    def from_program(node: fx.Node) -> fx.Node:
        returned.append(node)
        result: fx.Node = computed[len(returned) - 1].node  # type: ignore[index]
        order = _memory_order(example_of(node)) if _storage(node) else None
        return after.call_function(_with_memory_order, (result, order)) if order else result

    def make(node: fx.Node) -> fx.Node:
        if node not in made:
            made[node] = rebuild(node)
        return made[node]

    def rebuild(node: fx.Node) -> fx.Node:
        storage, example = _storage(node), example_of(node)
        if node in inputs:
            return given[inputs[node]].node  # type: ignore[index, no-any-return]
        if isinstance(example, tuple | list):  # Several views, or a shape.
            return after.node_copy(node, make)
        if storage not in shared or bases[storage] is node:
            return from_program(node)
        # An in-place op gives its operand back, and the program has done the writing.
        same = [source for source in node.all_input_nodes if example_of(source) is example]
        return make(same[0]) if same else after.node_copy(node, make)

    after.output(fx.map_arg(results, make))
    return returned, fx.GraphModule(torch.nn.Module(), after)
