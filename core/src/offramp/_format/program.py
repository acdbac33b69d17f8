"""An `Executable` to and from the tables of `program.fbs`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from offramp._errors import FormatError
from offramp._format import schema
from offramp._format.summary import pack_summary, unpack_summary
from offramp._format.values import Unpacker, ValuePacker, pack_attributes, pack_literal, pick
from offramp._ir import dims
from offramp._ir.executable import (
    Block,
    Compiled,
    Control,
    Executable,
    Layout,
    Signature,
    Step,
    Symbol,
    Tree,
)
from offramp._ir.weights import Weights

# The newest version. A file gets version 2 only if it needs the input checks that 2 added.
VERSION = 2


def pack(executable: Executable, weights: Weights) -> tuple[schema.Program, list[bytes]]:
    """The program's table, still without extents, and its blobs. Adds constants to `weights`."""
    packer = ValuePacker(weights)
    blobs: list[bytes] = []

    def blob(data: bytes) -> int:
        blobs.append(data)
        return len(blobs) - 1

    def pack_step(step: Step | Control) -> schema.Step:
        inputs, outputs = packer.positions(step.inputs), packer.positions(step.outputs)
        if isinstance(step, Control):
            bodies = tuple(map(pack_block, step.bodies))
            control = schema.Control(step.kind, bodies, step.count, step.carried)
            return schema.Step(inputs, outputs, control=control)
        delegate = schema.Delegate(
            step.backend,
            step.package,
            pack_attributes(step.options),
            blob(step.payload),
            step.payload_version,
            step.partition,
            blob(step.compiled.data) if step.compiled else -1,
            pack_attributes(step.compiled.info) if step.compiled else (),
            None if step.masks is None else schema.Masks(step.masks),
        )
        return schema.Step(inputs, outputs, delegate)

    def pack_block(block: Block) -> schema.Block:
        inputs = packer.positions(block.inputs)
        steps = tuple(map(pack_step, block.steps))
        return schema.Block(inputs, packer.positions(block.outputs), steps)

    main = pack_block(executable.main)
    initial = packer.positions(list(executable.state.values()))
    table = schema.Program(
        2 if executable.signature.layouts or executable.signature.repeats else 1,
        _pack_signature(executable.signature),
        main,
        pack_summary(executable.summary),
        tuple(packer.tables),
        tuple(map(schema.State, executable.state, initial)),
    )
    return table, blobs


def unpack(table: schema.Program, weights: Weights, blobs: Sequence[bytes]) -> Executable:
    """The inverse of `pack`. What it returns is well typed, and still has to be validated."""
    unpacker = Unpacker(weights)
    values = [unpacker.value(value) for value in table.values]
    unused = dict(enumerate(blobs))

    def blob(position: int) -> bytes:
        if position not in unused:
            raise FormatError(f"blob {position} is missing or is used twice")
        return unused.pop(position)

    def unpack_step(step: schema.Step) -> Step | Control:
        inputs, outputs = pick(values, step.inputs, "value"), pick(values, step.outputs, "value")
        control, delegate = step.control, step.delegate
        if control and not delegate:
            bodies = tuple(map(unpack_block, control.bodies))
            return Control(control.kind, inputs, outputs, bodies, control.mapped, control.carried)
        if control or not delegate:
            raise FormatError("a step must be either a delegate or control flow")
        compiled = None
        if delegate.compiled != -1:
            info = unpacker.attributes(delegate.compiled_info)
            compiled = Compiled(data=blob(delegate.compiled), info=info)
        return Step(
            delegate.backend,
            delegate.package,
            unpacker.attributes(delegate.options),
            inputs,
            outputs,
            blob(delegate.payload),
            delegate.payload_version,
            delegate.partition,
            compiled,
            None if delegate.masks is None else delegate.masks.positions,
        )

    def unpack_block(block: schema.Block) -> Block:
        inputs, outputs = pick(values, block.inputs, "value"), pick(values, block.outputs, "value")
        return Block(inputs, outputs, tuple(map(unpack_step, block.steps)))

    initial = pick(values, [state.value for state in table.state], "value")
    return Executable(
        _unpack_signature(table.signature, unpacker),
        unpack_block(table.main),
        {state.name: value for state, value in zip(table.state, initial, strict=True)},
        weights,
        unpack_summary(table.summary),
    )


def _pack_signature(signature: Signature) -> schema.Signature:
    def pack_tree(tree: Tree) -> schema.Tree:
        return schema.Tree(
            tree.kind,
            tuple(map(pack_tree, tree.children)),
            tuple(map(pack_literal, tree.keys)),
            tree.name,
            None if tree.literal is None else pack_literal(tree.literal),
        )

    return schema.Signature(
        pack_tree(signature.arguments),
        pack_tree(signature.results),
        tuple(signature.positional),
        tuple(signature.mutated),
        tuple(
            schema.Symbol(
                s.name, s.minimum, -1 if s.maximum is None else min(s.maximum, schema.LARGEST)
            )
            for s in signature.symbols
        ),
        tuple(map(dims.to_text, signature.guards)),
        tuple(schema.Integer(name, position) for position, name in signature.integers),
        signature.reasons,
        tuple(
            schema.Layout(
                item.kind,
                item.position,
                tuple(map(dims.to_text, item.strides)),
                item.offset,
                item.reason,
            )
            for item in signature.layouts
        ),
        tuple(schema.Repeat(*pair) for pair in signature.repeats),
    )


def _unpack_signature(table: schema.Signature, unpacker: Unpacker) -> Signature:
    def unpack_tree(tree: schema.Tree) -> Tree:
        return Tree(
            tree.kind,
            tuple(map(unpack_tree, tree.children)),
            tuple(map(unpacker.literal, tree.keys)),
            tree.name,
            unpacker.literal(tree.literal) if tree.literal else None,
        )

    guards: tuple[Any, ...] = tuple(map(unpacker.size, table.guards))
    return Signature(
        unpack_tree(table.arguments),
        table.positional,
        unpack_tree(table.results),
        table.mutated,
        tuple(
            Symbol(s.name, s.minimum, None if s.maximum == -1 else s.maximum) for s in table.symbols
        ),
        guards,
        tuple((integer.position, integer.symbol) for integer in table.integers),
        table.reasons,
        tuple(
            Layout(
                item.position,
                item.kind,
                tuple(map(unpacker.size, item.strides)),
                item.offset,
                item.reason,
            )
            for item in table.layouts
        ),
        tuple((repeat.first, repeat.second) for repeat in table.repeats),
    )
