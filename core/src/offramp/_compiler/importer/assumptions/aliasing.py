"""Finds where a model's results depend on strides, which a program's values do not have.

`contiguous`, `reshape` and similar ops return a view or a copy, depending on their operand's
strides and on which of its sizes are 1. That matters if one side is written and the other is then
read. `as_strided` and random ops depend on the order of elements in memory. A program does what
the traced call did, so calls that would do otherwise must be refused.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx

from offramp._compiler.importer.calls import is_random
from offramp._compiler.importer.fx_nodes import (
    arguments_of,
    attribute_of,
    op_name,
    reads_data,
    returns_alias,
    storages,
    written_by,
)
from offramp._compiler.importer.origins import origin_of
from offramp._compiler.importer.symbols import dim_of
from offramp._compiler.importer.translate.control import wrapped_call
from offramp._ir.dims import Dim, apply, evaluate, symbols
from offramp._ir.executable import LAYOUT_KINDS, Layout
from offramp._torch_internals import HigherOrderOperator

_ORDER, _STRIDES, _OFFSET = range(len(LAYOUT_KINDS))
_RESHAPES = ("aten::reshape", "aten::reshape_as", "aten::flatten", "aten::ravel")
# Their results are contiguous, whatever the strides of their operands.
_CONTIGUOUS_RESULTS = frozenset(
    f"aten::{name}"
    for name in (
        *("linear", "matmul", "mm", "bmm", "addmm", "embedding", "layer_norm", "softmax"),
        *("log_softmax", "repeat", "new_zeros", "new_ones", "new_full", "new_empty"),
    )
)
_FORMATS = {torch.channels_last: (0, 2, 3, 1), torch.channels_last_3d: (0, 2, 3, 4, 1)}
_ADVICE = "Use .clone(memory_format=torch.contiguous_format) there in the model"


class StrideUse:
    """The sizes and input layouts that an exported graph requires of a call.

    Attributes:
        guards: Conditions on sizes, each with the reason to give when it fails.
        inputs: By placeholder: the position in `LAYOUT_KINDS` of what must match, and the reason.
    """

    def __init__(self, module: fx.GraphModule, sizes: Mapping[str, int]) -> None:
        self.guards: list[tuple[Dim, str]] = []
        self.inputs: dict[str, tuple[int, str]] = {}
        self._sizes = sizes
        # In the order in which they run, with the bodies of `no_grad` and the like inlined.
        self._operands: dict[fx.Node, list[fx.Node]] = {}
        self._outer: dict[fx.Node, Any] = {}
        self._inline(module)
        self._operands[module.graph.output_node()] = self._resolved_operands(
            module.graph.output_node()
        )
        self._written = {node: self._writes(node) for node in self._operands}
        readers = [node for node in self._operands if _reads_layout(node)]
        if not readers and not any(self._written.values()):
            return
        # The node that each may be a view of. For some, that holds only under `_conditions`.
        self._parent = {n: p for n in self._operands if (p := self._viewed(n)) is not None}
        self._conditions = {n: c for n in self._parent if (c := _view_conditions(n))}
        for node in readers:
            self._pin_operands(node)
        self._pin_views()

    def _resolved_operands(self, node: fx.Node) -> list[fx.Node]:
        found = (self._outer.get(operand, operand) for operand in node.all_input_nodes)
        return [operand for operand in found if operand in self._operands]

    def _inline(self, module: fx.GraphModule) -> None:
        for node in module.graph.nodes:
            if node in self._outer or node.op == "output":
                continue
            op, wrapped = node.target, None
            if isinstance(op, HigherOrderOperator):
                wrapped = wrapped_call(op.name(), node.args)
            if wrapped:
                body = attribute_of(wrapped[0])
                inner = zip(body.graph.find_nodes(op="placeholder"), wrapped[1], strict=True)
                self._outer |= {own: self._outer.get(outer, outer) for own, outer in inner}
                self._inline(body)
                (results,) = body.graph.output_node().args
                for user in node.users:
                    result = results[user.args[1]] if user.target is operator.getitem else None
                    self._outer[user] = self._outer.get(result, result)  # type: ignore[arg-type]
            else:
                self._operands[node] = self._resolved_operands(node)

    def _writes(self, node: fx.Node) -> list[fx.Node]:
        if torch.Tag.inplace_view in getattr(node.target, "tags", ()):
            return []
        return [self._outer.get(operand, operand) for operand in written_by(node)]

    def _viewed(self, node: fx.Node) -> fx.Node | None:
        operands, name = self._operands[node], op_name(node)
        if not operands or node.op == "output" or _example(node) is None:
            return None
        if node.target is operator.getitem:
            return operands[0] if self._viewed(operands[0]) is not None else None
        if name == "aten::to":
            same = _example(node).dtype == _example(operands[0]).dtype
            return operands[0] if same and not arguments_of(node).get("copy") else None
        if returns_alias(node):
            return (self._written[node] or operands)[0]
        own = storages(node)
        return next((operand for operand in operands if own & storages(operand)), None)

    def _pin_views(self) -> None:
        """Keep each view a view, and each copy a copy, where a write tells them apart."""
        # The conditions that failed in the traced call, which made it copy.
        failed = {
            node: [c for c in conditions if not self._known(c) or not evaluate(c, self._sizes)]
            for node, conditions in self._conditions.items()
        }
        copies = {node for node in failed if failed[node]}
        # These copy whatever the sizes and the inputs' strides are.
        always = {
            node
            for node in copies
            if 0 in failed[node] and not any(self._layout_inputs(self._parent[node], _STRIDES))
        }
        time = {node: position for position, node in enumerate(self._operands)}
        last_read = dict.fromkeys(self._operands, -1)
        writes: dict[fx.Node, list[int]] = {node: [] for node in self._operands}
        children: dict[fx.Node, list[fx.Node]] = {node: [] for node in self._operands}
        for node, operands in self._operands.items():
            if reads_data(node):
                last_read |= dict.fromkeys(operands, time[node])
            for target in self._written[node]:
                writes[target].append(time[node])
            if node in self._parent:
                children[self._parent[node]].append(node)
        # The caller sees its inputs afterwards, and the next call sees the state.
        last_read |= {node: len(time) for node in time if node.op == "placeholder"}

        def views_of(top: fx.Node, cut: set[fx.Node]) -> list[fx.Node]:
            found = [top]
            for node in found:
                found += [child for child in children[node] if child not in cut]
            return found

        for node in self._conditions:
            # A copy could become a view together with the other copies.
            cut = {node, *always} if node in copies else {node, *copies}
            root = self._parent[node]
            while root in self._parent and root not in cut:
                root = self._parent[root]
            if not any(
                time[node] < write < max(last_read[reader] for reader in readers)
                for writers, readers in itertools.permutations(
                    [views_of(node, cut), views_of(root, cut)]
                )
                for writer in writers
                for write in writes[writer]
            ):
                continue
            reason = (
                f"{_where(node)} gives a view or a copy depending on strides and sizes, and the "
                f"model then writes to one of the two. {_ADVICE}"
            )
            self._pin(self._parent[node], _STRIDES, reason)
            if node in copies and all(map(self._known, failed[node])):
                self.guards.append((1 - math.prod(failed[node]), reason))

    def _known(self, dim: Dim) -> bool:
        return symbols([dim]) <= self._sizes.keys()

    def _pin_operands(self, node: fx.Node) -> None:
        operands = self._operands[node]
        if "as_strided" in op_name(node):
            absolute = arguments_of(node).get("storage_offset") is not None
            kind, what = _OFFSET if absolute else _STRIDES, "addresses memory directly"
            operands = operands[:1]
        elif op_name(node):
            kind, what = _ORDER, "draws random numbers in the order of its operand's memory"
        else:
            kind, what = _OFFSET, "holds an op that depends on the layout in memory"
        for operand in operands:
            self._pin(operand, kind, f"{_where(node)} {what}. {_ADVICE}")

    def _pin(self, start: fx.Node, kind: int, reason: str) -> None:
        """Require the example's layout of each input that decides the layout of `start`."""
        for node, needed in self._layout_inputs(start, kind):
            if needed > self.inputs.get(node.name, (-1,))[0]:
                self.inputs[node.name] = needed, reason

    def _layout_inputs(self, start: fx.Node, kind: int) -> Iterator[tuple[fx.Node, int]]:
        pending, visited = [(start, kind)], set()
        while pending:
            node, kind = item = pending.pop()
            if item in visited:
                continue
            visited.add(item)
            if node.op == "placeholder":
                yield item
            elif node not in self._parent:
                pending += [(operand, _ORDER) for operand in self._layout_sources(node)]
            elif kind == _OFFSET or op_name(node) not in ("aten::contiguous", "aten::ravel"):
                may_copy = node in self._conditions
                pending.append((self._parent[node], max(kind, _STRIDES) if may_copy else kind))

    def _layout_sources(self, node: fx.Node) -> list[fx.Node]:
        """The operands whose order of axes in memory a newly allocated result may follow."""
        name, result = op_name(node), node.meta.get("val")
        fixed = name and arguments_of(node).get("memory_format") not in (
            None,
            torch.preserve_format,
        )
        if fixed or name in _CONTIGUOUS_RESULTS or not _has_order(node):
            return []
        operands = list(filter(_has_order, self._operands[node]))
        if name and operands and torch.Tag.pointwise in node.target.tags:  # type: ignore[union-attr]
            first = _example(operands[0])
            if _shape(first) == _shape(result) and 0 not in map(dim_of, first.stride()):
                return operands[:1]
        return operands


