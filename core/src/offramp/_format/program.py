"""An `Executable` to and from the tables of `program.fbs`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from offramp._errors import FormatError, OfframpError
from offramp._format import schema
from offramp._format.summary import pack_summary, unpack_summary
from offramp._format.values import Unpacker, ValuePacker, pack_attributes, pack_literal, pick
from offramp._ir import dims
from offramp._ir.executable import (
    FORWARD,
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

# The newest version. A file gets version 2 only if a reader of version 1 would run it wrongly.
VERSION = 2


class Contents(NamedTuple):
    """What a file holds: every variant of every method, and the user's metadata."""

    executables: Sequence[Executable]
    metadata: Mapping[str, Any] = {}


def pack(contents: Contents, weights: Weights) -> tuple[schema.Program, list[bytes]]:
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

    def pack_variant(executable: Executable) -> schema.Variant:
        main = pack_block(executable.main)
        initial = packer.positions(list(executable.state.values()))
        return schema.Variant(
            executable.method,
            _pack_signature(executable.signature),
            main,
            pack_summary(executable.summary),
            tuple(map(schema.State, executable.state, initial)),
            tuple(schema.FixedSize(*pair) for pair in executable.sizes.items()),
        )

    first, *others = map(pack_variant, contents.executables)
    is_plain = first.method == FORWARD and not first.sizes and not others
    checks_inputs = first.signature.layouts or first.signature.repeats
    has_half = weights._narrowed or _has_bfloat16_on_host(contents.executables[0].main)
    table = schema.Program(
        1 if is_plain and not checks_inputs and not has_half else 2,
        first.signature,
        first.main,
        first.summary,
        tuple(packer.tables),
        first.state,
        method="" if is_plain else first.method,
        sizes=first.sizes,
        variants=tuple(others),
        metadata=metadata_text(contents.metadata),
    )
    return table, blobs


def _has_bfloat16_on_host(block: Block) -> bool:
    return any(
        any(map(_has_bfloat16_on_host, step.bodies))
        if isinstance(step, Control)
        else step.backend == "host"
        and any(value.dtype == "bfloat16" for value in (*step.inputs, *step.outputs))
        for step in block.steps
    )


def metadata_text(metadata: Mapping[str, Any]) -> str:
    """The user's metadata as JSON. What would not come back equal is an error."""
    advice = "metadata must be a dict of JSON data: strings as keys, and lists in place of arrays"
    try:
        text = json.dumps(dict(metadata), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise OfframpError(f"{advice} ({error})") from None
    if json.loads(text) != _with_lists(metadata):
        raise OfframpError(advice)
    return text if metadata else ""


def _with_lists(item: Any) -> Any:
    if isinstance(item, Mapping):
        return {key: _with_lists(value) for key, value in item.items()}
    return list(map(_with_lists, item)) if isinstance(item, tuple | list) else item


def _metadata(text: str) -> dict[str, Any]:
    try:
        metadata = json.loads(text or "{}")
    except (ValueError, RecursionError):
        metadata = None
    if not isinstance(metadata, dict):
        raise FormatError("the user's metadata is not a JSON object")
    return metadata


def unpack(table: schema.Program, weights: Weights, blobs: Sequence[bytes]) -> Contents:
    """The inverse of `pack`. What it returns is well typed, and still has to be validated."""
    unpacker = Unpacker(weights)
    values = [unpacker.value(value) for value in table.values]
    unused = dict(enumerate(blobs))

    def blob(position: int) -> bytes:
        if position not in unused:
            raise FormatError(f"blob {position} is missing or is used twice")
        return unused.pop(position)

    def unpack_step(step: schema.Step, symbols: tuple[Symbol, ...]) -> Step | Control:
        inputs, outputs = pick(values, step.inputs, "value"), pick(values, step.outputs, "value")
        control, delegate = step.control, step.delegate
        if control and not delegate:
            bodies = tuple(unpack_block(body, symbols) for body in control.bodies)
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
            symbols,
        )

    def unpack_block(block: schema.Block, symbols: tuple[Symbol, ...]) -> Block:
        inputs, outputs = pick(values, block.inputs, "value"), pick(values, block.outputs, "value")
        return Block(inputs, outputs, tuple(unpack_step(step, symbols) for step in block.steps))

    def unpack_variant(variant: schema.Variant | schema.Program) -> Executable:
        initial = pick(values, [state.value for state in variant.state], "value")
        signature = _unpack_signature(variant.signature, unpacker)
        method, sizes = variant.method or FORWARD, {s.name: s.size for s in variant.sizes}
        return Executable(
            signature,
            unpack_block(variant.main, signature.symbols),
            {state.name: value for state, value in zip(variant.state, initial, strict=True)},
            weights,
            unpack_summary(variant.summary).of_variant(method, sizes),
            method,
            sizes,
        )

    executables = [unpack_variant(table), *map(unpack_variant, table.variants)]
    return Contents(executables, _metadata(table.metadata))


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
                s.name,
                s.minimum,
                -1 if s.maximum is None else min(s.maximum, schema.LARGEST),
                -1 if s.example is None else s.example,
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
            Symbol(s.name, s.minimum, *(None if n == -1 else n for n in (s.maximum, s.example)))
            for s in table.symbols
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
