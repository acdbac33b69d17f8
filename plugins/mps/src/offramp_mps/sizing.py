"""Specializes a payload's graph to the sizes of one call, validates it and applies workarounds."""

import functools
from collections.abc import Mapping
from typing import Any

from offramp.sdk import FormatError, InputError, Op, Subgraph, Value, evaluate
from offramp_mps import limits, validation, workarounds


def specialize(graph: Subgraph, sizes: Mapping[str, int]) -> Subgraph:
    """A graph that MPSGraph can compile without aborting.

    It has no dynamic size, and rank 0 becomes shape [1]. MPSGraph has no empty tensors, so
    no operation touches one, although inputs and outputs may be empty.
    """

    def evaluated(item: Any) -> Any:
        try:
            return evaluate(item, sizes)
        except (KeyError, ZeroDivisionError):
            raise FormatError(f"the MPS payload is damaged: {item} has no value") from None

    @functools.cache
    def sized(value: Value) -> Value:
        shape = evaluated(value.shape) or (1,)
        if shape == value.shape:
            return value
        return Value(value.dtype, shape, value.data.reshape(shape) if value.is_constant else None)

    ops = []
    for op in graph.ops:
        inputs, outputs = tuple(map(sized, op.inputs)), tuple(map(sized, op.outputs))
        if all(0 in value.shape for value in outputs):
            continue
        if op.type == "concat":
            inputs = tuple(value for value in inputs if 0 not in value.shape)
        if any(0 in value.shape for value in inputs):
            raise InputError(
                f"node {op.origin} gets an empty tensor at these sizes, and MPSGraph has none; "
                "use larger inputs, or keep the node off this backend with exclude_ops"
            )
        attributes = {name: evaluated(attribute) for name, attribute in op.attributes.items()}
        ops.append(Op(op.type, inputs, outputs, attributes, op.origin))
        validation.check(ops[-1])
        _require_within_limits(ops[-1])
    inputs, outputs = tuple(map(sized, graph.inputs)), tuple(map(sized, graph.outputs))
    result, checked = workarounds.apply(Subgraph(inputs, outputs, tuple(ops))), set(ops)
    for op in result.ops:
        if op not in checked:
            _require_within_limits(op)
    return result


def _require_within_limits(op: Op) -> None:
    if reason := limits.exceeded(op):
        raise InputError(
            f"node {op.origin} is too large at these sizes: {reason}; use smaller inputs, or "
            "lower the model again with fixed sizes or with the node in exclude_ops"
        )