def layout_of(
    position: int, example: torch.Tensor, kind: int, reason: str, sizes: Mapping[str, int]
) -> Layout:
    """The layout that a call must match, taken from a placeholder's fake tensor."""

    def term(size: Any) -> Dim:
        dim = dim_of(size)
        return dim if kind != _ORDER and symbols([dim]) <= sizes.keys() else _hint(size)

    strides, offset = tuple(map(term, example.stride())), _hint(example.storage_offset())
    return Layout(position, LAYOUT_KINDS[kind], strides, offset, reason)


def _hint(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint or 0)


def _where(node: fx.Node) -> str:
    return f"{node.target} ({origin_of(node, '').source or node.name})"


def _example(node: fx.Node) -> Any:
    """The node's fake tensor or tensors, if it gives any."""
    example = node.meta.get("val")
    return example if isinstance(example, torch.Tensor | list | tuple) else None


def _shape(example: Any) -> list[Dim]:
    return [dim_of(size) for size in getattr(example, "shape", ())]


def _has_order(node: fx.Node) -> bool:
    example = _example(node)
    return isinstance(example, list | tuple) or sum(size != 1 for size in _shape(example)) > 1


def _reads_layout(node: fx.Node) -> bool:
    if name := op_name(node):
        return "as_strided" in name or is_random(node.target, arguments_of(node))
    held = (attribute_of(operand) for operand in node.all_input_nodes if operand.op == "get_attr")
    bodies = (body for body in held if isinstance(body, fx.GraphModule))
    return any(_reads_layout(inner) for body in bodies for inner in body.graph.nodes)


