"""The default payload: a partition's operations as a FlatBuffer (`oplist.fbs`)."""

from collections.abc import Sequence

from offramp._errors import FormatError
from offramp._format import codec, schema
from offramp._format.values import Unpacker, ValuePacker, pack_attributes, pick
from offramp._ir.subgraph import Op, Subgraph
from offramp._ir.values import Value
from offramp._ir.weights import Weights

IDENTIFIER = b"OFOP"


def encode(graph: Subgraph, weights: Weights) -> bytes:
    """The payload for `graph`. Its constants go into `weights`, one at a time."""
    packer = ValuePacker(weights)
    inputs = packer.positions(graph.inputs)
    ops = tuple(
        schema.Op(
            op.type,
            packer.positions(op.inputs),
            packer.positions(op.outputs),
            pack_attributes(op.attributes),
            op.origin,
        )
        for op in graph.ops
    )
    outputs = packer.positions(graph.outputs)
    return codec.encode(schema.OpList(tuple(packer.tables), inputs, outputs, ops), IDENTIFIER)


def decode(
    payload: bytes, weights: Weights, inputs: Sequence[Value], outputs: Sequence[Value]
) -> Subgraph:
    """The graph in a payload, whose boundary must have the types of `inputs` and `outputs`."""
    try:
        graph = _unpack(codec.decode(schema.OpList, payload, IDENTIFIER), weights)
        _check_order(graph)
        for side, found, wanted in (
            ("inputs", graph.inputs, inputs),
            ("outputs", graph.outputs, outputs),
        ):
            if [(v.dtype, v.shape) for v in found] != [(v.dtype, tuple(v.shape)) for v in wanted]:
                raise FormatError(f"its {side} are {list(found[:8])}, not {list(wanted[:8])}")
    except FormatError as error:
        raise FormatError(f"a partition's op list is invalid: {error}") from None
    return graph


def _unpack(table: schema.OpList, weights: Weights) -> Subgraph:
    unpacker = Unpacker(weights)
    values = [unpacker.value(value) for value in table.values]
    ops = tuple(
        Op(
            op.type,
            pick(values, op.inputs, "value"),
            pick(values, op.outputs, "value"),
            unpacker.attributes(op.attributes),
            op.origin,
        )
        for op in table.ops
    )
    return Subgraph(pick(values, table.inputs, "value"), pick(values, table.outputs, "value"), ops)


def _check_order(graph: Subgraph) -> None:
    given = set(graph.inputs)
    if len(given) != len(graph.inputs) or any(value.is_constant for value in given):
        raise FormatError("an input is repeated or is a constant")
    written: set[Value] = set()
    for op in graph.ops:
        for value in op.inputs:
            if not (value in written or value in given or value.is_constant):
                raise FormatError(f"{op.type[:60]!r} reads a {value} that nothing has written")
        for value in op.outputs:
            if value in written or value in given or value.is_constant:
                raise FormatError(f"{op.type[:60]!r} overwrites a {value}")
            written.add(value)
    if len(written.intersection(graph.outputs)) != len(graph.outputs):
        raise FormatError("an output is repeated or is never written")
