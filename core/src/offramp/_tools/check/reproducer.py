"""Saves a wrong node alone, with PyTorch's inputs to it, as an exported program."""

import dataclasses
import io
import itertools
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from offramp._backends.torch.interpreter import call_node, to_torch
from offramp._compiler.partition.claims import Claim
from offramp._compiler.reference import evaluate
from offramp._format.kinds import REPRODUCER_MARK
from offramp._ir.graph import Graph, Node, replace_values
from offramp._ir.values import Value
from offramp._runtime.tensors import to_array
from offramp._tools.report.files import writing
from offramp._torch_internals import pytree


class _Nodes(torch.nn.Module):
    """Calls the nodes, with their constants as its buffers."""

    def __init__(self, nodes: Sequence[Node], sizes: Mapping[str, int]) -> None:
        super().__init__()
        self.nodes, self.sizes = nodes, sizes
        written = {value for node in nodes for value in node.outputs}
        given = dict.fromkeys(v for node in nodes for v in node.values() if v not in written)
        self.inputs = [value for value in given if not value.is_constant]
        self.weights = {f"weight{i}": value for i, value in enumerate(given) if value.is_constant}
        for name, value in self.weights.items():
            self.register_buffer(name, to_torch(value, value.data).clone())

    def forward(self, *inputs: torch.Tensor) -> Any:
        known = dict(zip(self.inputs, inputs, strict=True))
        known |= {value: getattr(self, name) for name, value in self.weights.items()}
        for node in self.nodes:
            results = zip(node.outputs, call_node(node, known, self.sizes), strict=False)
            known |= {value: result for value, result in results if value is not None}
        return tuple(known[value] for value in self.nodes[-1].results())


def _in_float(group: Node, known: dict[Value, Any], sizes: Mapping[str, int]) -> Node:
    """The float op at the root of a quantized group, on its dequantized operands."""
    sources = list(itertools.takewhile(lambda m: m.op.startswith("quant."), group.members))
    node, operands = group.members[len(sources)], group.operands()
    floats = [source.results()[0] for source in sources]
    tensors = evaluate(Graph(operands, sources, floats), [known[v] for v in operands], sizes)
    known |= dict(zip(floats, tensors, strict=True))
    weights = {
        value: Value.of(to_array(known[value]))
        for value, source in zip(floats, sources, strict=True)
        if not source.operands()
    }
    return dataclasses.replace(node, args=replace_values(node.args, weights))


def save_reproducer(
    claims: Sequence[Claim],
    reference: Mapping[Value, Any],
    sizes: Mapping[str, int],
    path: str | os.PathLike[str] | None,
) -> Path:
    """`claims` are one node, or a few neighbours that are wrong only together."""
    known = dict(reference)
    parts = [part for claim in claims for part in claim.parts]
    nodes = [_in_float(c.node, known, sizes) if c.node.members else c.node for c in parts]
    module = _Nodes(nodes, sizes)
    saved = io.BytesIO()
    examples = pytree.tree_map_only(
        torch.Tensor,
        lambda tensor: tensor.clone(memory_format=torch.contiguous_format),
        tuple(known[value] for value in module.inputs),
    )
    exported = torch.export.export(module.eval(), examples)
    for graph in exported.graph_module.modules():
        for node in graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It holds absolute paths and source text.
    torch.export.save(exported, saved, extra_files={REPRODUCER_MARK: ""})
    file = Path(tempfile.mkdtemp(prefix="offramp-"), "node.pt2") if path is None else Path(path)
    with writing(file) as draft:
        draft.write(saved.getbuffer())
    return file
