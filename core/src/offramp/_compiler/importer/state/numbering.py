"""Value numbering over a trace of several calls, to tell whether each computes the same."""

import itertools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    statically_known_true,
    sym_eq,
)

from offramp._compiler.importer.fx_nodes import (
    all_nodes,
    attribute_of,
    graph_modules,
    written_by,
)
from offramp._compiler.importer.symbols import SYMBOLIC
from offramp._runtime.tensors import to_array
from offramp._torch_internals import pytree
from offramp._torch_internals.importing import FakeTensor, storage_of, unset_fake_temporarily


class ValueNumber(NamedTuple):
    """Equal for equal computations. It `varies` if it depends on an input, state or a random op."""

    value: int
    varies: bool


def same_view(a: Any, b: Any) -> bool:
    """Whether both are tensors with the same elements in the same memory."""
    if storage_of(a) is None or storage_of(a) != storage_of(b) or a.dtype != b.dtype:
        return False
    layouts = [(tuple(t.shape), t.stride(), t.storage_offset()) for t in (a, b)]
    lazy = a.is_conj() != b.is_conj() or a.is_neg() != b.is_neg()
    return not lazy and statically_known_true(sym_eq(*layouts))


class Numbering:
    """Call `begin` before each call that `tracer` records, and `end` after it."""

    def __init__(self, tracer: Any) -> None:
        self._tracer = tracer
        self._table: dict[Hashable, int] = {}
        self._nodes: dict[fx.Node, ValueNumber] = {}
        # For each storage, the last write to it.
        self._writes: dict[int | None, ValueNumber] = {}
        self._unbacked: dict[str, ValueNumber] = {}
        self._roots: list[tuple[Hashable, torch.Tensor, fx.Node | None]] = []
        self._given: dict[int, ValueNumber] = {}
        # For the storage of a constant's fake, that of the constant.
        self._real: dict[int | None, int | None] = {}
        self._start = 0

    def begin(self, roots: Mapping[Hashable, torch.Tensor]) -> None:
        """`roots` are what a program is given: the inputs by position, and the model's tensors."""
        self._roots = [(key, tensor, self._node(tensor)) for key, tensor in roots.items()]
        self._start = len(self._tracer.graph.nodes)
        # A program would not have what an earlier call computed from its own inputs.
        for numbers in self._nodes, self._writes, self._unbacked:
            stale = [key for key, number in numbers.items() if number.varies]
            numbers.update({key: self._number(object(), True) for key in stale})  # type: ignore[misc]

    def end(self, results: Any) -> Any:
        """What the call returned and what it left in the roots, for comparison."""
        nodes = list(itertools.islice(self._tracer.graph.nodes, self._start, None))
        for node in nodes:
            if node.op == "get_attr" and (fake := storage_of(node.meta.get("val"))):
                self._real[fake] = self._storage(node)
        written = {self._storage(operand) for node in nodes for operand in written_by(node)}
        for key, tensor, node in self._roots:
            storage = storage_of(tensor)
            number = self._number(("root", key), isinstance(key, int) or storage in written)
            self._given[id(tensor)] = number
            self._writes.pop(storage, None)
            if node:
                self._nodes[node] = number
        for node in nodes:
            self._nodes[node] = self._compute(node)
            for operand in written_by(node):
                self._writes[self._storage(operand)] = self._nodes[node]
        leaves, structure = pytree.tree_flatten(results)
        left = [self._writes.get(storage_of(tensor)) for _, tensor, _ in self._roots]
        return structure, list(map(self.of, leaves)), left

    def of(self, item: Any) -> ValueNumber:
        if isinstance(item, torch.Tensor):
            node = self._node(item)
            return self._read(node) if node else self._constant(item)
        if isinstance(item, SYMBOLIC) and str(item) in self._unbacked:
            return self._unbacked[str(item)]
        return self._number(repr(item), False)

    def _number(self, key: Hashable, varies: bool) -> ValueNumber:
        return ValueNumber(self._table.setdefault(key, len(self._table)), varies)

    def _node(self, tensor: torch.Tensor) -> fx.Node | None:
        slot = get_proxy_slot(tensor, self._tracer, None)
        return slot.proxy.node if slot else None

    def _storage(self, node: fx.Node) -> int | None:
        if node.op == "get_attr":
            return storage_of(attribute_of(node, self._tracer.root))
        storage = storage_of(node.meta.get("val"))
        return self._real.get(storage, storage)

    def _read(self, node: fx.Node) -> ValueNumber:
        number = self._nodes.get(node) or self._number(node, True)
        storage = self._storage(node)
        write = self._writes.get(storage) if storage else None
        return self._number((number, write), number.varies or write.varies) if write else number

    def _constant(self, item: Any) -> ValueNumber:
        if id(item) in self._given:
            return self._given[id(item)]
        if isinstance(item, fx.GraphModule):
            held = [self._constant(attribute_of(n)) for n in all_nodes(item) if n.op == "get_attr"]
            return self._number((*map(_body, graph_modules(item)), *held), False)
        if isinstance(item, torch.Tensor) and not isinstance(item, FakeTensor):
            with disable_proxy_modes_tracing(), unset_fake_temporarily():
                return self._number((item.dtype, item.shape, to_array(item).tobytes()), False)
        return self._number(id(item) if torch.is_tensor(item) else repr(item), False)

    def _compute(self, node: fx.Node) -> ValueNumber:
        example = node.meta.get("val")
        if node.op == "get_attr":
            return self._constant(attribute_of(node, self._tracer.root))
        if isinstance(example, SYMBOLIC) and not free_unbacked_symbols(example):
            return self.of(example)
        source = next(iter(node.all_input_nodes), None)
        # As in `self.mask = self.mask.bool()`, which changes nothing after the first call.
        if (
            source in self._nodes
            and same_view(example, source.meta.get("val"))
            and not written_by(node)
        ):
            return self._nodes[source]
        operands = {operand: self._read(operand) for operand in node.all_input_nodes}
        arguments = repr(fx.map_arg((node.args, node.kwargs), operands.__getitem__))
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        varies = random or any(number.varies for number in operands.values())
        number = self._number((node.target, arguments, getattr(example, "dtype", None)), varies)
        if isinstance(example, SYMBOLIC):
            self._unbacked[str(example)] = number
        return number


def _body(module: fx.GraphModule) -> str:
    """The code of a branch or a loop's body, without the names that differ between traces."""
    position = {node: index for index, node in enumerate(module.graph.nodes)}
    return repr(
        [
            (n.op == "call_function" and n.target, fx.map_arg((n.args, n.kwargs), position.get))
            for n in position
        ]
    )