def _view_conditions(node: fx.Node) -> list[Dim]:
    """The conditions under which the op returns a view. Empty if strides do not matter."""
    name = op_name(node)
    if name not in (*_RESHAPES, "aten::contiguous", "aten::to"):
        return []
    source = node.all_input_nodes[0].meta["val"]
    axes = list(zip(_shape(source), map(dim_of, source.stride()), strict=True))
    memory_format = arguments_of(node).get("memory_format")
    if name == "aten::to" and memory_format in (None, torch.preserve_format):
        return []
    if name in _RESHAPES and name != "aten::ravel":
        # A reshape only needs the axes that it merges to follow each other in memory.
        ends = [1, *itertools.accumulate(_shape(node.meta["val"]), operator.mul)]
        groups: list[list[tuple[Dim, Dim]]] = [[]]
        count: Dim = 1
        for axis in axes:
            groups[-1].append(axis)
            count *= axis[0]
            groups += [[]] if count in ends else []
        return [condition for group in groups for condition in _adjacent(group)]
    order = _FORMATS.get(memory_format, range(len(axes)))  # type: ignore[arg-type]
    return _adjacent([axes[axis] for axis in order], dense=True)


def _adjacent(axes: list[tuple[Dim, Dim]], dense: bool = False) -> list[Dim]:
    """Conditions for (size, stride) axes to merge into one. If `dense`, it must have stride 1."""
    axes = [axis for axis in axes if axis[0] != 1]
    conditions = []
    for i, (size, stride) in enumerate(axes):
        span: Dim = 1
        for inner_size, inner_stride in axes[i + 1 :]:
            span *= inner_size
            if not dense:
                trivial = apply("max", apply("==", size, 1), apply("==", inner_size, 1))
                conditions.append(_either(trivial, apply("==", stride, inner_stride * span)))
        if dense:
            conditions.append(_either(apply("==", size, 1), apply("==", stride, span)))
    return conditions


def _either(a: Dim, b: Dim) -> Dim:
    return 1 if 1 in (a, b) else a if b == 0 else b if a == 0 else apply("max", a, b)
