"""Checks that a loaded `Executable` has the invariants that the runtime relies on."""

from collections.abc import Sequence

from offramp._errors import FormatError
from offramp._ir import dims
from offramp._ir.executable import LAYOUT_KINDS, Block, Control, Executable, Step, Tree
from offramp._ir.values import SCALAR_DTYPES, Value


def validate(executables: Sequence[Executable]) -> None:
    """Raises `FormatError` unless the program is consistent. Plugins check their own payloads."""
    state: dict[str, Value] = {}
    arguments: dict[str, int] = {}
    for executable in executables:
        _check_signature(executable)
        _check_block(executable.main, len(executable.summary.partitions))
        names = [*executable.method.split("."), *executable.sizes]
        _require(all(name.isidentifier() for name in names), "a method or a size has no valid name")
        count = len(executable.arguments)
        _require(
            arguments.setdefault(executable.method, count) == count, "variants differ in inputs"
        )
        for name, value in executable.state.items():
            _require(_agree([state.setdefault(name, value)], [value]), "methods differ in state")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(problem)


def _agree(these: Sequence[Value], those: Sequence[Value]) -> bool:
    """Whether each pair can hold the same array. Dynamic sizes are compared at call time."""
    return len(these) == len(those) and all(
        (a.dtype, a.rank) == (b.dtype, b.rank)
        and all(
            m == n or isinstance(m, dims.Sym) or isinstance(n, dims.Sym)
            for m, n in zip(a.shape, b.shape, strict=True)
        )
        for a, b in zip(these, those, strict=True)
    )


def _count_leaves(tree: Tree) -> int:
    if tree.kind in ("leaf", "literal"):
        _require(not tree.children, "a leaf of the signature has children")
        return int(tree.kind == "leaf")
    keyed = len(tree.keys) == len(tree.children)
    shapes = {
        "tuple": not tree.keys,
        "list": not tree.keys,
        "dict": keyed,
        "namedtuple": keyed and all(isinstance(key, str) for key in tree.keys),
        "object": keyed and isinstance(tree.literal, str | None),
    }
    _require(shapes.get(tree.kind), f"a {tree.kind[:40]!r} in the signature is malformed")
    _require(len(set(tree.keys)) == len(tree.keys), "a key in the signature is repeated")
    return sum(map(_count_leaves, tree.children))


def _check_signature(executable: Executable) -> None:
    signature, main = executable.signature, executable.main
    arguments, state = signature.arguments, list(executable.state.values())
    _require(
        arguments.kind == "dict" and all(isinstance(key, str) for key in arguments.keys),
        "the arguments have no names",
    )
    _require(len(set(signature.positional)) == len(signature.positional), "a name is repeated")
    taken, returned = _count_leaves(arguments), _count_leaves(signature.results)
    _require(all(value.is_constant for value in state), "a buffer has no initial value")
    _require(
        len(main.inputs) == taken + len(state)
        and _agree(main.inputs[taken:], state)
        and not any(value.is_dynamic for value in main.inputs[taken:]),
        "the program's inputs do not fit its signature",
    )
    mutated = signature.mutated
    _require(
        len(set(mutated)) == len(mutated) and all(0 <= position < taken for position in mutated),
        "a mutated input does not exist",
    )
    updated = [*(main.inputs[position] for position in mutated), *state]
    _require(
        len(main.outputs) >= returned
        and _agree(main.outputs[returned:], updated)
        and not any(value.dtype in SCALAR_DTYPES for value in updated),
        "the program's outputs do not fit its signature",
    )
    declared = {symbol.name for symbol in signature.symbols}
    for position, name in signature.integers:
        _require(
            0 <= position < taken and main.inputs[position].dtype == "py_int" and name in declared,
            "a dynamic int does not exist",
        )
    ranks = {p: v.rank for p, v in enumerate(main.inputs[:taken]) if v.dtype not in SCALAR_DTYPES}
    for layout in signature.layouts:
        _require(
            layout.kind in LAYOUT_KINDS and ranks.get(layout.position) == len(layout.strides),
            "a layout does not fit its input",
        )
    for pair in signature.repeats:
        _require(ranks.keys() >= set(pair), "a repeated input does not exist")
    sizes = [*signature.guards, *(size for value in main.inputs for size in value.shape)]
    sizes += [stride for layout in signature.layouts for stride in layout.strides]
    _require(dims.symbols(sizes) <= declared, "an input or a guard uses an undeclared symbol")


def _check_block(block: Block, partitions: int) -> None:
    known: set[Value] = set()

    def define(values: Sequence[Value]) -> None:
        for value in values:
            _require(not (value in known or value.is_constant), "a value is written twice")
            known.add(value)

    def use(values: Sequence[Value]) -> None:
        defined = all(value in known or value.is_constant for value in values)
        _require(defined, "a value is read before it is written")

    define(block.inputs)
    for step in block.steps:
        use(step.inputs)
        if isinstance(step, Step):
            _require(known.issuperset(step.inputs), "a partition's input is a constant")
            _require(0 <= step.partition < partitions, "a partition is missing from the plan")
            _require(step.payload_version >= 0, "a payload's version is negative")
        else:
            _require(_control_fits(step), f"a {step.kind[:40]!r} does not fit its bodies")
            for body in step.bodies:
                _check_block(body, partitions)
        define(step.outputs)
    use(block.outputs)


def _control_fits(control: Control) -> bool:
    inputs, outputs = control.inputs, control.outputs
    match control.kind, control.bodies:
        case "cond", (_, _):
            return bool(inputs) and all(
                _agree(body.inputs, inputs[1:]) and _agree(body.outputs, outputs)
                for body in control.bodies
            )
        case "while_loop", (condition, body):
            return (
                _agree(condition.inputs, inputs)
                and len(condition.outputs) == 1
                and _agree(body.inputs, inputs)
                and _agree(body.outputs, outputs)
                and _agree(inputs[: len(outputs)], outputs)
            )
        case "map", (body,):
            start, end = control.carried, control.carried + control.count
            carried, mapped, stacked = inputs[:start], inputs[start:end], outputs[start:]
            return (
                0 <= start < end <= len(inputs)
                and all(value.rank for value in (*mapped, *stacked))
                and _agree(outputs[:start], carried)
                and _agree(body.inputs, [*carried, *map(_row, mapped), *inputs[end:]])
                and _agree(body.outputs, [*carried, *map(_row, stacked)])
            )
    return False


def _row(value: Value) -> Value:
    return Value(value.dtype, value.shape[1:])
