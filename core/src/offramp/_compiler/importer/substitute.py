"""Replaces a model's symbols: with other symbols to rename them, or with numbers to fix them."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch

from offramp._compiler.importer.folding import ConstantFolder
from offramp._compiler.importer.model import Model
from offramp._ir import dims
from offramp._ir.dims import Dim, Sym
from offramp._ir.executable import Signature
from offramp._ir.graph import Graph, Node, map_leaves
from offramp._ir.values import Value


def with_names(model: Model, names: Mapping[str, str]) -> Model:
    """The model with some of its symbols renamed."""
    if not names:
        return model
    renamed = substituted(model, {old: dims.symbol(new) for old, new in names.items()})
    signature = dataclasses.replace(
        renamed.signature,
        symbols=tuple(
            dataclasses.replace(s, name=names.get(s.name, s.name)) for s in model.signature.symbols
        ),
        integers=tuple((at, names.get(name, name)) for at, name in model.signature.integers),
    )
    return dataclasses.replace(
        renamed,
        signature=signature,
        sizes={names.get(name, name): size for name, size in model.sizes.items()},
        branches=[{names.get(n, n): size for n, size in at.items()} for at in model.branches],
    )


def with_fixed_sizes(model: Model, sizes: Mapping[str, int]) -> Model:
    """The model's static variant for these sizes, which its signature must admit."""
    fixed = substituted(model, sizes)
    # A Python int stays an input, and its symbol's range holds it to the one value.
    integers = {name for _, name in model.signature.integers}
    symbols = tuple(
        dataclasses.replace(s, minimum=size, maximum=size, example=size) if size is not None else s
        for s in model.signature.symbols
        if (size := sizes.get(s.name)) is None or s.name in integers
    )
    every_size = {**model.sizes, **sizes}
    return dataclasses.replace(
        fixed,
        signature=dataclasses.replace(fixed.signature, symbols=symbols),
        sizes={s.name: every_size[s.name] for s in symbols},
        examples=examples_at(model, every_size),
        fixed_sizes={**model.fixed_sizes, **sizes},
    )


def examples_at(model: Model, sizes: Mapping[str, int]) -> list[Any] | None:
    """The example inputs at other sizes, cut short or repeated along each dynamic axis."""
    if model.examples is None:
        return None
    examples = [
        resized(example, dims.evaluate(value.shape, sizes)) if value.is_dynamic else example
        for value, example in zip(model.graph.inputs, model.examples, strict=True)
    ]
    for position, name in model.signature.integers:
        examples[position] = sizes[name]
    return examples


def resized(example: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """A tensor of `shape` that repeats the example, with its axes in the same order in memory."""
    x = example.detach()
    for axis, size in enumerate(shape):
        x = x.index_select(axis, torch.arange(size) % max(x.shape[axis], 1))
    return torch.empty_permuted(shape, example.dim_order(), dtype=example.dtype).copy_(x)


def substituted(model: Model, replacements: Mapping[str, Dim]) -> Model:
    """The graph and the conditions after the replacements. The list of symbols is as it was."""
    values: dict[Value, Value] = {}
    size = functools.cache(lambda dim: dims.replace_symbols(dim, replacements))

    def leaf(item: Any) -> Any:
        if isinstance(item, Value) and not item.is_constant and item not in values:
            shape = tuple(map(size, item.shape))
            values[item] = Value(item.dtype, shape, quantization=item.quantization)
        if isinstance(item, Value):
            return values.get(item, item)
        return size(item) if isinstance(item, Sym) else item

    def copy_node(node: Node) -> Node:
        return dataclasses.replace(
            node,
            args={name: map_leaves(leaf, argument) for name, argument in node.args.items()},
            outputs=map_leaves(leaf, node.outputs),
            bodies=tuple(map(copy_graph, node.bodies)),
        )

    def copy_graph(graph: Graph) -> Graph:
        # With fixed sizes, masks and position tables become constants.
        folder, inputs, nodes = ConstantFolder(), list(map(leaf, graph.inputs)), []
        for old in graph.nodes:
            node = copy_node(old)
            is_foldable = not node.operands() and not node.op.startswith("quant.")
            added = folder.add(node) if is_foldable else node
            if added is node:
                nodes.append(node)
            results = added.outputs if isinstance(added, Node) else added
            values.update((a, b) for a, b in zip(old.outputs, results, strict=True) if a and b)
        return Graph(inputs, nodes, list(map(leaf, graph.outputs)))

    return dataclasses.replace(
        model,
        graph=copy_graph(model.graph),
        signature=_substituted_conditions(model.signature, size),
        arguments=list(map(leaf, model.arguments)),
        results=list(map(leaf, model.results)),
    )


def _substituted_conditions(signature: Signature, size: Any) -> Signature:
    guards = list(map(size, signature.guards))
    reasons = zip(guards, signature.reasons, strict=False)
    return dataclasses.replace(
        signature,
        guards=tuple(guard for guard in guards if isinstance(guard, Sym)),
        reasons=tuple(reason for guard, reason in reasons if isinstance(guard, Sym)),
        layouts=tuple(
            dataclasses.replace(layout, strides=tuple(map(size, layout.strides)))
            for layout in signature.layouts
        ),
    )
