"""A payload at the sizes of one call: checked in full, and ready to hand to the library."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offramp.sdk import EngineError, FormatError, InputError, Op, Subgraph, Sym, Value, evaluate
from offramp_xnnpack.binding import MAX_RANK
from offramp_xnnpack.validation.dtypes import is_packed, is_well_typed
from offramp_xnnpack.validation.shapes import BIASED, NODES, Node, Shape

_POINTER_BYTES = 8
_OPERATOR_BYTES = 4096


@dataclass(frozen=True)
class SizedGraph:
    """The shape of each value, and the library's node for each operation that has work to do."""

    shapes: dict[Value, Shape]
    nodes: list[tuple[Op, Node]]

    @property
    def overhead(self) -> int:
        """Roughly the bytes that a runtime holds, beside the shared weights and workspace."""
        return sum(_OPERATOR_BYTES + _POINTER_BYTES * node.pointers for _, node in self.nodes)

    @property
    def largest(self) -> int:
        """The most elements in one tensor."""
        return max(map(math.prod, self.shapes.values()), default=0)


def check_types(graph: Subgraph) -> None:
    """Raise `FormatError` for the faults that do not depend on dynamic sizes."""
    if not set(graph.inputs) <= {value for op in graph.ops for value in op.inputs}:
        raise FormatError("an XNNPACK partition ignores one of its inputs; lower the model again")
    for op in graph.ops:
        if problem := _type_problem(op):
            raise FormatError(f"{_name(op)} {problem}; lower the model again")


def _type_problem(op: Op) -> str | None:
    values = (*op.inputs, *op.outputs)
    if op.type not in NODES:
        return "is unknown"
    if len(op.outputs) != 1 or not op.inputs:
        return "needs operands, and one result"
    if any(value.rank > MAX_RANK for value in values) or not is_well_typed(op):
        return f"does not take {list(values)}"
    float_linear = op.type == "fully_connected" and [v.dtype for v in op.inputs[1:]] == ["float32"]
    if op.type in BIASED and not (float_linear or all(v.is_constant for v in op.inputs[1:])):
        return "needs constant weights"
    return None


def with_sizes(
    graph: Subgraph, sizes: Mapping[str, int], checked: SizedGraph | None = None
) -> SizedGraph:
    """Evaluate every dynamic size, and check that each operation writes what it declares.

    `checked` is the result for a graph that shares operations with this one, at the same sizes.
    """
    known: dict[Sym, int] = {}

    def fixed(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple([each if type(each) is int else fixed(each) for each in item])
        if isinstance(item, Sym):
            if (size := known.get(item)) is None:
                size = known[item] = evaluate(item, sizes)
            return size
        return item

    shapes = dict(checked.shapes if checked else {})
    earlier = dict(checked.nodes if checked else ())
    nodes: dict[Op, Node] = {}
    for op in graph.ops:
        if op in earlier:
            nodes[op] = earlier[op]
            continue
        try:
            for value in (*op.inputs, *op.outputs):
                if value not in shapes:
                    shapes[value] = fixed(value.shape)
                    if is_packed(value):
                        shapes[value] = shapes[value][0], 2 * shapes[value][1]
                    if min(shapes[value], default=0) < 0:
                        raise ValueError("a size is negative")
            declared = shapes[op.outputs[0]]
            if 0 in declared:
                continue
            if any(0 in shapes[value] for value in op.inputs):
                op = _without_empty_inputs(op, shapes)
            attributes = {name: fixed(item) for name, item in op.attributes.items()}
            node = NODES[op.type](*(shapes[value] for value in op.inputs), **attributes)
            if node.shape != declared:
                raise ValueError(f"it writes {list(node.shape)}, not {list(declared)}")
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            if known:
                raise InputError(f"{_name(op)} cannot run at {dict(sizes)}: {error}") from error
            raise FormatError(f"{_name(op)} is invalid: {error}; lower the model again") from error
        nodes[op] = node

    # An empty tensor may have cut a branch off.
    live = replace(graph, ops=tuple(nodes)).pruned().ops
    sized = SizedGraph(shapes, [(op, nodes[op]) for op in live])
    memory = 4 * sized.largest + sized.overhead
    if memory > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise EngineError(f"XNNPACK would need over {memory >> 30} GiB, more than this machine has")
    return sized


def _without_empty_inputs(op: Op, shapes: dict[Value, Shape]) -> Op:
    """An equivalent operation, for a dynamic size of 0. XNNPACK mishandles empty tensors."""
    shape = shapes[op.outputs[0]]
    if op.type == "concatenate":
        inputs = tuple(value for value in op.inputs if 0 not in shapes[value])
        if len(inputs) == 1:
            return replace(op, type="static_reshape", inputs=inputs, attributes={"shape": shape})
        return replace(op, inputs=inputs)
    fills = op.type in ("static_constant_pad", "reduce_sum", "reduce_sum_squared")
    if not (fills and shape and op.outputs[0].dtype == "float32"):
        raise ValueError("its input is empty")
    fill = float(op.attributes.get("value", 0.0))
    corner = Value.of(np.full(8, fill, np.float32)[:1].reshape((1,) * len(shape)))
    shapes[corner] = (1,) * len(shape)
    padding = {"before": (0,) * len(shape), "after": tuple(n - 1 for n in shape), "value": fill}
    return replace(op, type="static_constant_pad", inputs=(corner,), attributes=padding)


def _name(op: Op) -> str:
    return f"the XNNPACK operation {op.type[:40]!r} of node {op.origin[:80]!r}"
